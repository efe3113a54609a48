"""A short check of a back end against the reference, on a model's own sizes, for a GPU that we may never have seen.

Each check takes `like`, a tensor with the model's type and device.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from math import ceil
from typing import Any

import torch
from torch import Tensor

from testbed.kernels import reference
from testbed.kernels.interface import NO_SLOT, AttentionBatch, HeadNorms, KernelBackend, Matrix, Rotation
from testbed.kernels.quantization import CACHE_FLOATS, concatenate, from_cache, quantize, to_cache

# Each sequence's new tokens, and its context with them.
_Lengths = Sequence[tuple[int, int]]
_BATCHES: tuple[_Lengths, ...] = (
    # Prefills and a decode. The longest chunk goes twice round the deepest pipeline of key tiles.
    ((37, 37), (1, 130), (20, 85), (70, 710)),
    # Decodes long enough to be split.
    ((1, 300), (1, 17)),
    # Short decodes, and padding.
    ((1, 100), (1, 17), (1, 0)),
)
# A context that passes a longer window would take the reference too long.
_MAX_CHECKED_WINDOW = 8192
# Of a row's error, as a share of its length.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 4e-3, torch.bfloat16: 2e-2}
# A value on the edge between two FP8 neighbours may fall to either.
_FP8_TOLERANCE = 0.1
# A size for each tiling of a product.
_PRODUCT_ROWS = (3, 40, 150)
# They end within a tile.
_PRODUCT_OUTPUTS = 208
# Where the groups of four experts start and end. Some are empty, short or long, and some rows belong to none.
_GROUP_BOUNDS = ([1, 2, 2, 5, 6], [3, 80, 80, 81, 150])


@torch.inference_mode()
def product_is_wrong(ops: KernelBackend, like: Tensor, name: str, inputs: int, group: int, biased: bool) -> bool:
    """Returns whether `linear` differs from the reference's, with weights that are quantised to the format `name`."""
    generator = torch.Generator().manual_seed(0)
    dtype = ops.activation_dtype(like.dtype)
    weight = (torch.randn(_PRODUCT_OUTPUTS, inputs, generator=generator) * inputs**-0.5).to(like.dtype)
    codes, scales = concatenate([quantize(weight, name, group)])
    bias = None
    if biased:
        bias = torch.randn(_PRODUCT_OUTPUTS, generator=generator).to(dtype)
    unpacked = Matrix(codes, bias, _PRODUCT_OUTPUTS, scales)
    packed = copy_to(unpacked._replace(weight=ops.pack(codes)), like.device)
    for rows in _PRODUCT_ROWS:
        x = torch.randn(rows, inputs, generator=generator).to(dtype)
        if not is_close(ops.linear(x.to(like.device), packed), reference.linear(x, unpacked), like.dtype):
            return True
    return False


@torch.inference_mode()
def grouped_product_is_wrong(
    ops: KernelBackend, like: Tensor, inputs: int, outputs: int, name: str | None = None, group: int | None = None
) -> bool:
    """Returns whether `grouped_linear` differs from the reference's. With `name`, the weights are of that format."""
    generator = torch.Generator().manual_seed(0)
    dtype = ops.activation_dtype(like.dtype)
    weights = (torch.randn(4, outputs, inputs, generator=generator) * inputs**-0.5).to(like.dtype)
    unpacked = Matrix(weights.float(), None, outputs)
    if name:
        codes, scales = zip(*(concatenate([quantize(weight, name, group)]) for weight in weights), strict=True)
        weights = torch.stack(codes)
        unpacked = Matrix(weights, None, outputs, torch.stack(scales))
    packed = copy_to(unpacked._replace(weight=torch.stack([ops.pack(weight) for weight in weights])), like.device)
    for bounds in _GROUP_BOUNDS:
        x = torch.randn(bounds[-1] + 2, inputs, generator=generator).to(dtype)
        starts = _int32(bounds)
        expected = reference.grouped_linear(x.float(), unpacked, starts)
        actual = ops.grouped_linear(x.to(like.device), packed, starts.to(like.device))
        if not is_close(actual, expected, like.dtype):
            return True
    return False


def wrong_dense_kernels(ops: KernelBackend, like: Tensor, hidden: int, intermediate: int) -> list[str]:
    """Returns the names of the kernels that differ from the reference, of the norm and SiLU."""
    generator = torch.Generator().manual_seed(0)
    random = partial(_random, generator, dtype=ops.activation_dtype(like.dtype))
    arguments = {
        "add_rms_norm": (random(5, hidden), random(5, hidden), random(hidden), 1e-5),
        "silu_and_multiply": (random(5, 2 * intermediate),),
    }
    return [name for name, given in arguments.items() if not _matches_reference(ops, like, name, given)]


