"""Seeded, ragged batches over scattered blocks, and a way to check a back end in another process."""

import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from itertools import accumulate

import torch

from testbed.kernels.backends import select_backend
from testbed.kernels.interface import AttentionBatch

TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


@dataclass(frozen=True)
class Case:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    block_size: int
    lengths: tuple[tuple[int, int], ...]
    """Each sequence's (new tokens, context with them)."""
    query_gain: float = 1.0


MIXED = ((1, 1), (37, 37), (1, 130), (20, 85), (2, 64), (1, 65))
CASES = {
    "mixed": Case(9, 3, 64, 16, MIXED),
    "decodes": Case(8, 2, 128, 16, ((1, 200), (1, 16), (1, 17), (1, 1), (1, 64), (1, 63), (1, 3))),
    "one-decode": Case(4, 1, 64, 32, ((1, 70),)),
    "long-prefill": Case(2, 1, 32, 16, ((270, 270),)),
    "long-chunk": Case(7, 1, 32, 256, ((45, 300), (1, 257))),
    "no-groups-blocks-of-1": Case(2, 2, 16, 1, MIXED),
    "head-80-blocks-of-5": Case(6, 2, 80, 5, MIXED),
    "head-96-blocks-of-48": Case(5, 1, 96, 48, MIXED),
    "head-256": Case(2, 1, 256, 16, MIXED),
    "head-8": Case(4, 2, 8, 4, MIXED),
    "head-100": Case(1, 1, 100, 7, MIXED),
    "group-wider-than-a-tile": Case(71, 1, 16, 16, ((1, 20), (3, 70))),
    "scores-that-overflow-exp": Case(4, 2, 64, 16, MIXED, query_gain=40.0),
}


@dataclass(frozen=True)
class Inputs:
    """Whole contexts laid end to end, and the batch that asks about the last tokens of each."""

    query: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    context_slots: torch.Tensor
    batch: AttentionBatch
    cache_shape: tuple[int, ...]
    scale: float

    def written_caches(self, backend):
        """Caches that hold the contexts, and NaN in every other slot, block 0 included."""
        caches = self.keys.new_full((2, *self.cache_shape), torch.nan)
        backend.write_kv(self.keys, self.values, *caches, self.context_slots)
        return caches

    def attend(self, backend):
        return backend.paged_attention(self.query, *self.written_caches(backend), self.batch, self.scale)


def make_inputs(case, dtype, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    query_lens, seq_lens = zip(*case.lengths, strict=True)
    block_counts = [-(-seq_len // case.block_size) for seq_len in seq_lens]
    num_blocks = sum(block_counts) + 4
    scattered = torch.randperm(num_blocks - 1, generator=generator) + 1
    tables = scattered[: sum(block_counts)].split(block_counts)
    slots = [
        (table[:, None] * case.block_size + torch.arange(case.block_size)).flatten()[:seq_len]
        for table, seq_len in zip(tables, seq_lens, strict=True)
    ]
    batch = AttentionBatch(
        query_start=torch.tensor([0, *accumulate(query_lens)], dtype=torch.int32, device=device),
        seq_lens=torch.tensor(seq_lens, dtype=torch.int32, device=device),
        block_tables=torch.nn.utils.rnn.pad_sequence(tables, batch_first=True).to(device, torch.int32),
        slots=torch.cat([own[-new:] for own, new in zip(slots, query_lens, strict=True)]).to(device),
        max_query_len=max(query_lens),
        max_seq_len=max(seq_lens),
    )

    def projection(num_tokens, num_heads, spare_heads, gain=1.0):
        """A slice of a wider tensor, as a fused projection gives."""
        fused = torch.randn(num_tokens, spare_heads + num_heads, case.head_dim, generator=generator) * gain
        return fused.to(device, dtype)[:, spare_heads:]

    return Inputs(
        query=projection(sum(query_lens), case.num_heads, 2, case.query_gain),
        keys=projection(sum(seq_lens), case.num_kv_heads, 1),
        values=projection(sum(seq_lens), case.num_kv_heads, 3),
        context_slots=torch.cat(slots).to(device),
        batch=batch,
        cache_shape=(num_blocks, case.num_kv_heads, case.block_size, case.head_dim),
        scale=case.head_dim**-0.5,
    )


def assert_close(actual, expected, case):
    # A score's rounding error grows with its size, which only float32 is fine enough to show.
    tolerance = max(TOLERANCE[expected.dtype], TOLERANCE[torch.float32] * case.query_gain)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def check_against_reference(backend_name, case, dtype, device="cpu"):
    backend = select_backend(torch.device(device), backend_name)
    reference = select_backend(torch.device(device), "reference")
    inputs = make_inputs(case, dtype, device)
    torch.testing.assert_close(
        inputs.written_caches(backend), inputs.written_caches(reference), atol=0, rtol=0, equal_nan=True
    )
    assert_close(inputs.attend(backend), inputs.attend(reference), case)


def check_blocks_past_32_bit_offsets(backend_name, device="cpu"):
    """The 4 GiB cache is left uninitialised, so on a CPU only the few pages in use take memory."""
    case = CASES["one-decode"]
    backend, inputs = (
        select_backend(torch.device(device), backend_name),
        make_inputs(case, torch.float16, device),
    )
    num_blocks, *block_shape = inputs.cache_shape
    skipped = 2**31 // math.prod(block_shape)
    pool = inputs.keys.new_empty(skipped + 2 * num_blocks, *block_shape)
    caches = pool[:-num_blocks], pool[num_blocks:]

    backend.write_kv(inputs.keys, inputs.values, *caches, inputs.context_slots + skipped * case.block_size)
    batch = replace(inputs.batch, block_tables=inputs.batch.block_tables + skipped)
    actual = backend.paged_attention(inputs.query, *caches, batch, inputs.scale)

    assert_close(actual, inputs.attend(select_backend(torch.device(device), "reference")), case)


def cpu_kernel_compilations():
    from testbed.kernels.cpu.attention import attention_kernel

    return attention_kernel.stats.cache_misses.total()


def process_with(**environment):
    """An executor with one fresh process, for settings that Triton and Numba read only on import."""
    # The child imports this module before it sets them, so this module may import neither at its top.
    return ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), initializer=_set_environment, initargs=(environment,)
    )


def _set_environment(environment):
    os.environ.update(environment)
