"""Notices, while a run is under way, that it can no longer meet its SLOs."""

from collections.abc import Sequence

from testbed.config.slo import Slo
from testbed.policy.request import Request

# A run is hopeless with this many times the misses that a percentile allows it in all, and a few more.
_TIMES_ALLOWED = 3
_SPARE_MISSES = 8
# A mean is, if a third of the run has this many times the limit.
_TIMES_THE_MEAN = 4


class EarlyStopper:
    """It goes by the time in the queue and in the engine, which no TTFT or e2e latency is shorter than."""

    def __init__(self, slos: Sequence[Slo], requests: int) -> None:
        self._limits = [
            (slo.metric == "ttft", slo.limit_ns * (_TIMES_THE_MEAN if slo.quantile is None else 1))
            for slo in slos
            if slo.metric in ("ttft", "e2e")
        ]
        shares = (
            1 / 3 if s.quantile is None else _TIMES_ALLOWED * (1 - s.quantile)
            for s in slos
            if s.metric in ("ttft", "e2e")
        )
        self._left = [share * requests + _SPARE_MISSES for share in shares]

    def exhausted_by(self, request: Request) -> bool:
        for index, (first_token, limit_ns) in enumerate(self._limits):
            if (request.first_admitted_ns if first_token else request.finish_ns) - request.arrival_ns > limit_ns:
                self._left[index] -= 1
                if self._left[index] < 0:
                    return True
        return False
