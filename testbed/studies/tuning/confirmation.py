"""From a search's winner to advice: its capacity on fresh seeds, a margin, and a last long run."""

import math
import statistics
from dataclasses import dataclass
from typing import Any, NamedTuple

from testbed.results.intervals import t_interval
from testbed.studies.capacity import Effort
from testbed.studies.journal import Journal
from testbed.studies.tuning.goal import Goal
from testbed.studies.tuning.trials import Check, Job, check_rate, lowered, try_settings

Json = dict[str, Any]
# Standard deviations of one run's capacity between the estimate and the advice.
_DEVIATIONS = 2.6
_MOST_MARGIN = 0.1
_MARGIN_WITHOUT_CHANCE = 0.02


class Rigour(NamedTuple):
    seeds: int
    # The lengths of the runs that find the capacity and of the last one, as multiples of a trial's.
    longer: float
    longest: float
    least_margin: float
    back_off: float

    @classmethod
    def of(cls, backend: str) -> "Rigour":
        return cls(4, 2.5, 5, 0.055, 0.03) if backend == "sim" else cls(3, 1, 2, 0.1, 0.1)


@dataclass(frozen=True)
class Capacities:
    """A configuration's, one on each fresh seed. The winner of many noisy trials has been lucky on their requests."""

    job: Job
    trials: list[Json]

    @classmethod
    def of(cls, jobs: list[Job], journal: Journal, seeds: int) -> "list[Capacities]":
        rigour = Rigour.of(jobs[0].backend)
        # Several seeds average out a coarse bracket.
        coarser = 2 if seeds > 1 else 1 / 3
        fresh = [
            _reseeded(job, 1 + n)._replace(
                requests=round(job.requests * rigour.longer), precision=job.precision * coarser
            )
            for job in jobs
            for n in range(seeds)
        ]
        results = journal.run(try_settings, fresh)
        return [cls(job, results[index * seeds : (index + 1) * seeds]) for index, job in enumerate(jobs)]

    @property
    def fault(self) -> str | None:
        return next(
            (trial.get("error") or trial["reason"] for trial in self.trials if trial["state"] != "complete"), None
        )

    @property
    def rates(self) -> list[float]:
        return [trial["request_rate"] for trial in self.trials]

    @property
    def binds(self) -> str:
        return str(statistics.mode(trial["binds"] for trial in self.trials))

    def as_json(self) -> Json:
        rate, low, high = t_interval(self.rates) if len(self.rates) > 1 else (self.rates[0], None, None)
        return {"rate": rate, "low": low and max(0.0, low), "high": high}

    @property
    def safe_rate(self) -> float:
        rates, margin = self.rates, Rigour.of(self.job.backend).least_margin
        if len(rates) > 1 and len(set(rates)) == 1:
            margin = _MARGIN_WITHOUT_CHANCE
        elif len(rates) > 1:
            margin = max(margin, min(_MOST_MARGIN, _DEVIATIONS * statistics.stdev(rates) / statistics.fmean(rates)))
        return lowered(statistics.fmean(rates), margin)

    def gain_over(self, other: "Capacities", goal: Goal) -> Json:
        """As a share, from the seeds' pairs."""
        pairs = zip(self.trials, other.trials, strict=True)
        logs = [
            math.log(goal.per_unit(ours) / goal.per_unit(theirs))
            for ours, theirs in pairs
            if goal.per_unit(theirs) and goal.per_unit(ours)
        ]
        if len(logs) < 2:
            return {"share": math.expm1(sum(logs)), "low": None, "high": None, "within_noise": abs(sum(logs)) < 0.01}
        share, low, high = map(math.expm1, t_interval(logs))
        return {"share": share, "low": low, "high": high, "within_noise": low <= 0 <= high}

    def checked(self, journal: Journal, rate: float | None, out: str | None) -> Json:
        """The last run, on a seed of its own: at `rate`, or at the safe one and then lower until it holds."""
        job, rigour = _reseeded(self.job, 1 + len(self.trials)), Rigour.of(self.job.backend)
        effort = Effort(round(job.requests * rigour.longest), 3, 3 if job.backend == "sim" else 1, 0)
        check = Check(
            job.backend, job.settings.but(out=out), rate or self.safe_rate, effort, 0 if rate else rigour.back_off
        )
        return journal.run(check_rate, [check], here=True)[0]


def _reseeded(job: Job, offset: int) -> Job:
    return job._replace(settings=job.settings.but(seed=job.settings.seed + offset), rate=None)
