"""Chunks sized by time, not by a fixed count of tokens."""

from bisect import bisect_right
from typing import Annotated

from pydantic import Field

from testbed.config.units import NS_PER_S
from testbed.policy.chunking.base import ChunkingPolicy
from testbed.policy.context import PolicyContext, Search
from testbed.policy.request import Request
from testbed.policy.view import SchedulerView

_LIMIT_WITHOUT_SLO_NS = 50_000_000


class AdaptiveChunking(ChunkingPolicy):
    """The largest chunk whose predicted step is within `limit_s`: by default the ITL or TPOT SLO, or else 50 ms.

    It aims `margin` below that. One prompt always gets `min_tokens`, so prompts advance under any limit.
    """

    skips_steps = True

    def __init__(
        self,
        context: PolicyContext,
        limit_s: Annotated[float | None, Field(gt=0, le=1e6), Search(0.005, 0.5, log=True)] = None,
        margin: Annotated[float, Field(ge=0, lt=1), Search(0, 0.5)] = 0.05,
        min_tokens: Annotated[int, Field(ge=1), Search(1, 512, log=True)] = 16,
    ) -> None:
        limit_ns = limit_s * NS_PER_S if limit_s else context.limits.itl_ns or _LIMIT_WITHOUT_SLO_NS
        self._target_ns = limit_ns * (1 - margin)
        self._min_tokens = min_tokens
        self._step_ns = context.predictor.step_ns

    def chunk(self, request: Request, remaining: int, view: SchedulerView) -> int:
        batch, start, most = view.planned(), request.length - remaining, min(remaining, view.budget)

        def step_ns(tokens: int) -> int:
            return self._step_ns(batch.plus(start, tokens))

        # With nobody decoding, a long step stalls nobody.
        if not batch.decodes or step_ns(most) <= self._target_ns:
            return most
        fitting = bisect_right(range(1, most), self._target_ns, key=step_ns)
        return fitting if batch.prefills else min(most, max(fitting, self._min_tokens))
