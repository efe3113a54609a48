"""Chunks sized by time, not by a fixed count of tokens."""

from collections.abc import Callable
from itertools import count
from typing import Annotated

from pydantic import Field

from testbed.config.slo import ASSUMED_ITL_NS
from testbed.config.units import NS_PER_S
from testbed.policy.chunking.base import ChunkingPolicy
from testbed.policy.context import PolicyContext, Search
from testbed.policy.request import Request
from testbed.policy.view import SchedulerView

# A step this near the target is full.
_NEAR = 0.99
_INTERPOLATIONS = 4


class AdaptiveChunking(ChunkingPolicy):
    """The largest chunk whose predicted step is within `limit_s`: by default the ITL or TPOT SLO, or else 50 ms.

    It aims `margin` below that, to within 1%, and allows for how far real steps overrun. No piece but a prompt's
    last is under `min_tokens`, and one prompt always gets so many, so prompts advance under any limit.
    """

    skips_steps = True

    def __init__(
        self,
        context: PolicyContext,
        limit_s: Annotated[float | None, Field(gt=0, le=1e6), Search(0.005, 0.5, log=True)] = None,
        margin: Annotated[float, Field(ge=0, lt=1), Search(0, 0.5)] = 0.05,
        min_tokens: Annotated[int, Field(ge=1), Search(1, 512, log=True)] = 16,
    ) -> None:
        limit_ns = limit_s * NS_PER_S if limit_s else context.limits.itl_ns or ASSUMED_ITL_NS
        self._target_ns = limit_ns * (1 - margin)
        self._min_tokens = min_tokens
        self._predictor = context.predictor

    def chunk(self, request: Request, remaining: int, view: SchedulerView) -> int:
        batch, start, most = view.planned(), request.length - remaining, min(remaining, view.budget)

        # With nobody decoding, a long step stalls nobody.
        if not batch.decodes:
            return most
        overrun = self._predictor.overrun()

        def step_ns(tokens: int) -> int:
            return round(overrun * self._predictor.step_ns(batch.plus(start, tokens)))

        least = min(most, self._min_tokens)
        if (least_ns := step_ns(least)) > self._target_ns:
            return 0 if batch.prefills else least
        if (most_ns := step_ns(most)) <= self._target_ns:
            return most
        return self._filling(step_ns, least, least_ns, most, most_ns)

    def _filling(self, step_ns: Callable[[int], int], low: int, low_ns: int, high: int, high_ns: int) -> int:
        """Time is nearly linear in tokens, so a guess or two take the place of a dozen halvings."""
        guesses = count()
        while high - low > 1 and low_ns < _NEAR * self._target_ns:
            share = ((1 + _NEAR) / 2 * self._target_ns - low_ns) / (high_ns - low_ns)
            tokens = low + max(1, int((high - low) * (share if next(guesses) < _INTERPOLATIONS else 0.5)))
            if (time_ns := step_ns(tokens)) <= self._target_ns:
                low, low_ns = tokens, time_ns
            else:
                high, high_ns = tokens, time_ns
        return low
