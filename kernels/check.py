"""A short check of a back end against the reference, on a model's own sizes, for a GPU that we may never have seen."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from testbed.kernels import reference
from testbed.kernels.interface import NO_SLOT, AttentionBatch, HeadNorms, KernelBackend, Matrix, Rotation
from testbed.kernels.quantization import CACHE_FLOATS, concatenate, from_cache, quantize, to_cache

# Each sequence's new tokens and context: a mixed batch, decodes long enough to be split, and short ones with padding.
# The longest chunk goes twice round the deepest pipeline of key tiles.
_BATCHES = (((37, 37), (1, 130), (20, 85), (70, 710)), ((1, 300), (1, 17)), ((1, 100), (1, 17), (1, 0)))
# A context that passes a longer window would take the reference too long.
_LONGEST_WINDOW = 8192
# Of a row's error, as a share of its length.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 4e-3, torch.bfloat16: 2e-2}
# A value on the edge between two FP8 neighbours may fall to either.
_FP8_TOLERANCE = 0.1
# A size for each tiling of a product, and outputs that end within a tile.
_PRODUCT_ROWS, _PRODUCT_OUTPUTS = (3, 40, 150), 208


def _copied(value: Any, device: torch.device) -> Any:
    if isinstance(value, AttentionBatch):
        return AttentionBatch(*(_copied(own, device) for own in vars(value).values()))
    if isinstance(value, Rotation | HeadNorms | Matrix):
        return type(value)(*(_copied(own, device) for own in value))
    return value.to(device, copy=True) if isinstance(value, Tensor) else value


def _agree(ours: Tensor, theirs: Tensor, dtype: torch.dtype) -> bool:
    tolerance = _FP8_TOLERANCE if ours.dtype in CACHE_FLOATS else _TOLERANCE[dtype]
    ours, theirs = from_cache(ours.cpu()), from_cache(theirs)
    return bool(((ours - theirs).norm(dim=-1) <= tolerance * theirs.norm(dim=-1)).all())


@torch.inference_mode()
def product_is_wrong(ops: KernelBackend, like: Tensor, name: str, inputs: int, group: int, biased: bool) -> bool:
    """With weights that are quantised to `name`, in a model whose other weights are `like` that one."""
    generator, dtype = torch.Generator().manual_seed(0), ops.activation_dtype(like.dtype)
    weight = (torch.randn(_PRODUCT_OUTPUTS, inputs, generator=generator) * inputs**-0.5).to(like.dtype)
    codes, scales = concatenate([quantize(weight, name, group)])
    bias = torch.randn(_PRODUCT_OUTPUTS, generator=generator).to(dtype) if biased else None
    plain = Matrix(codes, bias, _PRODUCT_OUTPUTS, scales)
    own = _copied(plain._replace(weight=ops.pack(codes)), like.device)
    batches = (torch.randn(rows, inputs, generator=generator).to(dtype) for rows in _PRODUCT_ROWS)
    return not all(_agree(ops.linear(x.to(like.device), own), reference.linear(x, plain), like.dtype) for x in batches)


@torch.inference_mode()
def grouped_product_is_wrong(ops: KernelBackend, like: Tensor, inputs: int, outputs: int) -> bool:
    """With groups that are empty, short and long, and rows that belong to none."""
    generator, dtype = torch.Generator().manual_seed(0), ops.activation_dtype(like.dtype)
    weights = (torch.randn(4, outputs, inputs, generator=generator) * inputs**-0.5).to(like.dtype)
    packed = Matrix(torch.stack([ops.pack(own.to(like.device)) for own in weights]), None, outputs)
    for edges in ([1, 2, 2, 5, 6], [3, 80, 80, 81, 150]):
        x, starts = torch.randn(edges[-1] + 2, inputs, generator=generator).to(dtype), torch.tensor(edges).int()
        exact = reference.grouped_linear(x.float(), Matrix(weights.float(), None, outputs), starts)
        if not _agree(ops.grouped_linear(x.to(like.device), packed, starts.to(like.device)), exact, like.dtype):
            return True
    return False


def wrong_kernels(
    ops: KernelBackend,
    like: Tensor,
    hidden: int,
    heads: tuple[int, int, int],
    block_size: int,
    window: int,
    norms: bool,
    kv_dtype: torch.dtype | None = None,
    intermediate: int | None = None,
) -> list[str]:
    """The names of those that disagree. `heads` are query heads, KV heads and their size, and `like` is a weight."""
    (num_heads, num_kv_heads, head_dim), wrong = heads, []
    generator, dtype = torch.Generator().manual_seed(0), ops.activation_dtype(like.dtype)

    def random(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape, generator=generator).to(dtype)

    def compare(name: str, *arguments: object) -> None:
        results = []
        # The reference runs on the host, where no setting makes its products less exact.
        for backend, device in ((ops, like.device), (reference, torch.device("cpu"))):
            own = [_copied(each, device) for each in arguments]
            # A kernel's results include what it does to the cache and the residual stream.
            changed = getattr(backend, name)(*own), *own[1:]
            results.append([each for each in changed if isinstance(each, Tensor)])
        if not all(_agree(ours, theirs, like.dtype) for ours, theirs in zip(*results, strict=True)):
            wrong.append(name)

    def ints(values: object) -> Tensor:
        return torch.as_tensor(values).int()

    compare("add_rms_norm", random(5, hidden), random(5, hidden), random(hidden), 1e-5)
    compare("silu_and_multiply", random(5, 2 * (intermediate or hidden)))
    past_window = [((new, new + window * 9 // 8),) for new in (1, 3) if 0 < window <= _LONGEST_WINDOW]
    for lengths in (*_BATCHES, *past_window):
        (new, contexts), seqs = zip(*lengths, strict=True), len(lengths)
        tokens, width = sum(new), -(-max(contexts) // block_size)
        tables = torch.randperm(seqs * width, generator=generator).view(seqs, width)
        slots = ints(torch.randperm(seqs * width * block_size, generator=generator)[:tokens])
        if not contexts[-1]:
            slots[-1] = NO_SLOT
        places = ints([0, *accumulate(new)]), ints(contexts), ints(tables), ints(range(seqs)), slots
        caches = to_cache(random(2, seqs * width, num_kv_heads, block_size, head_dim), kv_dtype or like.dtype)
        angles = random(tokens, head_dim // 2, dtype=torch.float32)
        head_norms = HeadNorms(random(head_dim), random(head_dim), 1e-6) if norms else None
        qkv = random(tokens, num_heads + 2 * num_kv_heads, head_dim)
        compare("rotate_and_store", qkv, Rotation(angles.cos(), angles.sin()), head_norms, *caches, slots)
        batch = AttentionBatch(*places, max(new), max(contexts))
        compare("paged_attention", random(tokens, num_heads, head_dim), *caches, batch, window)
    return list(dict.fromkeys(wrong))
