"""From a search's winner to advice: its capacity on fresh seeds, a margin, and a last long run."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from testbed.results.metrics.intervals import mean_with_bounds
from testbed.studies.search.capacity import SearchBudget
from testbed.studies.search.journal import Journal
from testbed.studies.tuning.goal import Goal
from testbed.studies.tuning.holdout import Holdout, Selection
from testbed.studies.tuning.trials import Job, RateCheck, check_rate, lowered, try_settings

Json = dict[str, Any]
# Standard deviations of one run's capacity between the estimate and the advice.
_DEVIATIONS = 2.6
_MAX_MARGIN = 0.1
_MARGIN_WITHOUT_CHANCE = 0.02
# The last simulated run may grow to this many times its first length, to give a clear verdict.
LAST_RUN_GROWTH = 3


class ConfirmationBudget(NamedTuple):
    seeds: int
    # The lengths of the runs that find the capacity and of the last one, as multiples of a trial's.
    longer: float
    longest: float
    least_margin: float
    back_off: float

    @classmethod
    def of(cls, backend: str) -> "ConfirmationBudget":
        return cls(4, 2.5, 5, 0.055, 0.03) if backend == "sim" else cls(3, 1, 2, 0.1, 0.1)


@dataclass(frozen=True)
class Capacities:
    """A configuration's, one on each fresh seed. The winner of many noisy trials has been lucky on their requests."""

    job: Job
    trials: list[Json]

    @classmethod
    def of(cls, jobs: list[Job], journal: Journal, samples: Sequence[Selection], requests: int) -> "list[Capacities]":
        """Runs each job on each sample of the load, with a fresh seed for each sample.

        The jobs take turns, so that a machine's drift is not taken for a difference between them.
        """
        # Several samples average out a coarse bracket.
        coarser = 2 if len(samples) > 1 else 1 / 3
        fresh = [
            _reseeded(selecting(job, sample), offset)._replace(requests=requests, precision=job.precision * coarser)
            for offset, sample in enumerate(samples, 1)
            for job in jobs
        ]
        results = journal.run(try_settings, fresh)
        return [cls(job, results[index :: len(jobs)]) for index, job in enumerate(jobs)]

    @property
    def error(self) -> str | None:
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
        rate, low, high = mean_with_bounds(self.rates)
        return {"rate": rate, "low": low and max(0.0, low), "high": high}

    @property
    def safe_rate(self) -> float:
        rates, margin = self.rates, ConfirmationBudget.of(self.job.backend).least_margin
        if len(rates) > 1 and len(set(rates)) == 1:
            margin = _MARGIN_WITHOUT_CHANCE
        elif len(rates) > 1:
            margin = max(margin, min(_MAX_MARGIN, _DEVIATIONS * statistics.stdev(rates) / statistics.fmean(rates)))
        return lowered(statistics.fmean(rates), margin)

    def gain_over(self, other: "Capacities", merit: Callable[[Json], float]) -> Json | None:
        """The gain in `merit` as a share, from the samples on which both held at some rate. None if there are none."""
        pairs = [pair for pair in zip(self.trials, other.trials, strict=True) if all(map(_is_complete, pair))]
        logs = [math.log(merit(ours) / merit(theirs)) for ours, theirs in pairs if merit(ours) and merit(theirs)]
        if not logs:
            return None
        mean, low, high = mean_with_bounds(logs)
        if low is None or high is None:
            return {
                "share": math.expm1(mean),
                "low": None,
                "high": None,
                "within_noise": abs(mean) < self.job.precision,
            }
        bounds = {"low": math.expm1(low), "high": math.expm1(high)}
        return {"share": math.expm1(mean), **bounds, "within_noise": low <= 0 <= high}


