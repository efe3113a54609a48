"""Paged attention with an online softmax, for batches that mix prefills and decodes."""

from typing import NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from testbed.errors import InputError
from testbed.kernels.cpu.compiling import as_array, kernel
from testbed.kernels.cpu.decode_attention import NUM_KEY_OFFSETS, attend_decode
from testbed.kernels.cpu.emit import LANES
from testbed.kernels.cpu.pairing import per_lane
from testbed.kernels.cpu.prefill_attention import TILE_ROWS, attend_prefill, new_scratch
from testbed.kernels.cpu.threads import match_torch_threads, next_job
from testbed.kernels.interface import AttentionBatch


@kernel(parallel=True)
def attention_kernel(
    output: np.ndarray,
    query: np.ndarray,
    key_cache: np.ndarray,
    value_cache: np.ndarray,
    query_start: np.ndarray,
    seq_lens: np.ndarray,
    block_tables: np.ndarray,
    table_rows: np.ndarray,
    window: int,
    num_threads: int,
) -> None:
    """Shares a batch's attention among the threads. A job is one KV head of a tile of one sequence's tokens.

    Every thread walks through all jobs in the same order, and does those whose numbers it takes from a shared counter.
    """
    _, num_heads, head_dim = query.shape
    num_kv_heads = key_cache.shape[1]
    tile_tokens = TILE_ROWS // (num_heads // num_kv_heads)
    job_counter = np.zeros(1, np.intp)
    for _ in prange(num_threads):
        scratch = new_scratch(head_dim)
        key_offsets = np.empty(NUM_KEY_OFFSETS, np.intp)
        job = -1
        claimed_job = next_job(job_counter)
        # The tiles that see the most keys come first, so that none is left running alone at the end.
        for seq in range(len(seq_lens) - 1, -1, -1):
            seq_end = query_start[seq + 1]
            table = block_tables[table_rows[seq]]
            max_keys = window or seq_lens[seq]
            for end in range(seq_end, query_start[seq], -tile_tokens):
                start = max(end - tile_tokens, query_start[seq])
                position = seq_lens[seq] - (seq_end - start)
                for head in range(num_kv_heads):
                    job += 1
                    if job != claimed_job:
                        continue
                    out = output[start:end]
                    q = query[start:end]
                    if not seq_lens[seq]:
                        out.fill(0)
                    elif end - start == 1 and head_dim % (per_lane(key_cache) * LANES) == 0:
                        attend_decode(
                            scratch, key_offsets, out[0], q[0], key_cache, value_cache, table, head, position, max_keys
                        )
                    else:
                        attend_prefill(scratch, out, q, key_cache, value_cache, table, head, position, max_keys)
                    claimed_job = next_job(job_counter)


class BatchArrays(NamedTuple):
    """The fields of an `AttentionBatch` that `attention_kernel` takes, in its order."""

    query_start: np.ndarray
    seq_lens: np.ndarray
    block_tables: np.ndarray
    table_rows: np.ndarray


def batch_arrays(batch: AttentionBatch) -> BatchArrays:
    return BatchArrays(
        batch.query_start.numpy(), batch.seq_lens.numpy(), batch.block_tables.numpy(), batch.table_rows.numpy()
    )


def check_group_size(num_heads: int, num_kv_heads: int) -> None:
    """Refuses, with `InputError`, a model in which one token's query heads for a KV head would overrun a tile."""
    if num_heads > TILE_ROWS * num_kv_heads:
        raise InputError(
            f"The cpu attention back end takes at most {TILE_ROWS} query heads for each KV head. "
            "Pass --attention-backend reference."
        )


def paged_attention(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, batch: AttentionBatch, window: int = 0
) -> Tensor:
    check_group_size(query.shape[1], key_cache.shape[1])
    output = torch.empty_like(query)
    attention_kernel(
        output.numpy(),
        query.numpy(),
        as_array(key_cache),
        as_array(value_cache),
        *batch_arrays(batch),
        window,
        match_torch_threads(),
    )
    return output
