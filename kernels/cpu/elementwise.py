"""Norms, SiLU and the rotary embedding. A kernel shares the tokens among the threads, unless they are few."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from testbed.kernels.cpu import simd
from testbed.kernels.cpu.compiling import as_array, helper, kernel, summing_helper
from testbed.kernels.cpu.emit import LANES
from testbed.kernels.cpu.matrices import NO_BIAS
from testbed.kernels.cpu.threads import match_torch_threads
from testbed.kernels.interface import HeadNorms, Rotation

_WORTH_THREADS = 6


@summing_helper
def _rms_norm(out: np.ndarray, x: np.ndarray, weight: np.ndarray, eps: float) -> None:
    squares = np.float32(0)
    for at in range(len(x)):
        squares += x[at] * x[at]
    scale = np.float32(1 / np.sqrt(squares / len(x) + eps))
    for at in range(len(x)):
        out[at] = x[at] * scale * weight[at]


@helper
def _add_rms_norm_row(out: np.ndarray, x: np.ndarray, residual: np.ndarray, weight: np.ndarray, eps: float) -> None:
    for at in range(len(x)):
        residual[at] += x[at]
    _rms_norm(out, residual, weight, eps)


@helper
def _silu_and_multiply_row(out: np.ndarray, gate_up: np.ndarray) -> None:
    width = len(out)
    in_vectors = width - width % LANES
    for at in range(0, in_vectors, LANES):
        simd.store(out, at, simd.multiply(simd.silu(simd.load(gate_up, at)), simd.load(gate_up, width + at)))
    for at in range(in_vectors, width):
        out[at] = gate_up[at] / (1 + np.exp(-gate_up[at])) * gate_up[width + at]


@helper
def _turn(out: np.ndarray, head: np.ndarray, cos: np.ndarray, sin: np.ndarray, norm: np.ndarray, eps: float) -> None:
    """`out` is another array than `head`, which is changed too if there is a `norm`."""
    if len(norm):
        _rms_norm(head, head, norm, eps)
    half = len(cos)
    first, second, upper = head[:half], head[half:], out[half:]
    for at in range(half):
        out[at] = first[at] * cos[at] - second[at] * sin[at]
        upper[at] = second[at] * cos[at] + first[at] * sin[at]


@helper
def _rotate_and_store_row(
    query: np.ndarray,
    qkv: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    query_norm: np.ndarray,
    key_norm: np.ndarray,
    eps: float,
    key_cache: np.ndarray,
    value_cache: np.ndarray,
    slot: int,
) -> None:
    (_, num_kv_heads, block_size, head_dim), num_heads = key_cache.shape, len(query)
    # The first query head serves as scratch for the keys.
    for head in range(num_kv_heads if slot >= 0 else 0):
        place = ((slot // block_size * num_kv_heads + head) * block_size + slot % block_size) * head_dim
        _turn(query[0], qkv[num_heads + head], cos, sin, key_norm, eps)
        simd.narrow_all(key_cache, place, query, 0, head_dim)
        simd.narrow_all(value_cache, place, qkv, (num_heads + num_kv_heads + head) * head_dim, head_dim)
    for head in range(num_heads):
        _turn(query[head], qkv[head], cos, sin, query_norm, eps)


@kernel(parallel=True)
def add_rms_norm_kernel(
    out: np.ndarray, x: np.ndarray, residual: np.ndarray, weight: np.ndarray, eps: float, threads: int
) -> None:
    if len(x) < _WORTH_THREADS or threads == 1:
        for token in range(len(x)):
            _add_rms_norm_row(out[token], x[token], residual[token], weight, eps)
    else:
        for token in prange(len(x)):
            _add_rms_norm_row(out[token], x[token], residual[token], weight, eps)


@kernel(parallel=True)
def silu_and_multiply_kernel(out: np.ndarray, gate_up: np.ndarray, threads: int) -> None:
    if len(out) < _WORTH_THREADS or threads == 1:
        for token in range(len(out)):
            _silu_and_multiply_row(out[token], gate_up[token])
    else:
        for token in prange(len(out)):
            _silu_and_multiply_row(out[token], gate_up[token])


@kernel(parallel=True)
def rotate_and_store_kernel(
    query: np.ndarray,
    qkv: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    query_norm: np.ndarray,
    key_norm: np.ndarray,
    eps: float,
    key_cache: np.ndarray,
    value_cache: np.ndarray,
    slots: np.ndarray,
    threads: int,
) -> None:
    if len(qkv) < _WORTH_THREADS or threads == 1:
        for at in range(len(qkv)):
            _rotate_and_store_row(
                query[at], qkv[at], cos[at], sin[at], query_norm, key_norm, eps, key_cache, value_cache, slots[at]
            )
    else:
        for at in prange(len(qkv)):
            _rotate_and_store_row(
                query[at], qkv[at], cos[at], sin[at], query_norm, key_norm, eps, key_cache, value_cache, slots[at]
            )


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = torch.empty_like(x)
    add_rms_norm_kernel(out.numpy(), x.numpy(), residual.numpy(), weight.numpy(), eps, match_torch_threads())
    return out


def silu_and_multiply(gate_up: Tensor) -> Tensor:
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    silu_and_multiply_kernel(out.numpy(), gate_up.numpy(), match_torch_threads())
    return out


def rotate_and_store(
    qkv: Tensor, rotation: Rotation, norms: HeadNorms | None, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> Tensor:
    query = qkv.new_empty(len(qkv), qkv.shape[1] - 2 * key_cache.shape[1], qkv.shape[2])
    weights = (norms.query.numpy(), norms.key.numpy(), norms.eps) if norms else (NO_BIAS, NO_BIAS, 0.0)
    turns, caches = (own.numpy() for own in rotation), (as_array(key_cache), as_array(value_cache))
    rotate_and_store_kernel(query.numpy(), qkv.numpy(), *turns, *weights, *caches, slots.numpy(), match_torch_threads())
    return query
