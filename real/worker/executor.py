"""What the runner asks of its devices, whether there is one or many."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from testbed.policy.core.output import SwapCopy
from testbed.real.lora.slots import AdapterUse
from testbed.real.runner.inputs import InputShape
from testbed.real.runner.persistent_batch import TableChanges
from testbed.real.worker.stopwatch import Stopwatch
from testbed.real.worker.transfers import Values


class IncomingKV(NamedTuple):
    """KV from outside the pool, and the blocks that it is for."""

    block_ids: list[int]
    # On the host or on the device: `[blocks, layers, 2, kv_heads, block_size, head_dim]`.
    kv: Tensor


class WorkerStep(NamedTuple):
    """A `SchedulerOutput` reduced to numbers, with no request objects, so that it can go to other processes."""

    shape: InputShape
    # The buffer of its `StepInputs`, on the host.
    inputs: Values
    # Whether it is padded to the size of a CUDA graph.
    padded: bool
    max_query_len: int
    max_seq_len: int
    table_changes: TableChanges
    # How many sequences sample.
    samples: int
    # The draft tokens' indices in the batch. They need logits too.
    draft_indices: Sequence[int]
    # These three move blocks before the forward pass, in this order.
    copies: Sequence[SwapCopy]
    arrivals: Sequence[IncomingKV]
    forks: Sequence[tuple[int, int]]
    adapters: AdapterUse | None
    # The ids at `draft_indices`, if only the device has them.
    draft_ids: Tensor | None = None


class StepResult(NamedTuple):
    """What a forward pass leaves on the device."""

    # Final states: of every token if the engine speculates, and otherwise of those that have logits.
    hidden_states: Tensor
    # The final states of the tokens that have logits.
    sample_hidden_states: Tensor
    # Of the sequences that sample, and then of the drafts.
    logits: Tensor
    # Stores the sampled tokens as their rows' next inputs.
    store_samples: Callable[[Values], object]


class Executor(Protocol):
    """Runs steps on one device or several. Its methods raise `EngineError` once a worker is lost."""

    # The length of the largest step's input buffer.
    input_size: int
    # This process's time on copies of KV to and from the swap space and connectors.
    kv_copies: Stopwatch

    def padded_size(self, decodes: int) -> int | None:
        """Returns the batch size of the CUDA graph for so many decodes, or None if there is no such graph."""

    def submit(self, step: WorkerStep) -> Callable[[], StepResult]:
        """Starts a step in the other processes, and returns a function that runs it in this one.

        Every such function must be called, in order, and in torch's inference mode.
        """

    def read_blocks(self, block_ids: Sequence[int]) -> Tensor:
        """Returns the blocks' KV, laid out as in `IncomingKV`. Once their steps have ended, any thread may call it."""

    def page_in(self, blocks: int) -> None:
        """Writes zeros to the first so many blocks, so that no step pays for page faults. No request may hold any."""

    def check(self) -> None:
        """Checks that no worker is lost, after waiting for a step. A GPU whose peer has gone still gives results."""

    def forget_steps(self) -> None:
        """Drops the steps that were submitted and have not run."""
