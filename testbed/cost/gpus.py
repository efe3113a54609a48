"""GPUs, by their datasheets and the memory that CUDA reports."""

import math
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from testbed.config.fields import Number
from testbed.config.files import read_mapping
from testbed.config.units import GIB
from testbed.errors import InputError, choices_hint


@dataclass(frozen=True)
class Gpu:
    """A GPU's datasheet. Peaks are without sparsity, and None where it has no such units."""

    # Of the known GPU whose kernel curves it has.
    key: str
    name: str
    # As CUDA reports it, which is less than the nominal size.
    memory_gib: float
    bandwidth_gb_s: float
    bf16_tflops: float
    fp8_tflops: float | None
    fp4_tflops: float | None
    int8_tops: float | None
    # To the other GPUs of its node, in one direction.
    interconnect_gb_s: float
    borrows_curves: bool = False

    @property
    def memory_bytes(self) -> float:
        return self.memory_gib * GIB

    @property
    def is_sm100(self) -> bool:
        """Whether it is a B200-class GPU, for which vLLM has defaults of its own."""
        return self.key == "b200_sxm"


GPUS = {
    gpu.key: gpu
    for gpu in (
        Gpu("a100_sxm_40gb", "A100 SXM 40GB", 39.5, 1555, 312, None, None, 624, 300),
        Gpu("a100_sxm_80gb", "A100 SXM 80GB", 79.25, 2039, 312, None, None, 624, 300),
        Gpu("b200_sxm", "B200 SXM 180GB", 178.35, 7700, 2250, 4500, 9000, 4500, 900),
        Gpu("h100_sxm", "H100 SXM 80GB", 79.2, 3350, 989, 1978, None, 1978, 450),
        Gpu("h200_sxm", "H200 SXM 141GB", 139.8, 4800, 989, 1978, None, 1978, 450),
        Gpu("l40s", "L40S", 44.4, 864, 362.1, 733, None, 733, 32),
        Gpu("rtx_4090", "GeForce RTX 4090", 23.5, 1008, 165.2, 330.3, None, 660.6, 32),
        Gpu(
            "rtx_pro_6000_server", "RTX PRO 6000 Blackwell Server Edition", 94.97, 1597, 467.8, 935.6, 1871.2, 935.6, 64
        ),
    )
}
SHORT_NAMES = {
    "a100": "a100_sxm_80gb",
    "a100_40gb": "a100_sxm_40gb",
    "a100_80gb": "a100_sxm_80gb",
    "b200": "b200_sxm",
    "h100": "h100_sxm",
    "h200": "h200_sxm",
    "rtx_pro_6000": "rtx_pro_6000_server",
}


# CUDA reports 98.7 to 99.3% of the nominal memory of each data-centre GPU above.
_REPORTED_MEMORY_SHARE = 0.99


class _GpuFile(BaseModel):
    """A user's GPU, as its YAML file has it. The bounds catch a figure given in the wrong unit."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    name: str | None = None
    mem_gib: Number = Field(ge=0.1, le=10_000)
    mem_bandwidth_gb_s: Number = Field(ge=10, le=1e6)
    bf16_tflops: Number = Field(ge=0.01, le=1e5)
    fp8_tflops: Number | None = Field(None, ge=0.01, le=1e6)
    fp4_tflops: Number | None = Field(None, ge=0.01, le=1e6)
    int8_tops: Number | None = Field(None, ge=0.01, le=1e6)
    # PCIe 4, if it is not given.
    interconnect_gb_s: Number = Field(32, ge=0.1, le=1e5)
    # The known GPU whose curves to borrow. By default it is the nearest.
    like: str | None = None


def find_gpu(name: str) -> Gpu:
    """Returns the GPU that `--gpu` names: a known one, or one in a YAML file. Raises `InputError`."""
    if name.lower().endswith((".yaml", ".yml")):
        return _read_gpu(Path(name))
    return known_gpu(name, "--gpu")


def known_gpu(name: str, flag: str) -> Gpu:
    """Returns a known GPU, in any letter case and with any separators. Raises `InputError`, which names `flag`."""
    keys = {key: key for key in GPUS} | SHORT_NAMES
    bare_name = "".join(filter(str.isalnum, name.lower()))
    for spelling, key in keys.items():
        if spelling.replace("_", "") == bare_name:
            return GPUS[key]
    hint = choices_hint(name.lower(), sorted(keys))
    raise InputError(f"{flag} {name}: no such GPU is known. {hint} Or describe it in a YAML file.")


def _read_gpu(path: Path) -> Gpu:
    try:
        sheet = _GpuFile.model_validate(read_mapping(path, "--gpu"))
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            f"--gpu {path}: {first['loc'][0]}: {first['msg']}. The keys are {', '.join(_GpuFile.model_fields)}."
        ) from None
    if sheet.like:
        nearest = known_gpu(sheet.like, f"--gpu {path}: like")
    else:
        nearest = min(GPUS.values(), key=lambda gpu: _distance(gpu, sheet))
    return Gpu(
        key=nearest.key,
        name=sheet.name or path.stem,
        memory_gib=sheet.mem_gib * _REPORTED_MEMORY_SHARE,
        bandwidth_gb_s=sheet.mem_bandwidth_gb_s,
        bf16_tflops=sheet.bf16_tflops,
        fp8_tflops=sheet.fp8_tflops,
        fp4_tflops=sheet.fp4_tflops,
        int8_tops=sheet.int8_tops,
        interconnect_gb_s=sheet.interconnect_gb_s,
        borrows_curves=True,
    )


def _distance(gpu: Gpu, sheet: _GpuFile) -> float:
    """Returns how unlike two GPUs are: in bandwidth, in peak arithmetic, and in their low-precision units."""
    ratios = (gpu.bandwidth_gb_s / sheet.mem_bandwidth_gb_s, gpu.bf16_tflops / sheet.bf16_tflops)
    differs_in_fp8 = bool(gpu.fp8_tflops) != bool(sheet.fp8_tflops)
    differs_in_fp4 = bool(gpu.fp4_tflops) != bool(sheet.fp4_tflops)
    return sum(abs(math.log(ratio)) for ratio in ratios) + (differs_in_fp8 + differs_in_fp4) / 2
