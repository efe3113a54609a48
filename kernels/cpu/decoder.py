"""All layers of a step in one compiled call. It is to a CPU what a graph is to a GPU: no Python between kernels."""

from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from testbed.kernels.cpu.attention import attention_kernel, batch_arrays, check_group
from testbed.kernels.cpu.compiling import as_array, kernel
from testbed.kernels.cpu.elementwise import add_rms_norm_kernel, rotate_and_store_kernel, silu_and_multiply_kernel
from testbed.kernels.cpu.matrices import leaves_to_torch, linear_kernel, scales_of
from testbed.kernels.cpu.threads import match_torch_threads, next_job
from testbed.kernels.cpu.tiles import MOST_ROWS
from testbed.kernels.interface import AttentionBatch, Layers, Rotation

# With many tokens, a thread takes about so many by itself from one attention to the next, within its own cache.
_BLOCK_ROWS = 4 * MOST_ROWS
Several = tuple[np.ndarray, ...]


class Arrays(NamedTuple):
    """`Layers` as Numba takes them. What a model lacks has no columns."""

    # Those before attention and before the MLP, and of queries and of keys.
    norms: Several
    # Those of `qkv`, `out`, `gate_up` and `down`.
    weights: Several
    scales: Several
    biases: Several
    windows: np.ndarray
    intermediate: int
    eps: float


@njit(no_cpython_wrapper=True)
def _carved(memory: np.ndarray, rows: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    return memory[: rows * width].reshape(rows, width), memory[rows * width :]


@njit(no_cpython_wrapper=True, error_model="numpy")
def _up_to_attention(
    tokens: Several,
    start: int,
    end: int,
    w: tuple[Any, ...],
    at: int,
    kv: np.ndarray,
    scratch: np.ndarray,
    threads: int,
) -> None:
    """The rest of the layer before `at`, and the beginning of that one, for some of the tokens."""
    (norms, weights, scales, biases, intermediate, eps), own, rows = w, slice(start, end), end - start
    x, residual, query, mixed = tokens[0][own], tokens[1][own], tokens[2][own], tokens[3][own]
    normed, scratch = _carved(scratch, rows, x.shape[1])
    if at:
        gate_up, rest = _carved(scratch, rows, 2 * intermediate)
        (gated, _), last = _carved(rest, rows, intermediate), at - 1
        linear_kernel(x, mixed.reshape(rows, -1), weights[1][last], scales[1][last], biases[1][last], threads)
        add_rms_norm_kernel(normed, x, residual, norms[1][last], eps, threads)
        linear_kernel(gate_up, normed, weights[2][last], scales[2][last], biases[2][last], threads)
        silu_and_multiply_kernel(gated, gate_up, threads)
        linear_kernel(x, gated, weights[3][last], scales[3][last], biases[3][last], threads)
    if at < len(kv):
        (_, num_heads, head_dim), cos, sin, slots = query.shape, tokens[4][own], tokens[5][own], tokens[6][own]
        qkv, _ = _carved(scratch, rows, (num_heads + 2 * kv.shape[3]) * head_dim)
        add_rms_norm_kernel(normed, x, residual, norms[0][at], eps, threads)
        linear_kernel(qkv, normed, weights[0][at], scales[0][at], biases[0][at], threads)
        heads, keys, values = qkv.reshape(rows, -1, head_dim), kv[at, 0], kv[at, 1]
        rotate_and_store_kernel(query, heads, cos, sin, norms[2][at], norms[3][at], eps, keys, values, slots, threads)


@kernel(parallel=True)
def decoder_kernel(
    tokens: Several, w: Arrays, kv: np.ndarray, batch: Several, blocks: int, scratch: np.ndarray, threads: int
) -> None:
    """`tokens` are x, the residual, queries, attention's results, cosines, sines and slots.

    With one block of tokens, all threads share each kernel. With more, each thread has a row of `scratch`.
    """
    # A parallel loop takes no tuples of tuples.
    (norms, weights, scales, biases, windows, intermediate, eps), count = w, len(tokens[0])
    query, mixed, (query_start, seq_lens, tables, table_rows) = tokens[2], tokens[3], batch
    for at in range(len(kv) + 1):
        if blocks == 1:
            own = norms, weights, scales, biases, intermediate, eps
            _up_to_attention(tokens, np.intp(0), count, own, at, kv, scratch[0], threads)
        else:
            taken = np.zeros(1, np.intp)
            for thread in prange(threads):
                same = norms, weights, scales, biases, intermediate, eps
                block = next_job(taken)
                while block < blocks:
                    start, end = block * count // blocks, (block + 1) * count // blocks
                    _up_to_attention(tokens, start, end, same, at, kv, scratch[thread], np.intp(1))
                    block = next_job(taken)
        if at < len(kv):
            keys, values = kv[at, 0], kv[at, 1]
            attention_kernel(
                mixed, query, keys, values, query_start, seq_lens, tables, table_rows, windows[at], threads
            )


class Decoder:
    def __init__(self, layers: Layers, num_heads: int, num_kv_heads: int) -> None:
        check_group(num_heads, num_kv_heads)
        self._num_heads, self._dtype = num_heads, layers.qkv.weight.dtype
        self._width = layers.out.outputs + max(3 * layers.gate_up.outputs // 2, layers.qkv.outputs)
        # Kept from step to step, since fresh memory costs a page fault for every 1,024 values.
        self._scratch = np.empty(0, np.float32)
        matrices = layers.qkv, layers.out, layers.gate_up, layers.down

        def array(vectors: Tensor | None) -> np.ndarray:
            return np.zeros((len(layers.windows), 0), np.float32) if vectors is None else vectors.numpy()

        self._arrays = Arrays(
            norms=tuple(map(array, (layers.attention_norm, layers.mlp_norm, layers.query_norm, layers.key_norm))),
            weights=tuple(as_array(matrix.weight) for matrix in matrices),
            scales=tuple(map(scales_of, matrices)),
            biases=tuple(array(matrix.bias) for matrix in matrices),
            windows=np.array(layers.windows, np.intp),
            intermediate=layers.gate_up.outputs // 2,
            eps=layers.eps,
        )

    def takes(self, tokens: int) -> bool:
        return not leaves_to_torch(tokens, self._dtype)

    def run(self, x: Tensor, residual: Tensor, rotation: Rotation, kv: Tensor, batch: AttentionBatch) -> Tensor:
        threads = match_torch_threads()
        blocks = max(1, len(x) // (_BLOCK_ROWS * threads) * threads)
        heads, spaces = (
            (2, len(x), self._num_heads, kv.shape[-1]),
            (min(blocks, threads), -(-len(x) // blocks) * self._width),
        )
        split, end = prod(heads), prod(heads) + prod(spaces)
        if len(self._scratch) < end:
            self._scratch = torch.empty(end).numpy()
        attended, scratch = self._scratch[:split].reshape(heads), self._scratch[split:end].reshape(spaces)
        tokens = (x.numpy(), residual.numpy(), *attended, *(own.numpy() for own in (*rotation, batch.slots)))
        decoder_kernel(tokens, self._arrays, as_array(kv), batch_arrays(batch), blocks, scratch, threads)
        return x
