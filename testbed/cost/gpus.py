"""GPUs, by their datasheets."""

from dataclasses import dataclass

from testbed.config.limits import GIB
from testbed.errors import InputError, choices_hint


@dataclass(frozen=True)
class Gpu:
    key: str
    name: str
    memory_gib: float
    bandwidth_gb_s: float
    # Dense peak.
    bf16_tflops: float
    # To the other GPUs of its node, in one direction.
    interconnect_gb_s: float

    @property
    def memory_bytes(self) -> float:
        return self.memory_gib * GIB


GPUS = {
    gpu.key: gpu
    for gpu in (
        Gpu("a100_sxm_40gb", "A100 SXM 40GB", 40, 1555, 312, 300),
        Gpu("a100_sxm_80gb", "A100 SXM 80GB", 80, 2039, 312, 300),
        Gpu("b200_sxm", "B200 SXM 180GB", 180, 7700, 2250, 900),
        Gpu("h100_sxm", "H100 SXM 80GB", 80, 3350, 989, 450),
        Gpu("h200_sxm", "H200 SXM 141GB", 141, 4800, 989, 450),
        Gpu("l40s", "L40S", 45, 864, 362.1, 32),
        Gpu("rtx_4090", "GeForce RTX 4090", 23.5, 1008, 165.2, 32),
        Gpu("rtx_pro_6000_server", "RTX PRO 6000 Blackwell Server Edition", 95.6, 1597, 467.8, 64),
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


def find_gpu(name: str) -> Gpu:
    """Letter case, spaces and dashes do not matter. Raises `InputError` for an unknown name."""
    known = {**{key: key for key in GPUS}, **SHORT_NAMES}
    for spelling, key in known.items():
        if spelling.replace("_", "") == "".join(filter(str.isalnum, name.lower())):
            return GPUS[key]
    raise InputError(f"--gpu {name}: no such GPU is known. {choices_hint(name.lower(), sorted(known))}")
