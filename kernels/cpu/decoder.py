"""All layers of a step in one compiled call. It is to a CPU what a graph is to a GPU: no Python between kernels."""

from typing import NamedTuple

import numpy as np
import torch
from numba import njit
from torch import Tensor

from testbed.kernels.cpu.attention import attention_kernel, batch_arrays, check_group
from testbed.kernels.cpu.compiling import as_array, kernel
from testbed.kernels.cpu.elementwise import add_rms_norm_kernel, rotate_and_store_kernel, silu_and_multiply_kernel
from testbed.kernels.cpu.matrices import leaves_to_torch, linear_kernel, scales_of
from testbed.kernels.cpu.threads import match_torch_threads
from testbed.kernels.interface import AttentionBatch, Layers, Rotation


class Arrays(NamedTuple):
    """`Layers` as Numba takes them. What a model lacks has no columns."""

    attention_norm: np.ndarray
    mlp_norm: np.ndarray
    query_norm: np.ndarray
    key_norm: np.ndarray
    # Those of `qkv`, `out`, `gate_up` and `down`.
    weights: tuple[np.ndarray, ...]
    scales: tuple[np.ndarray, ...]
    biases: tuple[np.ndarray, ...]
    windows: np.ndarray
    eps: float


@njit(no_cpython_wrapper=True)
def _carved(memory: np.ndarray, rows: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    return memory[: rows * width].reshape(rows, width), memory[rows * width :]


@kernel(parallel=False)
def decoder_kernel(
    x: np.ndarray,
    residual: np.ndarray,
    w: Arrays,
    num_heads: int,
    intermediate: int,
    cos: np.ndarray,
    sin: np.ndarray,
    kv: np.ndarray,
    batch: tuple[np.ndarray, ...],
    slots: np.ndarray,
    scratch: np.ndarray,
    threads: int,
) -> None:
    tokens, (layers, _, _, num_kv_heads, _, head_dim) = len(x), kv.shape
    query_start, seq_lens, tables, table_rows = batch
    qkv_width, query_width = (num_heads + 2 * num_kv_heads) * head_dim, num_heads * head_dim
    normed, scratch = _carved(scratch, tokens, x.shape[1])
    # The MLP's activations take the place of attention's.
    gate_up, rest = _carved(scratch, tokens, 2 * intermediate)
    gated, _ = _carved(rest, tokens, intermediate)
    flat_qkv, rest = _carved(scratch, tokens, qkv_width)
    flat_query, rest = _carved(rest, tokens, query_width)
    flat_mixed, _ = _carved(rest, tokens, query_width)
    qkv, query = flat_qkv.reshape(tokens, -1, head_dim), flat_query.reshape(tokens, -1, head_dim)
    mixed = flat_mixed.reshape(query.shape)
    for at in range(layers):
        keys, values = kv[at, 0], kv[at, 1]
        add_rms_norm_kernel(normed, x, residual, w.attention_norm[at], w.eps)
        linear_kernel(flat_qkv, normed, w.weights[0][at], w.scales[0][at], w.biases[0][at], threads)
        rotate_and_store_kernel(query, qkv, cos, sin, w.query_norm[at], w.key_norm[at], w.eps, keys, values, slots)
        attention_kernel(mixed, query, keys, values, query_start, seq_lens, tables, table_rows, w.windows[at], threads)
        linear_kernel(x, flat_mixed, w.weights[1][at], w.scales[1][at], w.biases[1][at], threads)
        add_rms_norm_kernel(normed, x, residual, w.mlp_norm[at], w.eps)
        linear_kernel(gate_up, normed, w.weights[2][at], w.scales[2][at], w.biases[2][at], threads)
        silu_and_multiply_kernel(gated, gate_up)
        linear_kernel(x, gated, w.weights[3][at], w.scales[3][at], w.biases[3][at], threads)


class Decoder:
    def __init__(self, layers: Layers, num_heads: int, num_kv_heads: int) -> None:
        check_group(num_heads, num_kv_heads)
        self._sizes, self._dtype = (num_heads, layers.gate_up.outputs // 2), layers.qkv.weight.dtype
        self._width = layers.out.outputs + 3 * max(layers.gate_up.outputs // 2, layers.qkv.outputs)
        # Kept from step to step, since fresh memory costs a page fault for every 1,024 values.
        self._scratch = np.empty(0, np.float32)
        matrices = layers.qkv, layers.out, layers.gate_up, layers.down

        def array(vectors: Tensor | None) -> np.ndarray:
            return np.zeros((len(layers.windows), 0), np.float32) if vectors is None else vectors.numpy()

        self._arrays = Arrays(
            *(array(layers.attention_norm), array(layers.mlp_norm), array(layers.query_norm), array(layers.key_norm)),
            weights=tuple(as_array(matrix.weight) for matrix in matrices),
            scales=tuple(map(scales_of, matrices)),
            biases=tuple(array(matrix.bias) for matrix in matrices),
            windows=np.array(layers.windows, np.intp),
            eps=layers.eps,
        )

    def takes(self, tokens: int) -> bool:
        return not leaves_to_torch(tokens, self._dtype)

    def run(self, x: Tensor, residual: Tensor, rotation: Rotation, kv: Tensor, batch: AttentionBatch) -> Tensor:
        if len(self._scratch) < len(x) * self._width:
            self._scratch = torch.empty(len(x) * self._width).numpy()
        turns, places = (own.numpy() for own in rotation), (as_array(kv), batch_arrays(batch), batch.slots.numpy())
        decoder_kernel(
            x.numpy(),
            residual.numpy(),
            self._arrays,
            *self._sizes,
            *turns,
            *places,
            self._scratch,
            match_torch_threads(),
        )
        return x
