"""What every kind of mixer states about itself. KV groups, memory and step times all follow from that."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

from testbed.models.config_reader import ConfigReader
from testbed.models.projection import Projection


class MixerFlops(NamedTuple):
    """The arithmetic of one layer's mixer on one GPU, without its projections."""

    # For each pair of a query and a key.
    prefill_pair: int
    decode_pair: int
    # For each token that a prompt chunk finds in the cache.
    cached_token: int = 0


@dataclass(frozen=True)
class Mixer(ABC):
    """The attention of one layer. Layers with equal mixers are priced as one group.

    Fields are the sizes of the whole layer. A method that takes `tp`, the tensor-parallel size, gives one GPU's share.
    """

    # What messages call this kind.
    label: ClassVar[str] = "another kind of attention"
    # The values in a config's `layer_types` that this kind accounts for.
    layer_types: ClassVar[tuple[str, ...]] = ()

    num_heads: int
    num_kv_heads: int
    head_dim: int
    # The sliding window in tokens, or 0 for full attention. A decode's cost is linear in the context up to here and
    # level after, so the simulator skips steps only as far as this. The windowed layers of a model all have the same.
    window: int

    @classmethod
    @abstractmethod
    def read_layers(cls, config: ConfigReader) -> dict[int, Self]:
        """Returns the model's layers of this kind by their index, which may be none. Raises `ConfigError`."""

    @abstractmethod
    def cache_values_per_token(self, tp: int) -> int:
        """Returns how many numbers the KV cache holds for one token."""

    @abstractmethod
    def flops(self, tp: int) -> MixerFlops:
        """Returns the arithmetic of attending."""

    @abstractmethod
    def projections(self, hidden_size: int, tp: int) -> list[Projection]:
        """Returns the matrix products before and after attending."""

    def module_paths(self, family_paths: Mapping[str, str]) -> Mapping[str, str]:
        """Returns each projection's name in a checkpoint, by its role. Takes the family's for q, k, v and o."""
        return family_paths

    def cached_tokens(self, context: int) -> int:
        """Returns how many of a request's `context` tokens stay in the cache."""
        if self.window:
            return min(context, self.window)
        return context

    def heads_per_gpu(self, tp: int) -> int:
        return self.num_heads // tp

    def kv_heads_per_gpu(self, tp: int) -> int:
        """Returns at least 1: a KV head is never split, so with fewer heads than GPUs each is copied."""
        return max(1, self.num_kv_heads // tp)
