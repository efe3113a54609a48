"""The codes of quantised weights: how they lie in memory, and how they are widened in registers."""

import torch
from torch import Tensor

import triton
import triton.language as tl
from testbed.kernels.triton.fp8 import widened

# A product on the tensor cores is at least 16 deep, and words of 4-bit weights make four products.
LEAST_INPUTS = 64


def pack(weight: Tensor) -> Tensor:
    """Of each 32 weights of 4 bits, a 16-bit word gets every eighth. One shift then gives a run of eight."""
    if weight.dtype != torch.int32:
        return weight
    both = weight.view(torch.uint8)
    runs = torch.stack([both & 15, both >> 4], dim=-1).view(len(weight), -1, 4, 8).transpose(2, 3)
    return (runs[..., ::2] | runs[..., 1::2] << 4).flatten(1).contiguous().view(torch.int32)


def as_words(codes: Tensor) -> tuple[Tensor, int]:
    """What `pack` gave, as a kernel reads it, and how many weights a word holds."""
    return (codes.view(torch.int16), 4) if codes.dtype == torch.int32 else (codes, 1)


@triton.jit
def first_inputs(words: tl.tensor, PER_WORD: tl.constexpr) -> tl.tensor:
    """The input of each word's first weight. That of its next is 8 further on."""
    return tl.max_contiguous(tl.multiple_of(words + words // 8 * 24, 8), 8) if PER_WORD == 4 else words


@triton.constexpr_function
def _assembly(shift: int, bits: int) -> str:
    return f"shr.b32 $0, $1, {shift}; lop3.b32 $0, $0, 0x000F000F, {bits * 0x10001}, 0xEA;"


@triton.jit
def steps_of(words: tl.tensor, PART: tl.constexpr, dtype: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """One weight of each word, before it is scaled."""
    if words.dtype == tl.int16 and ARCH > 0 and dtype != tl.float32:
        # A GPU converts slowly, so they become the last digits of a float, two to an instruction.
        # This is the power of two whose last digit is worth 1, and its bits.
        POWER: tl.constexpr = 128 if dtype == tl.bfloat16 else 1024
        BITS: tl.constexpr = 0x4300 if dtype == tl.bfloat16 else 0x6400
        raised = tl.inline_asm_elementwise(_assembly(4 * PART, BITS), "=r,r", [words], dtype.value, True, 2)
        steps = raised - tl.full([], POWER + 8, dtype)
    elif words.dtype == tl.int16:
        steps = (((words >> 4 * PART) & 15).to(tl.float32) - 8.0).to(dtype)
    elif words.dtype == tl.int8:
        steps = words.to(dtype)
    else:
        steps = widened(words, dtype, ARCH)
    return steps
