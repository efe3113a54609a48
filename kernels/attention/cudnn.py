"""Prefill by cuDNN's fused attention, as torch has it.

Two limits shape this. torch builds a cuDNN plan for each new shape, which takes far longer than a step, so only a
fixed set of shapes is used, and all are built at start-up. And its causal mask is aligned to the top left, so a chunk
is computed in two parts, which are merged by their log-sum-exps:

- a causal *square* over the last tokens of the context, padded at both ends to a fixed size, and
- unmasked *tiles* of fixed sizes over the keys before those.

A chunk that the fixed shapes fit badly is left to another kernel.
"""

from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from testbed.kernels.attention.gathering import cache_rows, gather, gathered_bytes, row_index_bytes
from testbed.kernels.attention.library import Attend, AttentionLibrary, AttentionSetup, Chunk, chunks_of, concatenated
from testbed.kernels.interface import AttentionBatch

_SQUARES = (1024, 1536, 2048, 2560, 3072, 4096, 6144, 8192)
_TILE_QUERIES = 2048
# Each divides the one before it.
_TILE_KEYS = (8192, 4096, 2048, 1024)
# Merging a tile moves each query's result through memory, which is taken to cost as much as so many more keys.
_MERGE_KEYS = 512
# Of the scores that the fixed shapes compute to those that are needed. The start-up trial has a chunk near it.
_MAX_WASTE = 1.3


class _Piece(NamedTuple):
    """The queries at the positions from `start` up to `end`, with a square that begins at position `base`."""

    base: int
    start: int
    end: int

    @property
    def square(self) -> int:
        return next(size for size in _SQUARES if size >= self.end - self.base)

    @property
    def tiles(self) -> list[int]:
        """The number of keys in each tile."""
        sizes = []
        keys_left = self.base
        for size in _TILE_KEYS:
            count, keys_left = divmod(keys_left, size)
            sizes += [size] * count
        return sizes

    @property
    def tiled_queries(self) -> int:
        """The number of queries that meet each tile, with their padding."""
        if not self.base:
            return 0
        return ceil((self.end - self.start) / _TILE_QUERIES) * _TILE_QUERIES

    def cost(self) -> int:
        """Returns how many scores it computes, with the merges counted as more."""
        return self.square**2 // 2 + self.tiled_queries * (self.base + _MERGE_KEYS * len(self.tiles))


class Cudnn(AttentionLibrary):
    """Runs one chunk at a time. torch keeps plans by thread, so steps should run on the thread that made this."""

    has_fixed_shapes = True

    def __init__(self, setup: AttentionSetup) -> None:
        super().__init__(setup)
        for size in _SQUARES:
            self._build_plan(size, size, is_causal=True)
        for size in _TILE_KEYS:
            self._build_plan(_TILE_QUERIES, size, is_causal=False)

    @classmethod
    def why_unusable(cls, setup: AttentionSetup) -> str | None:
        if 0 < setup.spec.window < _SQUARES[0]:
            return "torch gives it no sliding window"
        return super().why_unusable(setup)

    def takes(self, chunk: Chunk) -> bool:
        window = self.spec.window
        if window and chunk.seq_len > window:
            return False
        return sum(piece.cost() for piece in _pieces(chunk)) <= _MAX_WASTE * chunk.scores(window)

    def prepare_prefill(self, batch: AttentionBatch) -> Attend:
        parts = []
        for seq, chunk in enumerate(chunks_of(batch)):
            pieces = _pieces(chunk)
            padded_len = max(piece.base + piece.square for piece in pieces)
            # Padding repeats the last key. It is masked, but an unwritten slot might hold NaN, which no mask hides.
            positions = torch.arange(padded_len, device=batch.seq_lens.device).clamp_(max=chunk.seq_len - 1)
            rows = cache_rows(self.setup, batch.block_tables, batch.table_rows[seq : seq + 1], positions)
            parts += [(piece.end - piece.start, _prepare_piece(piece, rows)) for piece in pieces]
        return concatenated(parts)

    def scratch_bytes(self, tokens: int) -> int:
        token_bytes = self.spec.num_heads * self.spec.head_dim * self.setup.dtype.itemsize
        # The padded queries, their square's result, and a tile's.
        query_bytes = 2 * (_SQUARES[-1] + _TILE_QUERIES) * token_bytes
        step_keys = ceil(_MAX_WASTE * tokens / _TILE_QUERIES) * (self.setup.max_model_len + _SQUARES[-1])
        # A tile is gathered while the last one is still held.
        return query_bytes + gathered_bytes(self.setup, 2 * _TILE_KEYS[0]) + row_index_bytes(self.setup, step_keys)

    def _build_plan(self, queries: int, keys: int, is_causal: bool) -> None:
        spec = self.spec
        query = torch.zeros(queries, spec.num_heads, spec.head_dim, dtype=self.setup.dtype, device=self.setup.device)
        kv = query.new_zeros(keys, spec.num_kv_heads, spec.head_dim)
        _attend(query, kv, kv, is_causal)


