"""Splits a trace into the requests that a search sees and those that are held back to confirm its winner."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from testbed.config.groups.load import shares_of
from testbed.config.settings import Settings
from testbed.studies.search.answer import TraceCoverage
from testbed.workload.source import LoadSource

# Half of a shorter trace says too little about a percentile.
MIN_REQUESTS_TO_SPLIT = 400
# The held-back half of a timed trace is cut into spans, whose gains give the interval that seeds cannot.
_SPANS = 8
# Changes to a study's settings that select some of its requests.
Selection = dict[str, Any]


@dataclass(frozen=True)
class Holdout:
    """The trace that the user gave, which ends at `--num-prompts`, and its parts."""

    requests: int
    timed: bool
    whole: Selection
    searched: Selection
    # None if the search sees the whole trace.
    held_back: Selection | None = None
    held_back_requests: int = 0
    spans: tuple[Selection, ...] = ()

    @classmethod
    def of(cls, settings: Settings, split: bool = True) -> "Holdout | None":
        """Holds back the second half, if `split` and the trace allow it. Returns None for a synthetic load."""
        source = LoadSource(settings.replace(num_prompts=None))
        if source.trace is None:
            return None
        workload = source.trace.workload
        requests = min(len(workload), settings.num_prompts or len(workload))
        low, high = shares_of(settings.trace_part or "0:1")

        def share_text(row: int) -> str:
            share = low + (high - low) * row / len(workload)
            return f"{share:.9f}".rstrip("0").rstrip(".")

        def select(start: int, end: int) -> Selection:
            return {"trace_part": f"{share_text(start)}:{share_text(end)}", "num_prompts": None}

        def can_run(start: int, end: int) -> bool:
            # Conversations stay whole, so a part may be empty. One whose times are all equal has no rate to scale.
            part = workload.between(start, end)
            return len(part) > 1 and not (source.timed and part.rate is None)

        whole: Selection = {}
        if requests < len(workload) and not source.timed:
            # A run that is longer than a trace without times goes round again, and must not go on into rows cut off.
            whole = select(0, requests)
        middle = requests // 2
        if not (split and requests >= MIN_REQUESTS_TO_SPLIT and can_run(0, middle) and can_run(middle, requests)):
            return cls(requests, source.timed, whole, searched=whole)

        edges = [middle + (requests - middle) * index // _SPANS for index in range(_SPANS + 1)]
        return cls(
            requests,
            source.timed,
            whole,
            searched=select(0, middle),
            held_back=select(middle, requests),
            held_back_requests=len(workload.between(middle, requests)),
            spans=tuple(select(start, end) for start, end in pairwise(edges) if source.timed and can_run(start, end)),
        )

    def covering_run(self, requests: int) -> int:
        """Lengthens a run so that every request of a trace without times is also sent after the warm-up."""
        if self.timed:
            return requests
        return max(requests, round(1.5 * self.requests))


def trace_coverage(holdout: Holdout | None) -> TraceCoverage | None:
    """Returns the `trace` of a study's summary."""
    if holdout is None:
        return None
    return {
        "requests": holdout.requests,
        "timed": holdout.timed,
        "held_back_requests": holdout.held_back_requests,
        "held_back_part": holdout.held_back["trace_part"] if holdout.held_back else None,
    }
