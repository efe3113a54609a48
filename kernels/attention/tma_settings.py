"""The launch settings of `triton/prefill_attention.py`. Reading them does not need Triton."""

from typing import Literal, NamedTuple

# Each context's copy is padded with zeros to a multiple of this, which every tile of keys divides.
KEY_ALIGNMENT = 128


class PrefillSettings(NamedTuple):
    """How the kernel is launched. A program takes so many `rows`, and so many `keys` at a time."""

    rows: int
    keys: int
    num_warps: int
    num_stages: int
    # The keys that need no mask may have a separate loop. A single one has a branch, but fills its pipeline only once.
    loop: Literal["separate", "single", "staggered"]

    def describe(self) -> str:
        return f"{self.rows} x {self.keys} in {self.num_stages} stages, {self.loop}"


# All fit Hopper's shared memory, and the first fits Blackwell's too.
# Two of the smallest fit a multiprocessor, and fill each other's waits.
SETTINGS = (
    PrefillSettings(128, 128, num_warps=8, num_stages=3, loop="single"),
    PrefillSettings(128, 128, num_warps=8, num_stages=3, loop="separate"),
    PrefillSettings(128, 64, num_warps=8, num_stages=3, loop="staggered"),
    PrefillSettings(64, 64, num_warps=4, num_stages=3, loop="single"),
    PrefillSettings(64, 64, num_warps=4, num_stages=3, loop="staggered"),
)
