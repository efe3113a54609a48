"""Prefill by our own Triton kernel for Hopper and later, with the launch settings that are fastest on this GPU."""

from functools import cache, partial
from itertools import accumulate
from math import ceil

from testbed.kernels.attention.gathering import MAX_GATHERED_KEYS, CopyingPrefill
from testbed.kernels.attention.library import HOPPER, Attend, AttentionSetup, Chunk, chunks_of, int32_on
from testbed.kernels.attention.tma_settings import KEY_ALIGNMENT, SETTINGS, PrefillSettings
from testbed.kernels.attention.trial_steps import TrialStep
from testbed.kernels.choosing import choose
from testbed.kernels.interface import AttentionBatch
from testbed.kernels.timing import Work

_BLACKWELL = 10
_MAX_HEAD_DIM = 128
_TIMED_STEPS = ((Chunk(2048, 2048),), (Chunk(2048, 8192),))
_RAGGED_STEP = (Chunk(37, 37), Chunk(1, 130), Chunk(20, 85), Chunk(70, 710))


class TritonTma(CopyingPrefill):
    """Its kernels are compiled once, by the trials at start-up. No step's sizes compile them again."""

    def __init__(self, setup: AttentionSetup, settings: PrefillSettings | None = None) -> None:
        super().__init__(setup)
        self._settings = settings or _choose_settings(setup)

    @classmethod
    def why_unusable(cls, setup: AttentionSetup) -> str | None:
        # Earlier GPUs have no TMA, and later ones for desktops too little shared memory.
        if setup.device.type != "cuda" or setup.generation not in (HOPPER, _BLACKWELL):
            return "it needs a GPU of compute capability 9 or 10"
        if setup.spec.head_dim > _MAX_HEAD_DIM:
            return f"it needs heads of at most {_MAX_HEAD_DIM}"
        return super().why_unusable(setup)

    def copied_keys(self, chunk: Chunk) -> int:
        return ceil(chunk.visible_keys(self.spec.window) / KEY_ALIGNMENT) * KEY_ALIGNMENT

    def scratch_bytes(self, tokens: int) -> int:
        from testbed.kernels.triton.attention import padded_head_dim

        keys = min(MAX_GATHERED_KEYS, tokens * self.copied_keys(Chunk(tokens, self.setup.max_model_len)))
        return 2 * keys * self.spec.num_kv_heads * padded_head_dim(self.spec.head_dim) * self.setup.dtype.itemsize

    def prepare_group(self, batch: AttentionBatch) -> Attend:
        from testbed.kernels.triton.prefill_attention import prefill_attention

        *key_start, total_keys = accumulate(map(self.copied_keys, chunks_of(batch)), initial=0)
        return partial(
            prefill_attention,
            batch=batch,
            window=self.spec.window,
            key_start=int32_on(batch.seq_lens.device, key_start),
            total_keys=total_keys,
            settings=self._settings,
        )


def _choose_settings(setup: AttentionSetup) -> PrefillSettings:
    """Returns the fastest. Even the default is compared with the reference later, when the library is tried."""
    step_of = cache(partial(TrialStep, setup))

    def is_right(settings: PrefillSettings) -> bool:
        library = TritonTma(setup, settings)
        steps = map(step_of, (_RAGGED_STEP, *_TIMED_STEPS))
        return all(step.is_right(library.prepare_prefill(step.batch)) for step in steps)

    def workloads(settings: PrefillSettings) -> list[Work]:
        library = TritonTma(setup, settings)
        return [partial(step.run, library.prepare_prefill(step.batch)) for step in map(step_of, _TIMED_STEPS)]

    window = setup.spec.window
    candidates = {settings.describe(): settings for settings in SETTINGS}
    picked = choose(
        f"the tiles of triton_tma in a window of {window}" if window else "the tiles of triton_tma",
        candidates,
        is_right=is_right,
        workloads=workloads,
        device=setup.device,
        sizes=setup._replace(max_model_len=0)._asdict() | {"device": None},
        in_graph=True,
    )
    return candidates[picked]