def wrong_attention_kernels(
    ops: KernelBackend,
    like: Tensor,
    heads: tuple[int, int, int],
    block_size: int,
    window: int,
    norms: bool,
    kv_dtype: torch.dtype | None = None,
) -> list[str]:
    """Returns the names of the kernels that differ from the reference, of the two `PagedKernels`.

    `heads` are the numbers of query heads and of KV heads, and their size. With `norms`, heads are normed.
    """
    num_heads, num_kv_heads, head_dim = heads
    generator = torch.Generator().manual_seed(0)
    random = partial(_random, generator, dtype=ops.activation_dtype(like.dtype))
    wrong = []

    def compare(name: str, *arguments: object) -> None:
        if not _matches_reference(ops, like, name, arguments) and name not in wrong:
            wrong.append(name)

    for lengths in _batches_for(window):
        batch = scattered_batch(lengths, block_size, generator)
        tokens = len(batch.slots)
        num_blocks = batch.block_tables.numel()
        caches = to_cache(random(2, num_blocks, num_kv_heads, block_size, head_dim), kv_dtype or like.dtype)
        angles = random(tokens, head_dim // 2, dtype=torch.float32)
        head_norms = None
        if norms:
            head_norms = HeadNorms(random(head_dim), random(head_dim), 1e-6)
        qkv = random(tokens, num_heads + 2 * num_kv_heads, head_dim)
        compare("rotate_and_store", qkv, Rotation(angles.cos(), angles.sin()), head_norms, *caches, batch.slots)
        compare("paged_attention", random(tokens, num_heads, head_dim), *caches, batch, window)
    return wrong


def _random(generator: torch.Generator, *shape: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(shape, generator=generator).to(dtype)


def _batches_for(window: int) -> list[_Lengths]:
    """Returns the usual batches, and a decode and a prefill whose contexts pass the window."""
    batches = list(_BATCHES)
    if 0 < window <= _MAX_CHECKED_WINDOW:
        for query_len in (1, 3):
            batches.append([(query_len, query_len + window * 9 // 8)])
    return batches


def scattered_batch(lengths: _Lengths, block_size: int, generator: torch.Generator) -> AttentionBatch:
    """Returns a batch with its blocks and slots in random order. A last sequence with no context is padding."""
    query_lens, seq_lens = zip(*lengths, strict=True)
    num_seqs = len(lengths)
    num_blocks = num_seqs * ceil(max(seq_lens) / block_size)
    block_tables = torch.randperm(num_blocks, generator=generator).view(num_seqs, -1)
    slots = torch.randperm(num_blocks * block_size, generator=generator)[: sum(query_lens)]
    if not seq_lens[-1]:
        slots[-1] = NO_SLOT
    return AttentionBatch(
        query_start=_int32([0, *accumulate(query_lens)]),
        seq_lens=_int32(seq_lens),
        block_tables=_int32(block_tables),
        table_rows=_int32(range(num_seqs)),
        slots=_int32(slots),
        max_query_len=max(query_lens),
        max_seq_len=max(seq_lens),
    )


def _matches_reference(ops: KernelBackend, like: Tensor, name: str, arguments: Sequence[object]) -> bool:
    actual = _run_kernel(ops, name, arguments, like.device)
    # The reference runs on the host, where no setting makes its products less exact.
    expected = _run_kernel(reference, name, arguments, torch.device("cpu"))
    return all(is_close(*pair, like.dtype) for pair in zip(actual, expected, strict=True))


def _run_kernel(ops: KernelBackend, name: str, arguments: Sequence[object], device: torch.device) -> list[Tensor]:
    """Runs a kernel on copies of its arguments, and returns its result with what it may have changed in place.

    That is the cache or the residual stream. The first argument is left out, since a kernel may overwrite it.
    """
    copies = [copy_to(argument, device) for argument in arguments]
    result = getattr(ops, name)(*copies)
    return [result, *(copy for copy in copies[1:] if isinstance(copy, Tensor))]


def copy_to(value: Any, device: torch.device) -> Any:
    """Copies a kernel's argument, with all tensors in it, to the device."""
    if isinstance(value, Tensor):
        return value.to(device, copy=True)
    if isinstance(value, AttentionBatch):
        return AttentionBatch(*(copy_to(field, device) for field in vars(value).values()))
    if isinstance(value, Rotation | HeadNorms | Matrix):
        return type(value)(*(copy_to(field, device) for field in value))
    return value


def is_close(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Returns whether each row is as near to the expected one as a model of `dtype` should come."""
    tolerance = _FP8_TOLERANCE if actual.dtype in CACHE_FLOATS else _TOLERANCE[dtype]
    actual = from_cache(actual.to(expected.device))
    expected = from_cache(expected)
    return bool(((actual - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all())


def _int32(values: object) -> Tensor:
    return torch.as_tensor(values).int()
