"""The parts of `make gpu-check`, in the order of their worth.

To add one, write a function in a file of this folder, and give it a line below. It takes a `Target`, prints Markdown
and raises if a result is wrong; `print_agreement` does both for a table of comparisons. A slow result fails nothing.
It must also run on a CPU, where it should take under a second: see `Target.is_rehearsal` and `Target.shrink`.
"""

from typing import NamedTuple


class Part(NamedTuple):
    name: str
    # As `module:function`.
    function: str
    # With no caches, so with the time to compile.
    limit_s: float = 150


# These compare values and time nothing. Each has a process of its own and they run side by side, so each should take
# under 4 GB of the GPU, and `Target.backend` is not for them.
CORRECTNESS = [
    Part("kernels", "kernels:against_reference"),
    Part("graphs", "graphs:against_eager"),
    Part("features", "features:against_plain_engine"),
    Part("layouts", "layouts:against_one_process"),
]

# These have the GPU to themselves, one by one. They share a process, and so `Target.backend`.
TIMED = [
    Part("load", "load:under_load"),
    Part("kernel_speed", "kernel_speed:beside_ceilings", 40),
    Part("quantization", "kernel_speed:formats", 70),
    Part("calibration", "calibration:fit_profile", 600),
]
