"""The sizes of the graphs that an engine captures, and the memory that they take."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from math import ceil
from typing import NamedTuple

from testbed.config.engines.registry import DEFAULT_ENGINE, load_profile
from testbed.config.units import MIB
from testbed.real.models.decoder import Model
from testbed.real.worker.memory import StepMemory

# The driver's copy of one layer's launches in one graph. It is an allowance: twice what the cost model gives vLLM.
_BYTES_PER_GRAPH_LAYER = 200_000
# cuBLAS's workspace for the capture's stream, and the pool's first segments.
_FIXED_BYTES = 64 * MIB


class GraphSizes(NamedTuple):
    """The token counts that each kind of graph is captured at, in ascending order."""

    # Whole graphs, for one token of each sequence.
    decodes: Sequence[int] = ()
    # Whole graphs, for one token and all drafts of each sequence.
    drafts: Sequence[int] = ()
    # Piecewise graphs, for any step.
    pieces: Sequence[int] = ()

    @classmethod
    def under_limits(cls, budget: int, seqs: int, drafts: int) -> "GraphSizes":
        """Returns the sizes that the cost model assumes for vLLM. The real engine takes them under any `--engine`."""
        graphs = load_profile(DEFAULT_ENGINE).graphs.capture(budget, seqs, drafts)
        draft_sizes = _whole_sizes(graphs.for_decodes, seqs, 1 + drafts) if drafts else []
        return cls(_whole_sizes(graphs.for_decodes, seqs, 1), draft_sizes, graphs.for_prompts)

    def usable_by(self, model: Model) -> "GraphSizes":
        """Leaves out the whole graphs of a stage of a pipeline, and of a model whose attention cannot be captured."""
        has_all_layers = model.config.has_embedding and model.config.has_head
        if has_all_layers and not model.on_any_rank(not model.supports_graphs):
            return self
        return GraphSizes(pieces=self.pieces)

    @property
    def largest(self) -> int:
        """The most tokens that any graph takes, or 0 if there is no graph."""
        return max(max(sizes, default=0) for sizes in self)

    def memory_bytes(self, model: Model, step_memory: StepMemory) -> int:
        """Estimates what a model's graphs hold of a GPU, beside the memory of an eager step."""
        if not self.largest:
            return 0
        config = model.config
        driver_bytes = sum(map(len, self)) * config.num_layers * _BYTES_PER_GRAPH_LAYER
        # The pool holds the largest graph's activations, and as much again for what smaller ones cannot reuse.
        pool_bytes = 2 * step_memory.forward_bytes * self.largest // step_memory.tokens
        # The pieces' input, their residual stream and both sides of attention, and the whole graphs' outputs.
        buffer_width = 4 * config.hidden_size + sum(sum(impl.attend_widths) for impl in config.attention_groups)
        buffer_bytes = self.largest * buffer_width * model.weights.norm.element_size()
        return _FIXED_BYTES + driver_bytes + pool_bytes + buffer_bytes


NO_GRAPHS = GraphSizes()


def size_for(sizes: Sequence[int], tokens: int) -> int | None:
    """Returns the smallest of the ascending sizes that holds so many tokens, or None if none does."""
    index = bisect_left(sizes, tokens)
    return sizes[index] if index < len(sizes) else None


def _whole_sizes(sizes: Iterable[int], seqs: int, query_len: int) -> list[int]:
    """Rounds sizes up to whole sequences of `query_len` tokens, as vLLM does, and ends with the first for `seqs`."""
    rounded = sorted({ceil(size / query_len) * query_len for size in sizes})
    return rounded[: bisect_left(rounded, seqs * query_len) + 1]
