"""Confirms a search's winner: its capacity on fresh seeds, a safe margin below that, and a last long run."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from testbed.results.metrics.intervals import mean_with_bounds
from testbed.studies.search.capacity import SearchBudget
from testbed.studies.search.journal import Journal
from testbed.studies.tuning.goal import Goal
from testbed.studies.tuning.holdout import Holdout, Selection
from testbed.studies.tuning.rate_check import RateCheck, RateCheckResult, check_rate, lowered
from testbed.studies.tuning.summary import CapacityEstimate, Gain
from testbed.studies.tuning.trials import TrialJob, TrialResult, try_settings

# Standard deviations of one run's capacity between the estimate and the advice.
_DEVIATIONS = 2.6
_MAX_MARGIN = 0.1
# The margin if every seed gives the same capacity.
_MARGIN_WITHOUT_CHANCE = 0.02
# The last simulated run may grow to this many times its first length, to give a clear verdict.
LAST_RUN_GROWTH = 3
# Scores a complete trial. More is better.
Merit = Callable[[TrialResult], float]


class ConfirmationBudget(NamedTuple):
    """How thoroughly a back end confirms a winner."""

    seeds: int
    # The lengths of the runs that find the capacity and of the last one, as multiples of a trial's.
    capacity_run_factor: float
    last_run_factor: float
    # The advice is at least this share below the capacity, and falls by `back_off` whenever the last run fails.
    min_margin: float
    back_off: float

    @classmethod
    def of(cls, backend: str) -> "ConfirmationBudget":
        if backend == "sim":
            return cls(seeds=4, capacity_run_factor=2.5, last_run_factor=5, min_margin=0.055, back_off=0.03)
        return cls(seeds=3, capacity_run_factor=1, last_run_factor=2, min_margin=0.1, back_off=0.1)


@dataclass(frozen=True)
class Capacities:
    """A configuration's capacity on each fresh seed. The winner of many noisy trials was lucky on their requests."""

    job: TrialJob
    trials: list[TrialResult]

    @classmethod
    def find(
        cls, jobs: list[TrialJob], journal: Journal, samples: Sequence[Selection], requests: int
    ) -> "list[Capacities]":
        """Runs each job on each sample of the load, with a fresh seed for each sample.

        The jobs take turns, so that a machine's drift is not taken for a difference between them.
        """
        # Several samples average out a coarse bracket.
        precision_factor = 2 if len(samples) > 1 else 1 / 3
        sample_jobs = []
        for seed_offset, sample in enumerate(samples, 1):
            for job in jobs:
                sample_job = _reseeded(_with_selection(job, sample), seed_offset)
                sample_jobs.append(sample_job._replace(requests=requests, precision=job.precision * precision_factor))
        results = journal.run(try_settings, sample_jobs)
        return [cls(job, results[index :: len(jobs)]) for index, job in enumerate(jobs)]

    @property
    def error(self) -> str | None:
        """Why the first sample without a capacity has none."""
        for trial in self.trials:
            if trial["state"] != "complete":
                return trial.get("error") or trial["reason"]
        return None

    @property
    def rates(self) -> list[float]:
        return [trial["request_rate"] for trial in self.trials]

    @property
    def binds(self) -> str:
        """The limit that is most often crossed first."""
        return statistics.mode(trial["binds"] for trial in self.trials)

    @property
    def estimate(self) -> CapacityEstimate:
        rate, low, high = mean_with_bounds(self.rates)
        if low is not None:
            low = max(0.0, low)
        return {"rate": rate, "low": low, "high": high}

    @property
    def safe_rate(self) -> float:
        """The mean capacity, less a margin for how much it varies between seeds."""
        return lowered(statistics.fmean(self.rates), self._margin())

    def gain_over(self, other: "Capacities", merit: Merit) -> Gain | None:
        """Returns the gain in `merit`, from the samples on which both held at some rate, or None if there are none."""
        log_ratios = []
        for trial, other_trial in zip(self.trials, other.trials, strict=True):
            if trial["state"] == other_trial["state"] == "complete" and merit(trial) and merit(other_trial):
                log_ratios.append(math.log(merit(trial) / merit(other_trial)))
        if not log_ratios:
            return None
        mean, low, high = mean_with_bounds(log_ratios)
        share = math.expm1(mean)
        if low is None or high is None:
            return {"share": share, "low": None, "high": None, "within_noise": abs(mean) < self.job.precision}
        return {"share": share, "low": math.expm1(low), "high": math.expm1(high), "within_noise": low <= 0 <= high}

    def _margin(self) -> float:
        rates = self.rates
        min_margin = ConfirmationBudget.of(self.job.backend).min_margin
        if len(rates) == 1:
            return min_margin
        if len(set(rates)) == 1:
            return _MARGIN_WITHOUT_CHANCE
        margin = _DEVIATIONS * statistics.stdev(rates) / statistics.fmean(rates)
        return max(min_margin, min(_MAX_MARGIN, margin))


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
    def run(cls, jobs: list[TrialJob], journal: Journal, holdout: Holdout | None) -> "list[Confirmation]":
        """Confirms several configurations on the same samples. `holdout` is None for a synthetic load."""
        backend = jobs[0].backend
        budget = ConfirmationBudget.of(backend)
        requests = round(jobs[0].requests * budget.capacity_run_factor)
        seeds = budget.seeds
        whole_requests = requests
        if holdout:
            jobs = [_with_selection(job, holdout.whole) for job in jobs]
        if holdout and backend == "sim":
            whole_requests = holdout.covering_run(requests)
            if holdout.timed:
                # No seed changes a simulated trace that has arrival times.
                seeds = 1
        wholes = Capacities.find(jobs, journal, [{}] * seeds, whole_requests)
        if holdout is None or holdout.held_back is None:
            return [cls(whole, None, whole, holdout) for whole in wholes]

        halves = Capacities.find(jobs, journal, [holdout.held_back] * seeds, max(requests, holdout.held_back_requests))
        unseen = halves
        if holdout.spans:
            unseen = Capacities.find(jobs, journal, holdout.spans, requests)
        return [cls(*capacities, holdout) for capacities in zip(wholes, halves, unseen, strict=True)]

    @property
    def safe_rate(self) -> float:
        """The rate that is safe on the whole load, and on any part that was held back."""
        if self.held_back is None or self.held_back.error:
            return self.whole.safe_rate
        return min(self.whole.safe_rate, self.held_back.safe_rate)

    def gain_over(self, other: "Confirmation", merit: Merit) -> Gain | None:
        """Returns the gain on the whole load. The gain on any part that was held back says whether it is noise."""
        gain = self.whole.gain_over(other.whole, merit)
        if gain is None or self.held_back is None:
            return gain
        unseen = self.unseen.gain_over(other.unseen, merit)
        if unseen is None:
            return gain
        signs_differ = gain["share"] * unseen["share"] <= 0
        gain["within_noise"] = gain["within_noise"] or unseen["within_noise"] or signs_differ
        gain["held_back"] = {"share": unseen["share"], "low": unseen["low"], "high": unseen["high"]}
        return gain

    def clearly_beats(self, other: "Confirmation", goal: Goal) -> bool:
        gain = self.gain_over(other, goal.merit)
        return gain is None or (gain["share"] > 0 and not gain["within_noise"])

    def last_run(self, journal: Journal, rate: float | None, out: str | None) -> RateCheckResult:
        """Makes the last run, on another seed: at `rate`, or else at the safe rate and then lower until it holds."""
        job = self.whole.job
        if rate:
            return self._check_rate(journal, job, rate, out=out)
        return self._check_rate(journal, job, self.safe_rate, ConfirmationBudget.of(job.backend).back_off, out)

    def holds_on_held_back(self, journal: Journal, rate: float) -> bool | None:
        """Runs the part that was held back by itself. Returns None if there is none."""
        if self.holdout is None or self.holdout.held_back is None:
            return None
        job = _with_selection(self.whole.job, self.holdout.held_back)
        return self._check_rate(journal, job, rate).get("holds", False)

    def _check_rate(
        self, journal: Journal, job: TrialJob, rate: float, back_off: float = 0, out: str | None = None
    ) -> RateCheckResult:
        settings = _reseeded(job, 1 + len(self.whole.trials)).settings.replace(out=out)
        requests = round(job.requests * ConfirmationBudget.of(job.backend).last_run_factor)
        max_growth = 1
        if job.backend == "sim":
            max_growth = LAST_RUN_GROWTH
            if self.holdout:
                requests = self.holdout.covering_run(requests)
        check = RateCheck(job.backend, settings, rate, SearchBudget(requests, LAST_RUN_GROWTH, max_growth), back_off)
        (result,) = journal.run(check_rate, [check], in_process=True)
        return result


def _with_selection(job: TrialJob, selection: Selection) -> TrialJob:
    return job._replace(settings=job.settings.replace(**selection))


def _reseeded(job: TrialJob, offset: int) -> TrialJob:
    return job._replace(settings=job.settings.replace(seed=job.settings.seed + offset))