def _pieces(chunk: Chunk) -> list[_Piece]:
    """Cuts a chunk's queries into runs that each fit a square, and gives each its cheapest base."""
    pieces = []
    start = chunk.seq_len - chunk.query_len
    while start < chunk.seq_len:
        bases = [start // size * size for size in _TILE_KEYS]
        end = min(chunk.seq_len, max(bases) + _SQUARES[-1])
        options = [_Piece(base, start, end) for base in bases if end - base <= _SQUARES[-1]]
        pieces.append(min(options, key=_Piece.cost))
        start = end
    return pieces


def _prepare_piece(piece: _Piece, rows: Tensor) -> Attend:
    square = piece.square
    square_rows = rows[piece.base : piece.base + square]
    tiles_rows = rows[: piece.base].split(piece.tiles) if piece.base else ()
    rows_before = piece.start - piece.base
    query_len = piece.end - piece.start
    rows_after = max(square - rows_before, piece.tiled_queries) - query_len

    def attend(query: Tensor, key_cache: Tensor, value_cache: Tensor) -> Tensor:
        def keys_and_values(rows: Tensor) -> tuple[Tensor, Tensor]:
            return gather(key_cache, rows, query.dtype), gather(value_cache, rows, query.dtype)

        if rows_before or rows_after:
            query = pad(query, (0, 0, 0, 0, rows_before, rows_after))
        output, log_sums = _attend(query[:square], *keys_and_values(square_rows), is_causal=True)
        output = output[rows_before : rows_before + query_len]
        log_sums = log_sums[rows_before : rows_before + query_len]
        for tile_rows in tiles_rows:
            keys, values = keys_and_values(tile_rows)
            for first in range(0, query_len, _TILE_QUERIES):
                span = slice(first, first + _TILE_QUERIES)
                tile = _attend(query[rows_before:][span], keys, values, is_causal=False)
                _merge(output[span], log_sums[span], *tile)
        return output

    return attend


def _attend(query: Tensor, keys: Tensor, values: Tensor, is_causal: bool) -> tuple[Tensor, Tensor]:
    """Returns the attention of contiguous `[tokens, heads, head_dim]` tensors, and log-sum-exps `[tokens, heads, 1]`.

    A plan is for exact strides, which these views take from their shapes alone.
    """
    by_head = [tensor.unsqueeze(0).transpose(1, 2) for tensor in (query, keys, values)]
    output, log_sums, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        *by_head, attn_bias=None, compute_log_sumexp=True, is_causal=is_causal
    )
    return output[0].transpose(0, 1), log_sums.reshape(query.shape[1], -1, 1).transpose(0, 1)


def _merge(output: Tensor, log_sums: Tensor, tile_output: Tensor, tile_log_sums: Tensor) -> None:
    """Adds a tile's keys to `output` and `log_sums`, in place. The tile may have more rows, which are padding."""
    tile_log_sums = tile_log_sums[: len(output)]
    log_ratios = tile_log_sums - log_sums
    # The shares stay in float32. Rounded to 16 bits, one near 1 would leave the other far off.
    output.mul_(torch.sigmoid(-log_ratios)).addcmul_(tile_output[: len(output)], torch.sigmoid(log_ratios))
    log_sums.copy_(torch.logaddexp(log_sums, tile_log_sums))
