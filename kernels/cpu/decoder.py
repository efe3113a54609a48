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
from testbed.kernels.cpu.tiles import MAX_ROWS
from testbed.kernels.interface import AttentionBatch, Layers, Rotation

# With many tokens, a thread takes about so many by itself from one attention to the next, within its own cache.
_BLOCK_ROWS = 4 * MAX_ROWS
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
    tokens: Several,
    w: Arrays,
    kv: np.ndarray,
    batch: Several,
    phases: tuple[int, int],
    blocks: int,
    scratch: np.ndarray,
    threads: int,
) -> None:
    """`tokens` are x, the residual, queries, attention's results, cosines, sines and slots.

    It runs a range of `phases`. The odd ones are the layers' attention, and the even ones all that lies between.
    With one block of tokens, all threads share each kernel. With more, each thread has a row of `scratch`.
    """
    # A parallel loop takes no tuples of tuples.
    (norms, weights, scales, biases, windows, intermediate, eps), count = w, len(tokens[0])
    query, mixed, (query_start, seq_lens, tables, table_rows) = tokens[2], tokens[3], batch
    for phase in range(phases[0], phases[1]):
        at = phase // 2
        if phase % 2:
            keys, values = kv[at, 0], kv[at, 1]
            attention_kernel(
                mixed, query, keys, values, query_start, seq_lens, tables, table_rows, windows[at], threads
            )
        elif blocks == 1:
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


def _as_decodes(batch: Several, places: np.ndarray) -> Several:
    """A batch in which the token at each of the places is a sequence by itself."""
    query_start, seq_lens, tables, table_rows = batch
    seqs = np.searchsorted(query_start, places, "right") - 1
    lengths = seq_lens[seqs] - (query_start[seqs + 1] - 1 - places)
    return np.arange(len(places) + 1, dtype=np.int32), lengths, tables, table_rows[seqs]


class Decoder:
    def __init__(self, layers: Layers, num_heads: int, num_kv_heads: int) -> None:
        check_group(num_heads, num_kv_heads)
        self._num_heads, self._dtype = num_heads, layers.qkv.weight.dtype
        self._width = layers.out.outputs + max(3 * layers.gate_up.outputs // 2, layers.qkv.outputs)
        # Kept from step to step, since fresh memory costs a page fault for every 1,024 values.
        self._attended = self._scratch = np.empty(0, np.float32)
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

    def run(
        self, x: Tensor, residual: Tensor, rotation: Rotation, kv: Tensor, batch: AttentionBatch, wanted: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        heads = 2, len(x), self._num_heads, kv.shape[-1]
        self._attended = _at_least(self._attended, prod(heads))
        attended = self._attended[: prod(heads)].reshape(heads)
        tokens = (x.numpy(), residual.numpy(), *attended, *(own.numpy() for own in (*rotation, batch.slots)))
        cache, seqs, last_attention, end = as_array(kv), batch_arrays(batch), 2 * len(kv) - 1, 2 * len(kv) + 1
        if wanted is None:
            self._run_phases(tokens, cache, seqs, (0, end))
            return x, residual
        # Of the last layer, the other tokens need only their keys and values.
        self._run_phases(tokens, cache, seqs, (0, last_attention))
        tokens = tuple(own[wanted.numpy()] for own in tokens)
        if len(wanted):
            self._run_phases(tokens, cache, _as_decodes(seqs, wanted.numpy()), (last_attention, end))
        return torch.from_numpy(tokens[0]), torch.from_numpy(tokens[1])

    def _run_phases(self, tokens: Several, kv: np.ndarray, batch: Several, phases: tuple[int, int]) -> None:
        count, threads = len(tokens[0]), match_torch_threads()
        blocks = max(1, count // (_BLOCK_ROWS * threads) * threads)
        spaces = min(blocks, threads), -(-count // blocks) * self._width
        self._scratch = _at_least(self._scratch, prod(spaces))
        scratch = self._scratch[: prod(spaces)].reshape(spaces)
        decoder_kernel(tokens, self._arrays, kv, batch, phases, blocks, scratch, threads)


def fuse_layers(layers: Layers, num_heads: int, num_kv_heads: int) -> Decoder | None:
    """Returns the layers as one compiled call, or None if they have experts."""
    if layers.router:
        return None
    return Decoder(layers, num_heads, num_kv_heads)


def _at_least(memory: np.ndarray, size: int) -> np.ndarray:
    return memory if len(memory) >= size else torch.empty(size).numpy()
