"""What the runner asks of its devices, whether there is one or many."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from testbed.policy.core.output import Copy
from testbed.real.lora.slots import AdapterUse
from testbed.real.runner.inputs import InputShape
from testbed.real.runner.persistent_batch import TableChanges
from testbed.real.worker.transfers import Values


class IncomingKV(NamedTuple):
    """KV from outside the pool, and the blocks that it is for."""

    block_ids: list[int]
    # On the host: `[blocks, layers, 2, kv_heads, block_size, head_dim]`.
    kv: Tensor


class WorkerStep(NamedTuple):
    """A plan with no requests left in it."""

    shape: InputShape
    # The buffer of its `Inputs`, on the host.
    inputs: Values
    padded: bool
    max_query_len: int
    max_seq_len: int
    table_changes: TableChanges
    # How many sequences sample, and where the drafts lie that need logits besides.
    samples: int
    draft_indices: Sequence[int]
    # These come first, in this order.
    copies: Sequence[Copy]
    arrivals: Sequence[IncomingKV]
    forks: Sequence[tuple[int, int]]
    adapters: AdapterUse | None


class StepResult(NamedTuple):
    # Final states: of every token if the engine speculates, and of those that have logits.
    states: Tensor
    hidden: Tensor
    # Of the samples, and then of the drafts.
    logits: Tensor
    # Takes the sampled tokens, as their rows' next inputs.
    keep: Callable[[Values], object]


class Executor(Protocol):
    """Its methods raise `EngineError` once a worker is lost."""

    # The most that a step's inputs take.
    input_size: int

    def padded_size(self, decodes: int) -> int | None:
        """That of the graph for so many, if there is one."""

    def submit(self, step: WorkerStep) -> Callable[[], StepResult]:
        """Other processes start at once, and this one when the function is called.

        Each must be, in order, and in torch's inference mode.
        """

    def read_blocks(self, block_ids: Sequence[int]) -> Tensor:
        """As in an `IncomingKV`. Their steps must have ended, and then any thread may call it."""

    def page_in(self, blocks: int) -> None:
        """Writes zeros to the first so many. No request may hold any."""

    def check(self) -> None:
        """Comes after waiting for a step. A GPU whose peer has gone gives results all the same."""

    def forget_steps(self) -> None:
        """Steps that were submitted and have not run never will."""
