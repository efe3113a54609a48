"""What all kinds of graph share: their sizes, and how they are compared with eager steps."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from testbed.kernels.interface import AttentionBatch
from testbed.kernels.timing import Work
from testbed.real.models.decoder import KVCache, Model
from testbed.real.worker.graphs.sizes import size_for


class Graphs(ABC):
    """One kind of graph for one model and its cache, at several token counts. A step is padded to the next."""

    # What the steps that it runs are called in a notice.
    steps: str
    # The tokens that each sequence must have, or None if any batch will do.
    query_len: int | None = None

    def __init__(self, model: Model, kv: KVCache) -> None:
        self.model = model
        self.kv = kv
        self.sizes: list[int] = []
        self._replays: dict[int, Sequence[Work]] = {}

    def add(self, size: int, replays: Sequence[Work]) -> None:
        """Runs steps of this size with `replays`, which stand for what `works` gave."""
        self._replays[size] = replays
        self.sizes = sorted(self._replays)

    def drop(self, size: int) -> None:
        self._replays.pop(size, None)
        self.sizes = sorted(self._replays)

    def size_for(self, tokens: int) -> int | None:
        """Returns the size of the graph for so many tokens, or None if there is none."""
        return size_for(self.sizes, tokens)

    @abstractmethod
    def works(self, size: int) -> list[Work]:
        """Fills the fixed buffers with padding, and returns the functions to capture. These read no other input."""

    @abstractmethod
    def run(self, token_ids: Tensor, positions: Tensor, batch: AttentionBatch) -> Tensor:
        """Runs a step with the graphs, and returns a state for each token."""

    @abstractmethod
    def run_eagerly(self, token_ids: Tensor, positions: Tensor, batch: AttentionBatch) -> Tensor:
        """Returns the same as `run`, in the way of an engine that has no graphs."""

    @abstractmethod
    def run_same_kernels(self, token_ids: Tensor, positions: Tensor, batch: AttentionBatch) -> Tensor:
        """Runs eagerly, but with the kernels that the graphs launch, and so with their rounding."""
