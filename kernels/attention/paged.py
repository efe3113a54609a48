"""Multi-head and grouped-query attention over paged keys and values, with or without a sliding window.

A layer's keys, and its values, lie in a contiguous `[num_blocks, num_kv_heads, block_size, head_dim]` tensor,
so one head's share of a block is one run of memory. A slot that was never written may hold anything, NaN too.
A cache of integers holds FP8, as `quantization.py` says.
"""

from functools import partial
from typing import ClassVar, NamedTuple, Protocol

from torch import Tensor

from testbed.kernels.attention.base import AttentionBackend
from testbed.kernels.attention.library import Attend
from testbed.kernels.attention.routing import Routes
from testbed.kernels.interface import AttentionBatch, HeadNorms, Rotation


class PagedKernels(Protocol):
    """The two kernels that paged attention is made of."""

    def rotate_and_store(
        self,
        qkv: Tensor,
        rotation: Rotation,
        norms: HeadNorms | None,
        key_cache: Tensor,
        value_cache: Tensor,
        slots: Tensor,
    ) -> Tensor:
        """Applies RoPE to queries and keys, writes keys and values to the cache, and returns the queries.

        `qkv` is `[T, num_heads + 2 * num_kv_heads, head_dim]`, and may be overwritten. RoPE pairs each dimension with
        the one half a head away.
        """

    def paged_attention(
        self, query: Tensor, key_cache: Tensor, value_cache: Tensor, batch: AttentionBatch, window: int = 0
    ) -> Tensor:
        """Returns the causal attention of `query`, `[T, num_heads, head_dim]`, to a cache that already holds the batch.

        Neighbouring query heads share a KV head. With a `window` a token sees only that many, itself included.
        """


class PagedStep(NamedTuple):
    """A step, ready for every layer."""

    slots: Tensor
    attend: Attend


class PagedAttention(AttentionBackend):
    """The part that the paged back ends share. A subclass names its `kernels`."""

    kernels: PagedKernels
    takes_routes: ClassVar[bool] = True
    """Whether other libraries compute the same attention, and so may take over its steps."""
    routes: Routes | None = None
    """Which steps other libraries take over, as `selection.py` decided at start-up."""

    def cache_shape(self, num_blocks: int, block_size: int) -> tuple[int, ...]:
        """Returns the shape of a layer's keys and values stacked, keys first."""
        return 2, num_blocks, self.spec.num_kv_heads, block_size, self.spec.head_dim

    def prepare_own(self, batch: AttentionBatch) -> Attend:
        """Returns the attention of its own kernel, which reads the batch as the runner staged it."""
        return partial(self.kernels.paged_attention, batch=batch, window=self.spec.window)

    def build_metadata(self, batch: AttentionBatch) -> PagedStep:
        if self.routes:
            return PagedStep(batch.slots, self.routes.prepare(batch, self.spec.window, self.prepare_own))
        return PagedStep(batch.slots, self.prepare_own(batch))

    def forward(
        self, qkv: Tensor, rotation: Rotation, norms: HeadNorms | None, kv_cache: Tensor, metadata: PagedStep
    ) -> Tensor:
        key_cache, value_cache = kv_cache
        heads = qkv.view(len(qkv), -1, self.spec.head_dim)
        # The whole batch is written first: a sequence may read blocks that another is filling in this step.
        query = self.kernels.rotate_and_store(heads, rotation, norms, key_cache, value_cache, metadata.slots)
        return metadata.attend(query, key_cache, value_cache).flatten(1)
