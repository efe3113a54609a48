"""Copies keys and values out of the paged cache, for kernels that need each context in one run of memory."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from testbed.kernels.attention.library import (
    Attend,
    AttentionLibrary,
    AttentionSetup,
    Chunk,
    chunks_of,
    concatenated,
    int32_on,
    sub_batch,
)
from testbed.kernels.interface import AttentionBatch
from testbed.kernels.quantization import CACHE_FLOATS

# The most keys that are copied at once. For Llama-3.1-8B they take 256 MiB with their values.
MAX_GATHERED_KEYS = 65_536
# With fewer queries, copying a long context takes about as long as attending to it.
_MIN_QUERIES = 64
_SHORT_CONTEXT = 1024


def cache_rows(setup: AttentionSetup, block_tables: Tensor, table_rows: Tensor, positions: Tensor) -> Tensor:
    """Returns where each KV head of these tokens lies, `[tokens, num_kv_heads]`, in a cache seen as rows of heads."""
    num_kv_heads = setup.spec.num_kv_heads
    blocks = block_tables[table_rows, positions // setup.block_size].long()
    first_rows = blocks * (num_kv_heads * setup.block_size) + positions % setup.block_size
    return first_rows[:, None] + setup.block_size * torch.arange(num_kv_heads, device=positions.device)


def gather(cache: Tensor, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns those rows of a key or value cache as `[tokens, num_kv_heads, head_dim]`, widened if they are FP8."""
    # torch copies an element at a time, so wide elements are faster.
    heads = cache.flatten(0, 2).view(torch.int64).index_select(0, rows.flatten())
    return heads.view(CACHE_FLOATS.get(cache.dtype, cache.dtype)).to(dtype).unflatten(0, rows.shape)


def gathered_bytes(setup: AttentionSetup, tokens: int) -> int:
    """Returns the memory that gathering so many keys and values takes."""
    value_bytes = setup.dtype.itemsize
    if setup.kv_dtype in CACHE_FLOATS:
        value_bytes += setup.kv_dtype.itemsize
    return 2 * tokens * setup.spec.num_kv_heads * setup.spec.head_dim * value_bytes


def row_index_bytes(setup: AttentionSetup, tokens: int) -> int:
    """Returns the memory that the `cache_rows` of so many tokens take."""
    return tokens * setup.spec.num_kv_heads * torch.int64.itemsize


class CopyingPrefill(AttentionLibrary):
    """Prefill on copies of the keys and values, for as many sequences at a time as a bounded copy holds."""

    @abstractmethod
    def prepare_group(self, batch: AttentionBatch) -> Attend:
        """Does as `prepare_prefill`, for sequences whose keys are copied at once."""

    def copied_keys(self, chunk: Chunk) -> int:
        """Returns how many keys a chunk takes up in the copy."""
        return chunk.visible_keys(self.spec.window)

    def takes(self, chunk: Chunk) -> bool:
        keys = self.copied_keys(chunk)
        return keys <= MAX_GATHERED_KEYS and (chunk.query_len >= _MIN_QUERIES or keys <= _SHORT_CONTEXT)

    def prepare_prefill(self, batch: AttentionBatch) -> Attend:
        key_counts = [self.copied_keys(chunk) for chunk in chunks_of(batch)]
        groups = [sub_batch(batch, first, end) for first, end in _groups_that_fit(key_counts)]
        return concatenated([(len(group.slots), self.prepare_group(group)) for group in groups])


class GatheredPrefill(CopyingPrefill):
    """Prefill by a variable-length kernel, on copies of the keys and values that the queries see."""

    @abstractmethod
    def attend_varlen(
        self, query: Tensor, keys: Tensor, values: Tensor, query_start: Tensor, key_start: Tensor, longest: Chunk
    ) -> Tensor:
        """Returns causal attention within the window, with each sequence's last query aligned to its last key."""

    def scratch_bytes(self, tokens: int) -> int:
        step_keys = tokens * max(_SHORT_CONTEXT, min(MAX_GATHERED_KEYS, self.setup.max_model_len)) // _MIN_QUERIES
        at_once = min(MAX_GATHERED_KEYS, tokens * self.setup.max_model_len)
        return gathered_bytes(self.setup, at_once) + row_index_bytes(self.setup, step_keys)

    def prepare_group(self, batch: AttentionBatch) -> Attend:
        device = batch.seq_lens.device
        key_counts = [chunk.visible_keys(self.spec.window) for chunk in chunks_of(batch)]
        key_start = int32_on(device, list(accumulate(key_counts, initial=0)))
        key_ends = key_start[1:]
        indices = torch.arange(sum(key_counts), dtype=torch.int32, device=device)
        seqs = torch.searchsorted(key_ends, indices, right=True)
        # A sequence's last key is at its last position.
        positions = indices + (batch.seq_lens - key_ends)[seqs]
        rows = cache_rows(self.setup, batch.block_tables, batch.table_rows[seqs], positions)
        longest = Chunk(batch.max_query_len, max(key_counts))

        def attend(query: Tensor, key_cache: Tensor, value_cache: Tensor) -> Tensor:
            keys = gather(key_cache, rows, query.dtype)
            values = gather(value_cache, rows, query.dtype)
            return self.attend_varlen(query, keys, values, batch.query_start, key_start, longest)

        return attend


def _groups_that_fit(key_counts: Sequence[int]) -> list[tuple[int, int]]:
    """Cuts the sequences into runs whose keys may be copied at once, and returns the bounds of each."""
    starts = [0]
    keys = 0
    for seq, count in enumerate(key_counts):
        if keys + count > MAX_GATHERED_KEYS:
            starts.append(seq)
            keys = 0
        keys += count
    return list(zip(starts, [*starts[1:], len(key_counts)], strict=True))