@dataclass(frozen=True)
class Confirmation:
    """A configuration's capacities on the user's whole load, and on requests that the search did not see."""

    whole: Capacities
    # Only if part of a trace was held back.
    held_back: Capacities | None
    # Samples of requests that the search did not see, where there are any.
    unseen: Capacities
    holdout: Holdout | None

    @classmethod
    def of(cls, jobs: list[Job], journal: Journal, holdout: Holdout | None) -> "list[Confirmation]":
        effort = ConfirmationBudget.of(jobs[0].backend)
        requests = round(jobs[0].requests * effort.longer)
        if holdout is None:
            return [cls(each, None, each, None) for each in Capacities.of(jobs, journal, [{}] * effort.seeds, requests)]
        jobs = [selecting(job, holdout.whole) for job in jobs]
        simulated = jobs[0].backend == "sim"
        # No seed changes a simulated trace that has its own times.
        seeds = 1 if holdout.timed and simulated else effort.seeds
        wholes = Capacities.of(jobs, journal, [{}] * seeds, holdout.covering_run(requests) if simulated else requests)
        if holdout.held_back is None:
            return [cls(each, None, each, holdout) for each in wholes]
        halves = Capacities.of(jobs, journal, [holdout.held_back] * seeds, max(requests, holdout.held_back_requests))
        unseen = Capacities.of(jobs, journal, holdout.stretches, requests) if holdout.stretches else halves
        return [cls(*capacities, holdout) for capacities in zip(wholes, halves, unseen, strict=True)]

    @property
    def safe_rate(self) -> float:
        """For the whole load, and for any part that was held back."""
        if self.held_back is None or self.held_back.error:
            return self.whole.safe_rate
        return min(self.whole.safe_rate, self.held_back.safe_rate)

    def gain_over(self, other: "Confirmation", merit: Callable[[Json], float]) -> Json | None:
        """The gain on the whole load. If part of a trace was `held_back`, the gain there says whether it is noise."""
        whole = self.whole.gain_over(other.whole, merit)
        unseen = self.unseen.gain_over(other.unseen, merit) if self.held_back else None
        if whole is None or unseen is None:
            return whole
        disagree = whole["share"] * unseen["share"] <= 0
        return whole | {
            "within_noise": whole["within_noise"] or unseen["within_noise"] or disagree,
            "held_back": {key: unseen[key] for key in ("share", "low", "high")},
        }

    def clearly_beats(self, other: "Confirmation", goal: Goal) -> bool:
        gain = self.gain_over(other, goal.merit)
        return gain is None or (gain["share"] > 0 and not gain["within_noise"])

    def checked(self, journal: Journal, rate: float | None, out: str | None) -> Json:
        """The last run, on a seed of its own: at `rate`, or at the safe one and then lower until it holds."""
        job = self.whole.job
        back_off = 0 if rate else ConfirmationBudget.of(job.backend).back_off
        return self._check(journal, job, rate or self.safe_rate, back_off, out)

    def holds_on_held_back(self, journal: Journal, rate: float) -> bool | None:
        """Runs the part that was held back by itself. Returns None if there is none."""
        if self.holdout is None or self.holdout.held_back is None:
            return None
        job = selecting(self.whole.job, self.holdout.held_back)
        return bool(self._check(journal, job, rate, 0, None).get("holds"))

    def _check(self, journal: Journal, job: Job, rate: float, back_off: float, out: str | None) -> Json:
        settings = _reseeded(job, 1 + len(self.whole.trials)).settings.replace(out=out)
        requests = round(job.requests * ConfirmationBudget.of(job.backend).longest)
        simulated = job.backend == "sim"
        if self.holdout and simulated:
            requests = self.holdout.covering_run(requests)
        effort = SearchBudget(requests, LAST_RUN_GROWTH, LAST_RUN_GROWTH if simulated else 1, 0)
        return journal.run(check_rate, [RateCheck(job.backend, settings, rate, effort, back_off)], here=True)[0]


def selecting(job: Job, selection: Selection) -> Job:
    return job._replace(settings=job.settings.replace(**selection))


def _is_complete(trial: Json) -> bool:
    return bool(trial["state"] == "complete")


def _reseeded(job: Job, offset: int) -> Job:
    return job._replace(settings=job.settings.replace(seed=job.settings.seed + offset))
