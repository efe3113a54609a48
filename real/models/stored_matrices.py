"""Reads a quantised matrix as compressed-tensors, AWQ, GPTQ or FP8 checkpoints lay it out.

Everything here raises CheckpointError.
"""

from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from testbed.kernels.quantization import MIN_GROUP, Quantized, pack_int4
from testbed.real.models.checkpoint import Checkpoint
from testbed.real.models.config import CheckpointError
from testbed.real.models.quantization_config import QuantizationConfig

# A quantised module has one of these tensors, and a plain one has none.
SCALE_NAMES = ("weight_scale", "weight_scale_inv", "scales")
# Where each of eight neighbouring outputs lies in one of AWQ's words.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
_WORD_BITS = 32


def scale_name(checkpoint: Checkpoint, module: str) -> str | None:
    """Returns the name of a module's scales, or None if it is not quantised."""
    names = (f"{module}.{name}" for name in SCALE_NAMES)
    return next((name for name in names if name in checkpoint), None)


@dataclass(frozen=True)
class StoredMatrix:
    """One module's tensors. A weight is its code less its group's zero point, times that group's scale."""

    checkpoint: Checkpoint
    config: QuantizationConfig
    name: str
    outputs: int
    inputs: int

    def __post_init__(self) -> None:
        multiple = self.config.group_size
        if not multiple and (self.config.packed or self.config.bits == 4):
            multiple = MIN_GROUP
        if multiple and self.inputs % multiple:
            raise CheckpointError(
                f"{self.name} has {self.inputs} inputs, and its format needs a multiple of {multiple}."
            )

    def quantized(self, dtype: torch.dtype) -> Quantized:
        """Returns it in the format `config.loaded_as`, with scales of `dtype`."""
        if not torch.equal(self._group_of_inputs(), self._groups_in_order()):
            raise CheckpointError(f"{self._order_name} reorders groups, but config.json has no desc_act or actorder.")
        scales = self._scales(dtype)
        codes = self._codes()
        if self.config.name == "fp8":
            return Quantized(codes.view(torch.uint8), scales)
        zero_points = self._zero_points()
        if not self.config.symmetric:
            # Only 4 bits come here, and the difference of two such numbers fits in a byte.
            groups = codes.unflatten(1, (self._num_groups, -1))
            return Quantized((groups - zero_points[..., None].to(torch.int8)).flatten(1), scales)
        if self.config.bits == 4:
            return Quantized(pack_int4(codes), scales)
        return Quantized(codes, scales)

    def dequantized(self) -> Tensor:
        """Returns its weights in float32."""
        groups = self._group_of_inputs()
        scales = self._scales(torch.float32)
        return self._codes().float().sub_(self._zero_points()[:, groups]).mul_(scales[:, groups])

    @property
    def _num_groups(self) -> int:
        return self.inputs // (self.config.group_size or self.inputs)

    @property
    def _is_transposed(self) -> bool:
        """Whether its tensors have the outputs last."""
        return self.config.method in ("awq", "gptq")

    @property
    def _order_name(self) -> str:
        return f"{self.name}.g_idx" if self._is_transposed else f"{self.name}.weight_g_idx"

    def _groups_in_order(self) -> Tensor:
        return torch.arange(self.inputs, dtype=torch.int32) // (self.inputs // self._num_groups)

    def _group_of_inputs(self) -> Tensor:
        """Returns each input's group. With act-order, a group's inputs are not neighbours."""
        if self._order_name not in self.checkpoint and not self.config.reorders_groups:
            return self._groups_in_order()
        groups = self.checkpoint.read_codes(self._order_name, (self.inputs,), torch.int32)
        if groups.min() < 0 or groups.max() >= self._num_groups:
            raise CheckpointError(f"{self._order_name} names a group beyond the {self._num_groups} that there are.")
        return groups

    def _scales(self, dtype: torch.dtype) -> Tensor:
        """Returns the scales as `[outputs, groups]`."""
        name = scale_name(self.checkpoint, self.name)
        if not name:
            expected = "scales" if self._is_transposed else "weight_scale"
            raise CheckpointError(f"the weights lack {self.name}.{expected}, which config.json calls for.")
        if self._is_transposed:
            scales = self.checkpoint.read(name, (self._num_groups, self.outputs)).T
        elif self.config.per_tensor:
            scales = self.checkpoint.read(name, self._scalar_shape(name))
        else:
            rows = self.config.outputs_per_scale
            blocks = self.checkpoint.read(name, (-(-self.outputs // rows), self._num_groups))
            scales = blocks.repeat_interleave(rows, dim=0)[: self.outputs]
        scales = scales.to(dtype)
        if not scales.isfinite().all():
            raise CheckpointError(f"{name} holds a value that is not finite in {dtype}.")
        return scales.expand(self.outputs, self._num_groups)

    def _scalar_shape(self, name: str) -> tuple[int, ...]:
        """Returns the shape to expect of a single number, which writers give no, one or two dimensions."""
        shape = self.checkpoint.shape_of(name)
        return shape if prod(shape) == 1 and len(shape) <= 2 else (1,)

    def _codes(self) -> Tensor:
        """Returns `[outputs, inputs]` in FP8, or in int8 with the middle of the format's range at 0."""
        config = self.config
        if config.method == "awq":
            return self._unpack("qweight", self.inputs, self.outputs).T.contiguous()
        if config.method == "gptq":
            return self._unpack("qweight", self.outputs, self.inputs, by_column=True)
        if config.packed:
            return self._unpack("weight_packed", self.outputs, self.inputs)
        shape = (self.outputs, self.inputs)
        if config.name != "fp8":
            return self._read_integers("weight", shape)
        codes = self.checkpoint.read_codes(f"{self.name}.weight", shape, torch.float8_e4m3fn)
        # This is NaN, which the kernels would take for a number.
        if (codes.view(torch.uint8) & 0x7F).max() == 0x7F:
            raise CheckpointError(f"{self.name}.weight holds NaN. Download it again.")
        return codes

    def _zero_points(self) -> Tensor:
        """Returns `[outputs, groups]`: the code that stands for a weight of 0."""
        config = self.config
        shape = (self.outputs, self._num_groups)
        if self._is_transposed:
            return self._transposed_zero_points()
        if config.symmetric:
            return torch.zeros(shape, dtype=torch.int8)
        if config.per_tensor:
            return self._read_integers("weight_zero_point", (1,)).expand(shape)
        if config.packed:
            return self._unpack("weight_zero_point", self._num_groups, self.outputs, by_column=True).T
        return self._read_integers("weight_zero_point", shape)

    def _transposed_zero_points(self) -> Tensor:
        """Returns the zero points of AWQ or GPTQ, which stores them even for symmetric weights."""
        config = self.config
        zero_points = self._unpack("qzeros", self._num_groups, self.outputs).T
        if config.stores_zero_points_less_one:
            # The lowest zero point wrapped around when 1 was taken off.
            highest = 2 ** (config.bits - 1) - 1
            zero_points = torch.where(zero_points == highest, -highest - 1, zero_points + 1)
        if config.symmetric and zero_points.any():
            raise CheckpointError(
                f"{self.name}.qzeros is not symmetric. Check sym and checkpoint_format in config.json."
            )
        return zero_points

    def _read_integers(self, tensor: str, shape: tuple[int, ...]) -> Tensor:
        """Reads signed numbers that are stored one to a byte."""
        values = self.checkpoint.read_codes(f"{self.name}.{tensor}", shape, torch.int8)
        if self.config.bits == 4 and (values.min() < -8 or values.max() > 7):
            raise CheckpointError(f"{self.name}.{tensor} holds values beyond the 4 bits that config.json gives it.")
        return values

    def _unpack(self, tensor: str, rows: int, columns: int, by_column: bool = False) -> Tensor:
        """Reads `[rows, columns]` unsigned numbers from int32 words, and returns them less the middle of their range.

        A word holds neighbours in a row, the first in its lowest bits. With `by_column` the words are transposed.
        """
        name = f"{self.name}.{tensor}"
        row_words = -(-columns * self.config.bits // _WORD_BITS)
        if by_column:
            words = self.checkpoint.read_codes(name, (row_words, rows), torch.int32).T
        else:
            words = self.checkpoint.read_codes(name, (rows, row_words), torch.int32)
        stored = words.flatten().view(torch.int8)
        if self.config.bits == 8:
            return (stored ^ -128).view(rows, -1)[:, :columns]
        nibbles = torch.stack([stored & 15, (stored >> 4) & 15], dim=-1).view(-1, 8)
        if self.config.method == "awq":
            nibbles = nibbles[:, _AWQ_PLACES]
        return nibbles.sub_(8).reshape(rows, -1)[:, :columns]
