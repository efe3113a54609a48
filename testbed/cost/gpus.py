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
    """Peaks are dense, and None where it has no such units."""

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
    """The bounds catch a figure given in the wrong unit."""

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
    like: str | None = None


def find_gpu(name: str) -> Gpu:
    """A known GPU, in any letter case and with any separators, or a YAML file. Raises `InputError`."""
    if name.lower().endswith((".yaml", ".yml")):
        return _read_gpu(Path(name))
    return known_gpu(name, "--gpu")


def known_gpu(name: str, flag: str) -> Gpu:
    known = {**{key: key for key in GPUS}, **SHORT_NAMES}
    for spelling, key in known.items():
        if spelling.replace("_", "") == "".join(filter(str.isalnum, name.lower())):
            return GPUS[key]
    hint = choices_hint(name.lower(), sorted(known))
    raise InputError(f"{flag} {name}: no such GPU is known. {hint} Or describe it in a YAML file.")


def _read_gpu(path: Path) -> Gpu:
    try:
        spec = _GpuFile.model_validate(read_mapping(path, "--gpu"))
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(
            f"--gpu {path}: {fault['loc'][0]}: {fault['msg']}. The keys are {', '.join(_GpuFile.model_fields)}."
        ) from None

    def distance(gpu: Gpu) -> float:
        ratios = (gpu.bandwidth_gb_s / spec.mem_bandwidth_gb_s, gpu.bf16_tflops / spec.bf16_tflops)
        other_units = bool(gpu.fp8_tflops) != bool(spec.fp8_tflops), bool(gpu.fp4_tflops) != bool(spec.fp4_tflops)
        return sum(abs(math.log(ratio)) for ratio in ratios) + sum(other_units) / 2

    nearest = known_gpu(spec.like, f"--gpu {path}: like") if spec.like else min(GPUS.values(), key=distance)
    peaks = (spec.bf16_tflops, spec.fp8_tflops, spec.fp4_tflops, spec.int8_tops)
    name = spec.name or path.stem
    memory_gib = spec.mem_gib * _REPORTED_MEMORY_SHARE
    return Gpu(nearest.key, name, memory_gib, spec.mem_bandwidth_gb_s, *peaks, spec.interconnect_gb_s, True)
