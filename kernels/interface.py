"""What every attention back end takes and gives.

A layer's keys, and its values, lie in a contiguous `[num_blocks, num_kv_heads, block_size, head_dim]` tensor,
so one head's share of a block is one run of memory. A slot that was never written may hold anything, NaN too.
"""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class AttentionBatch:
    """Where the T new tokens of S sequences lie, in the flattened batch and in the cache.

    A sequence's new tokens are the last of its context: one for a decode, more for a chunk of a prompt.
    The tensors are contiguous and on the cache's device.
    """

    query_start: Tensor
    """int32 [S + 1]. Sequence i has the rows from `query_start[i]` up to `query_start[i + 1]`."""
    seq_lens: Tensor
    """int32 [S]. Tokens of context, the new ones included."""
    block_tables: Tensor
    """int32 [S, max_blocks]. Each sequence's blocks in order. The padding is 0 and is never read."""
    slots: Tensor
    """int64 [T]. `block_id * block_size + offset` for each new token."""
    max_query_len: int
    max_seq_len: int


class AttentionBackend(Protocol):
    """The two operations on a paged cache. Each back end is a module with these functions.

    Queries, keys and values have the cache's dtype. They may be slices of a fused projection:
    tokens may be any stride apart, but each token's `[heads, head_dim]` is contiguous.
    """

    def write_kv(self, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
        """Store `key` and `value`, both `[T, num_kv_heads, head_dim]`, in their slots."""

    def paged_attention(
        self, query: Tensor, key_cache: Tensor, value_cache: Tensor, batch: AttentionBatch, scale: float
    ) -> Tensor:
        """Causal attention of `query`, `[T, num_heads, head_dim]`, to a cache that already holds the batch.

        Neighbouring query heads share a KV head. The result is contiguous, with the query's shape and dtype.
        """
