"""Captures one kind of graph at each size, and drops those that differ from an eager step or are not worth having.

The ranks that share a layer run the same steps here, since steps communicate. So they pool every verdict, and none is
cached. An error in a step ends their start-up, since the rank that raised has left the others inside a collective.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from testbed.config.engine import EngineConfig
from testbed.kernels.capturing import Capture
from testbed.kernels.choosing import Choice, describe_error
from testbed.kernels.interface import NO_SLOT, AttentionBatch, HostLengths
from testbed.kernels.timing import time_in_turns, time_s
from testbed.real.runner.inputs import InputShape, StepInputs
from testbed.real.worker.graphs.kind import Graphs
from testbed.real.worker.transfers import upload

# Of a token's error, as a share of its state's length. A kernel may add in another order from run to run, and every
# later layer adds to that. A graph that reads a stale input is off by about the whole length.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.1}
# Of a graph's time to the eager step's. A smaller loss is within the noise of so short a trial.
_MAX_TIME_RATIO = 1.03
_EAGER = "eager"
_GRAPHS = "graphs"


class _Step(NamedTuple):
    token_ids: Tensor
    positions: Tensor
    batch: AttentionBatch


class GraphTrial:
    """Tries one kind of graph on the first blocks of its cache, which no request may hold."""

    def __init__(self, graphs: Graphs, config: EngineConfig, capture: Capture) -> None:
        self._graphs = graphs
        self._capture = capture
        self._model = graphs.model
        self._shares_layers = graphs.model.config.attention[0].tp_size > 1
        self._block_size = config.block_size
        self._max_context = min(config.max_model_len, config.num_blocks * config.block_size)

    def run(self, subject: str, sizes: Sequence[int]) -> Choice:
        """Adds to the graphs the sizes that pass, and returns what was decided. One fault drops them all."""
        graphs = self._graphs
        times_s: dict[str, list[float]] = {}
        smaller_sizes = [0, *sizes[:-1]]
        # The largest goes first, so that the others fit in the memory that it took.
        for size, smaller in reversed(list(zip(sizes, smaller_sizes, strict=True))):
            fault = self._try_size(size, smaller)
            if fault:
                for each in sizes:
                    graphs.drop(each)
                return Choice(subject, _EAGER, "the graphs do not work here", {}, {"the CUDA graph": fault})
            # Launches count for more in a smaller step, so the sizes below one that is kept are not timed.
            if len(graphs.sizes) == 1:
                times_s = self._time(smaller + (graphs.query_len or 1))
                if self._is_too_slow(times_s):
                    graphs.drop(size)
        if not graphs.sizes:
            return Choice(subject, _EAGER, "graphs are slower at every size", times_s)
        reason = f"{times_s[_EAGER][0] / times_s[_GRAPHS][0]:.2f} times as fast as eager steps at that size"
        if graphs.sizes[-1] < sizes[-1]:
            reason += f", and slower up to {sizes[-1]}"
        return Choice(subject, f"CUDA graphs up to {graphs.sizes[-1]} tokens", reason, times_s)

    def _try_size(self, size: int, smaller: int) -> str | None:
        """Captures a size and compares it. Returns any fault, on this rank or another."""
        add = partial(self._add, size)
        compare = partial(self._compare, size, smaller)
        if not self._shares_layers:
            return self._fault_of(add) or self._fault_of(compare)
        # A capture begins with a real run. After this one, only a lack of memory can make that fail.
        for work in self._graphs.works(size):
            work()
        return self._pooled(self._fault_of(add)) or self._pooled(compare())

    def _fault_of(self, attempt: Callable[[], str | None]) -> str | None:
        """Returns the fault that an attempt finds or raises."""
        try:
            return attempt()
        # Compilers and libraries fail with errors of every type.
        except Exception as error:
            if self._shares_layers and isinstance(error, torch.OutOfMemoryError):
                raise
            return describe_error(error)

    def _pooled(self, fault: str | None) -> str | None:
        if self._model.on_any_rank(fault is not None):
            return fault or "it fails on another rank"
        return None

    def _is_too_slow(self, times_s: dict[str, list[float]]) -> bool:
        # A large batch of decodes takes the GPU as long either way, so noise would decide. A graph frees the host to
        # schedule the next step meanwhile, which a lone timed step cannot show.
        if self._graphs.query_len == 1:
            return False
        return self._model.on_any_rank(times_s[_GRAPHS][0] > _MAX_TIME_RATIO * times_s[_EAGER][0])

    def _add(self, size: int) -> None:
        self._graphs.add(size, self._capture(self._graphs.works(size)))

    def _compare(self, size: int, smaller: int) -> str | None:
        """Compares a padded step with the first tokens of a full eager one, whose products have the same shapes."""
        graphs = self._graphs
        unit = graphs.query_len or 1
        tokens = max(size - unit, smaller + unit)
        self._clear_cache(size)
        expected = graphs.run_same_kernels(*self._step(size))[:tokens].float()
        self._clear_cache(size)
        actual = graphs.run(*self._step(tokens)).float()
        errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
        # The median, since rounding can send a token to another expert.
        is_close = errors.median() <= _TOLERANCE[self._model.dtype]
        if is_close and errors.isfinite().all():
            return None
        return f"it differs from an eager step at {tokens} tokens"

    def _time(self, tokens: int) -> dict[str, list[float]]:
        """Times a step both ways. It has the fewest tokens of its size, and so the most padding."""
        graphs = self._graphs
        step = self._step(tokens)
        # Only a timed step may go to other libraries' attention. Those that are compared must have the same kernels.
        step.batch.host = HostLengths(step.batch.query_start.tolist(), step.batch.seq_lens.tolist())
        works = {_EAGER: partial(graphs.run_eagerly, *step), _GRAPHS: partial(graphs.run, *step)}
        return time_in_turns({name: [partial(time_s, work, 1, self._model.device)] for name, work in works.items()})

    def _num_blocks(self, tokens: int) -> int:
        return ceil(min(tokens, self._max_context) / self._block_size)

    def _clear_cache(self, tokens: int) -> None:
        """Zeroes the blocks that a step uses, so that it cannot pass by reading what the step before it wrote."""
        for layer in self._graphs.kv:
            layer[:, : self._num_blocks(tokens)] = 0

    def _step(self, tokens: int) -> _Step:
        """Returns one prompt, cut into sequences that share their blocks. A shorter step is a longer one's start.

        Where the cache or the model holds no more, the prompt starts again, and then only reads.
        """
        query_len = self._graphs.query_len or self._max_context
        prompt_len = self._max_context // query_len * query_len
        shape = InputShape(tokens, ceil(tokens / query_len))
        buffer = np.zeros(shape.size, np.int32)
        host = StepInputs.over(buffer, shape)
        host.positions[:] = np.arange(tokens) % prompt_len
        host.known_ids[:] = (1 + host.positions) % self._model.config.vocab_size
        host.slots[:] = host.positions
        host.slots[prompt_len:] = NO_SLOT
        host.query_start[:] = np.minimum(query_len * np.arange(shape.seqs + 1), tokens)
        host.seq_lens[:] = host.positions[host.query_start[1:] - 1] + 1
        device = self._model.device
        inputs = StepInputs.over(upload(buffer, device), shape)
        table = torch.arange(self._num_blocks(tokens), dtype=torch.int32, device=device)
        batch = inputs.attention(table[None], min(query_len, tokens), int(host.seq_lens.max()))
        return _Step(inputs.known_ids, inputs.positions, batch)
