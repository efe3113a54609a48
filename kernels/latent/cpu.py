"""Latent attention on a CPU: a Numba kernel for steps of decodes, and torch's matrix products for prompts."""

import numpy as np
from numba import prange
from torch import Tensor

from testbed.kernels.cpu import simd
from testbed.kernels.cpu.compiling import as_array, kernel, summing_helper
from testbed.kernels.cpu.threads import match_torch_threads
from testbed.kernels.interface import AttentionBatch
from testbed.kernels.latent import reference
from testbed.kernels.latent.reference import store

__all__ = ["attend", "store"]

# A job reads and widens each entry once for so many heads, whose queries and sums stay in the L1 cache.
_JOB_HEADS = 8
# Entries are widened so many values at a time.
_WIDENED = 8


@summing_helper
def _add_entry(total: np.ndarray, query: np.ndarray, entry: np.ndarray, softmax: np.ndarray, scale: np.float32) -> None:
    """Adds an entry to one head's running softmax, which holds its largest score and its sum of weights."""
    score = np.float32(0)
    for index in range(len(entry)):
        score += query[index] * entry[index]
    score *= scale
    if score > softmax[0]:
        decay = np.exp(softmax[0] - score)
        softmax[0] = score
        softmax[1] *= decay
        for index in range(len(total)):
            total[index] *= decay
    weight = np.exp(score - softmax[0])
    softmax[1] += weight
    for index in range(len(total)):
        total[index] += weight * entry[index]


@summing_helper
def _attend_heads(
    totals: np.ndarray,
    queries: np.ndarray,
    softmaxes: np.ndarray,
    entry: np.ndarray,
    cache: np.ndarray,
    blocks: np.ndarray,
    block_size: int,
    seq_len: int,
    scale: np.float32,
) -> None:
    """Attends with some heads of one token. `cache` is flat, and `entry` is room for one entry in float32."""
    width = len(entry)
    for position in range(seq_len):
        start = (blocks[position // block_size] * block_size + position % block_size) * width
        for index in range(0, width, _WIDENED):
            simd.widen(entry, index, cache, start + index, _WIDENED)
        for head in range(len(queries)):
            _add_entry(totals[head], queries[head], entry, softmaxes[head], scale)


@kernel(parallel=True)
def latent_decode_kernel(
    totals: np.ndarray,
    softmaxes: np.ndarray,
    scratch: np.ndarray,
    query: np.ndarray,
    cache: np.ndarray,
    seq_lens: np.ndarray,
    block_tables: np.ndarray,
    table_rows: np.ndarray,
    block_size: int,
    scale: np.float32,
) -> None:
    num_seqs = len(query)
    for job in prange(len(scratch)):
        # Each thread takes a run of jobs, and so a like share of long and short contexts.
        seq = np.intp(job) % num_seqs
        first = np.intp(job) // num_seqs * _JOB_HEADS
        stop = first + _JOB_HEADS
        _attend_heads(
            totals[seq][first:stop],
            query[seq][first:stop],
            softmaxes[seq][first:stop],
            scratch[job],
            cache,
            block_tables[table_rows[seq]],
            block_size,
            seq_lens[seq],
            scale,
        )


def attend(query: Tensor, cache: Tensor, batch: AttentionBatch, rank: int, scale: float) -> Tensor:
    num_tokens, num_heads, width = query.shape
    if batch.max_query_len > 1 or width % _WIDENED:
        return reference.attend(query, cache, batch, rank, scale)
    totals = query.new_zeros(num_tokens, num_heads, rank)
    softmaxes = query.new_zeros(num_tokens, num_heads, 2)
    softmaxes[:, :, 0] = -np.inf
    num_jobs = num_tokens * -(-num_heads // _JOB_HEADS)
    match_torch_threads()
    latent_decode_kernel(
        totals.numpy(),
        softmaxes.numpy(),
        np.empty((num_jobs, width), np.float32),
        query.numpy(),
        as_array(cache.view(-1)),
        batch.seq_lens.numpy(),
        batch.block_tables.numpy(),
        batch.table_rows.numpy(),
        cache.shape[2],
        np.float32(scale),
    )
    # The largest weight is 1, so only padding has a smaller sum.
    return totals.div_(softmaxes[:, :, 1:].clamp(min=1))
