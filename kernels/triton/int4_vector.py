"""One row times 4-bit weights, in about two instructions a weight, so that it waits only for memory.

A code that is masked where it lies in its word already has the bits of a float32: a subnormal, worth the code times
a power of two. GPUs multiply subnormals at full speed, so nothing is converted, and that power is moved to the
activation. The codes' offset of 8 is taken off afterwards, as 8 times the activations' sum.
"""

from torch import Tensor

import triton
import triton.language as tl
from testbed.kernels.interface import Matrix
from testbed.kernels.triton.launch import launch

# A thread takes a *chunk* of each output's weights: 16 bytes, which lie within one group.
_CHUNK_INPUTS = tl.constexpr(32)
_MAX_TILE_CHUNKS = 128
# Activations are multiplied by two to this power, so that their products with subnormals keep every digit.
_GAIN_BITS = tl.constexpr(96)
# The least subnormal is two to the minus this.
_SUBNORMAL_BITS = tl.constexpr(149)


@triton.jit
def _unbind_four(values: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns the four `[a, b]` parts of `[a, b, 4]`."""
    even, odd = tl.split(tl.reshape(values, [values.shape[0], values.shape[1], 2, 2]))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _times_code(words: tl.tensor, x: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """Returns the code at `INDEX` in each word, times `x`, times two to the power of _GAIN_BITS - _SUBNORMAL_BITS."""
    # The last two codes lie in the exponent, and must first be moved out of it.
    SHIFT: tl.constexpr = 8 * (INDEX // 6)
    PLACE: tl.constexpr = 4 * INDEX - SHIFT
    code = ((words >> SHIFT) & (15 << PLACE)).to(tl.float32, bitcast=True)
    return code * (x * 2.0 ** (_GAIN_BITS - PLACE))


@triton.jit
def int4_vector_kernel(
    output: tl.tensor,
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    num_outputs: tl.tensor,
    scale_stride: tl.tensor,
    CHUNKS: tl.constexpr,
    CHUNKS_PER_GROUP: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_CHUNKS: tl.constexpr,
) -> None:
    """Computes TILE_OUTPUTS outputs of one row. `bias` may be None."""
    row = tl.program_id(1).to(tl.int64)
    outputs = tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    is_output = outputs < num_outputs
    x += row * CHUNKS * _CHUNK_INPUTS
    codes += outputs[:, None].to(tl.int64) * CHUNKS * 4

    sums = tl.zeros([TILE_OUTPUTS, TILE_CHUNKS], tl.float32)
    for first_chunk in range(0, CHUNKS, TILE_CHUNKS):
        chunks = first_chunk + tl.arange(0, TILE_CHUNKS)
        is_chunk = chunks < CHUNKS
        columns = (4 * first_chunk + tl.arange(0, 4 * TILE_CHUNKS))[None, :]
        stored = tl.load(codes + columns, is_output[:, None] & (columns < 4 * CHUNKS), other=0)
        words = _unbind_four(tl.reshape(stored, [TILE_OUTPUTS, TILE_CHUNKS, 4]))
        scale_offsets = (chunks // CHUNKS_PER_GROUP * scale_stride)[None, :] + outputs[:, None]
        chunk_scales = tl.load(scales + scale_offsets, is_output[:, None] & is_chunk[None, :], other=0.0)

        products = tl.zeros([TILE_OUTPUTS, TILE_CHUNKS], tl.float32)
        x_sums = tl.zeros([1, TILE_CHUNKS], tl.float32)
        for word in tl.static_range(4):
            inputs = chunks[:, None] * _CHUNK_INPUTS + 8 * word + tl.arange(0, 8)[None, :]
            x_tile = tl.load(x + inputs, is_chunk[:, None], other=0.0).to(tl.float32)
            even, odd = tl.split(tl.reshape(x_tile, [1, TILE_CHUNKS, 4, 2]))
            x_even = _unbind_four(even)
            x_odd = _unbind_four(odd)
            for pair in tl.static_range(4):
                products += _times_code(words[word], x_even[pair], 2 * pair)
                products += _times_code(words[word], x_odd[pair], 2 * pair + 1)
                x_sums += x_even[pair] + x_odd[pair]
        sums += (products * 2.0 ** (_SUBNORMAL_BITS - _GAIN_BITS) - 8.0 * x_sums) * chunk_scales.to(tl.float32)

    totals = tl.sum(sums, axis=1)
    if bias is not None:
        totals += tl.load(bias + outputs, is_output, other=0.0).to(tl.float32)
    tl.store(output + row * num_outputs + outputs, totals.to(output.dtype.element_ty), is_output)


def int4_vector_linear(x: Tensor, matrix: Matrix, *, tile_outputs: int) -> Tensor:
    """Computes `linear`. Each row reads all the weights, so it suits only one."""
    assert matrix.scales is not None
    rows, inputs = x.shape
    chunks = inputs // _CHUNK_INPUTS.value
    tile_chunks = min(_MAX_TILE_CHUNKS, max(32, triton.next_power_of_2(chunks)))
    output = x.new_empty(rows, matrix.outputs)
    launch(
        int4_vector_kernel,
        (triton.cdiv(matrix.outputs, tile_outputs), rows),
        output,
        x,
        matrix.weight,
        matrix.scales,
        matrix.bias,
        matrix.outputs,
        matrix.scales.stride(0),
        CHUNKS=chunks,
        CHUNKS_PER_GROUP=chunks // len(matrix.scales),
        TILE_OUTPUTS=tile_outputs,
        TILE_CHUNKS=tile_chunks,
        num_warps=tile_chunks // 32,
    )
    return output
