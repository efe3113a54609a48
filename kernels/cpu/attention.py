"""Paged attention with an online softmax, for batches that mix prefills and decodes."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from testbed.errors import InputError
from testbed.kernels.cpu.attend_prompt import TILE_ROWS, attend_prompt, new_scratch
from testbed.kernels.cpu.attend_token import PLACES, attend_token
from testbed.kernels.cpu.compiling import as_array, kernel
from testbed.kernels.cpu.emit import LANES
from testbed.kernels.cpu.pairing import per_lane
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
    """A job is a tile of the rows of one sequence that share a KV head."""
    _, num_heads, head_dim = query.shape
    num_kv_heads = key_cache.shape[1]
    tile_tokens = TILE_ROWS // (num_heads // num_kv_heads)
    taken = np.zeros(1, np.intp)
    for _ in prange(num_threads):
        scratch, places = new_scratch(head_dim), np.empty(PLACES, np.intp)
        job, mine = -1, next_job(taken)
        # The tiles that see the most keys come first, so that none is left running alone at the end.
        for seq in range(len(seq_lens) - 1, -1, -1):
            seq_end, table, reach = query_start[seq + 1], block_tables[table_rows[seq]], window or seq_lens[seq]
            for end in range(seq_end, query_start[seq], -tile_tokens):
                start = max(end - tile_tokens, query_start[seq])
                position = seq_lens[seq] - (seq_end - start)
                for head in range(num_kv_heads):
                    job += 1
                    if job != mine:
                        continue
                    own, asking = output[start:end], query[start:end]
                    if not seq_lens[seq]:
                        own.fill(0)
                    elif end - start == 1 and head_dim % (per_lane(key_cache) * LANES) == 0:
                        attend_token(
                            scratch, places, own[0], asking[0], key_cache, value_cache, table, head, position, reach
                        )
                    else:
                        attend_prompt(scratch, own, asking, key_cache, value_cache, table, head, position, reach)
                    mine = next_job(taken)


def batch_arrays(batch: AttentionBatch) -> tuple[np.ndarray, ...]:
    return tuple(own.numpy() for own in (batch.query_start, batch.seq_lens, batch.block_tables, batch.table_rows))


def check_group(num_heads: int, num_kv_heads: int) -> None:
    if num_heads > TILE_ROWS * num_kv_heads:
        raise InputError(
            f"The cpu attention back end takes at most {TILE_ROWS} query heads for each KV head. "
            "Pass --attention-backend reference."
        )


def paged_attention(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, batch: AttentionBatch, window: int = 0
) -> Tensor:
    check_group(query.shape[1], key_cache.shape[1])
    output, caches = torch.empty_like(query), (as_array(key_cache), as_array(value_cache))
    attention_kernel(output.numpy(), query.numpy(), *caches, *batch_arrays(batch), window, match_torch_threads())
    return output
