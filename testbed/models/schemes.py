"""The ways in which weights are stored."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Scheme:
    """How a matrix is stored, on any GPU."""

    name: str
    # For each weight, with its share of the scales.
    weight_bytes: float
    # Whether activations stay in 16 bits even on a GPU that has units for the format.
    weight_only: bool = False
    # The block of weights that shares a scale, which tensor parallelism must not cut. 1 where any cut works.
    group_outputs: int = 1
    group_inputs: int = 1


UNQUANTIZED = Scheme("none", 2)
# By the values of `--quantization`.
SCHEMES = {
    "none": UNQUANTIZED,
    "fp8": Scheme("fp8", 1),
    "fp8_block": Scheme("fp8_block", 1, group_outputs=128, group_inputs=128),
    "int8": Scheme("int8", 1),
    # A 16-bit scale for each 128 weights. Only a checkpoint can say what its groups really are, so none is enforced.
    "w4a16": Scheme("w4a16", 0.5 + 2 / 128, weight_only=True),
    "nvfp4": Scheme("nvfp4", 0.5 + 1 / 16, group_inputs=16),
    # vLLM pads these experts to whole groups.
    "mxfp4": Scheme("mxfp4", 0.5 + 1 / 32),
}
