"""The trials. Optuna proposes some, and the others close in on the best value of one setting after another."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, product, takewhile
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import TrialState

from testbed.config.settings import json_value, settings_where
from testbed.errors import InputError
from testbed.studies.search.journal import Journal
from testbed.studies.tuning.goal import Goal
from testbed.studies.tuning.space import BUDGET, CAP, SEQS, Dimension, Space, Values
from testbed.studies.tuning.trials import Job, try_settings
from testbed.workload.source import LoadSource

Json = dict[str, Any]
# A trial must do this much better to be worth more than one run.
_WORTH_A_LOOK = 1.005
_ASKS_FOR_A_NEW_ONE = 30
# With no more values than this, all are tried.
_FEW = 4
# Positions on either side.
_ADJUSTMENT = 2
_LAST = {BUDGET: -1, CAP: 1, SEQS: 2}


class TrialSearch:
    """Trials are chosen in batches, from the results of whole earlier batches, so workers change nothing.

    All of them see the same requests. The first has the defaults.
    """

    def __init__(self, space: Space, goal: Goal, journal: Journal, template: Job) -> None:
        """`template` has the settings' changes for this search, such as its seed."""
        self.trials: list[Json] = []
        self.space = space
        self._goal = goal
        self._journal = journal
        self._template = template._replace(unit=goal.unit, rate=goal.rate if goal.objectives != ("goodput",) else None)
        self._seen: set[str] = set()
        self._optunas: set[str] = set()

    @property
    def requests(self) -> int:
        return self._template.requests

    @property
    def ranked(self) -> list[Json]:
        """The trials within the user's bounds, best first, and of equal ones the earliest."""
        return sorted((trial for trial in self.trials if trial["eligible"]), key=self._goal.order)

    def run(self, trials: int, batch: int, report: Callable[[int], None], in_turn: bool = False) -> None:
        """Trials that run `in_turn` start from the best before them in their batch, and so are pruned sooner."""
        if not self.trials:
            self._try_defaults()
        while len(self.trials) < trials:
            report(len(self.trials))
            proposals = list(islice(self._proposals(batch), min(batch, trials - len(self.trials))))
            if not proposals:
                return
            for together in [[values] for values in proposals] if in_turn else [proposals]:
                self.trials += self.evaluate(together, self._goal.prunes)

    def job(self, values: Values, like: Json | None) -> Job:
        """One that starts from the capacity of the trial `like`. Raises `InputError`."""
        settings = self.space.at(values).settings.replace(**self._changes())
        return self._template._replace(
            settings=settings, guess=self._goal.per_unit(like, "request_rate") if like else None
        )

    def evaluate(self, proposals: list[Values], prunes: bool) -> list[Json]:
        best = next((trial for trial in self.ranked if trial["state"] == "complete"), None)
        if best is None and self.trials and self.trials[0]["state"] == "complete":
            best, prunes = self.trials[0], False
        jobs, refused = [], {}
        for index, values in enumerate(proposals):
            try:
                job = self.job(values, best)
                if best and job.guess and prunes:
                    # Where many requests may miss, a lower rate can have more goodput.
                    job = job._replace(
                        guess=job.guess
                        * _WORTH_A_LOOK
                        * (self._good_share(best) if self._good_share(best) < 0.97 else 1),
                        prunes=True,
                    )
                jobs.append(job)
            except InputError as error:
                refused[index] = {"state": "failed", "error": str(error), "bad_input": True}
        results = iter(self._journal.run(try_settings, jobs))
        return [
            {
                "values": self._effective(values),
                "asked": values,
                "nearby": self._key(values) not in self._optunas,
                "eligible": True,
                **(refused.get(index) or next(results)),
            }
            for index, values in enumerate(proposals)
        ]

    def _good_share(self, trial: Json) -> float:
        return 1.0 if self._goal.rate else float(trial["request_goodput"] / trial["request_rate"])

    def _changes(self) -> Json:
        own = self._template.settings
        return {name: getattr(own, name) for name in ("seed", "profile", "num_prompts", "trace_part", *SEARCH_SETTINGS)}

    def _try_defaults(self) -> None:
        space = self.space
        # No setting may turn away a trace's longest request, even one that the search does not see.
        source = LoadSource(space.defaults)
        workload = source.workload(None, space.defaults.seed, None if source.trace else self.requests)
        (trial,) = self._journal.run(
            try_settings, [self._template._replace(settings=space.defaults.replace(**self._changes()))]
        )
        engine = trial.get("engine", {})
        space.complete(engine, int(workload.input_tokens.max()))
        longest = int((workload.input_tokens + workload.output_tokens).max())
        facts = {
            "requests": trial.get("requests", self.requests),
            "least_model_len": min(longest, engine.get("max_model_len", 0)),
        }
        self._template = self._template._replace(**facts)
        values = space.default_values(engine)
        eligible = all(space.allows(name, value) for name, value in values.items())
        self.trials.append(
            {"values": self._effective(values), "asked": values, "nearby": True, "eligible": eligible, **trial}
        )
        self._is_new(values)

    def _effective(self, values: Values) -> Values:
        try:
            return self.space.at(values).label
        except InputError:
            return dict(json_value(values))

    def _key(self, values: Values) -> str:
        return repr(sorted(self._effective(values).items()))

    def _is_new(self, values: Values) -> bool:
        """Whether no trial has had these values, or others of the same effect. From now on one has."""
        known = len(self._seen)
        self._seen.add(self._key(values))
        return len(self._seen) > known

    def _proposals(self, batch: int) -> Iterator[Values]:
        # One in four is Optuna's, once it has something to go by.
        theirs = (len(self.trials) + batch) // 4 - len(self.trials) // 4 if len(self.trials) > 4 else 0
        yield from islice(filter(self._is_new, self._neighbours(batch - theirs)), batch - theirs)
        yield from filter(self._is_new, self._from_optuna(_ASKS_FOR_A_NEW_ONE * batch))
        # What is left of a small space.
        names = [dimension.name for dimension in self.space.dimensions]
        everything = islice(product(*(dimension.values for dimension in self.space.dimensions)), 2000)
        yield from filter(self._is_new, (dict(zip(names, each, strict=True)) for each in everything))

    def _neighbours(self, count: int) -> Iterator[Values]:
        """The best trial with one setting changed. Those with few values go first, and then the token budget."""
        ranked, dimensions = self.ranked or self.trials, self.space.dimensions
        if ranked[0]["state"] == "failed":
            return
        best = ranked[0]
        base = {d.name: d.values[len(d.values) // 2 if (at := _position(d, best)) is None else at] for d in dimensions}
        yield base
        for dimension in sorted(dimensions, key=lambda d: (d.ordered and len(d.values) > _FEW, _LAST.get(d.name, 0))):
            line = [base | {dimension.name: value} for value in _worth_trying(dimension, base, best)]
            tried = [self._key(values) in self._seen for values in line]
            positions: Sequence[int] = range(len(line))
            if dimension.ordered and len(line) > _FEW:
                # A setting that has been closed in on before is only adjusted.
                searched = len({_position(dimension, trial) for trial in self.trials if trial["nearby"]}) > _FEW
                positions = _spread(tried, line.index(base), count, _ADJUSTMENT if searched else len(line))
            yield from (line[position] for position in positions)

    def _from_optuna(self, count: int) -> Iterator[Values]:
        """A study is made afresh from the trials so far, so that a resumed search asks the same."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        dimensions = self.space.dimensions
        distributions: dict[str, BaseDistribution] = {
            d.name: IntDistribution(0, len(d.values) - 1)
            if d.ordered
            else CategoricalDistribution(range(len(d.values)))
            for d in dimensions
        }
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            seed = (self._template.settings.seed + len(self.trials)) % 2**32
            sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=4, constraints_func=lambda _: (0,))
            study = optuna.create_study(directions=["minimize"] * len(self._goal.objectives), sampler=sampler)
            study.add_trials(self._told(trial, distributions) for trial in self.trials)
        for _ in range(count):
            asked = study.ask(distributions)
            values = {d.name: d.values[asked.params[d.name]] for d in dimensions}
            self._optunas.add(self._key(values))
            yield values

    def _told(self, trial: Json, distributions: dict[str, BaseDistribution]) -> optuna.trial.FrozenTrial:
        positions = {d.name: at for d in self.space.dimensions if (at := _position(d, trial)) is not None}
        told: Json = {"values": [math.inf] * len(self._goal.objectives)}
        if trial["state"] == "complete":
            told = {"values": self._goal.losses(trial)}
        elif trial["state"] == "pruned":
            told = {"state": TrialState.PRUNED, "intermediate_values": {0: -self._goal.per_unit(trial, "request_rate")}}
        return optuna.trial.create_trial(
            params=positions,
            distributions={name: distributions[name] for name in positions},
            system_attrs={"constraints": (self._goal.violation(trial),)},
            **told,
        )


# Settings of the search itself, which no trial depends on.
SEARCH_SETTINGS = settings_where(lambda flag: flag.steers_search)


def _position(dimension: Dimension, trial: Json) -> int | None:
    known = json_value(dimension.values)
    value = json_value(trial["asked"].get(dimension.name))
    return known.index(value) if value in known else None


def _worth_trying(dimension: Dimension, base: Values, best: Json) -> list[Any]:
    """A chunk above the budget, or a limit above what ran at once, changes nothing."""
    own = base[dimension.name]
    if dimension.name == CAP:
        return [value for value in dimension.values if value < best["engine"].get(BUDGET, math.inf) or value == own]
    if dimension.name == SEQS and (peak := best.get("peak_running")):
        most = peak if peak < own else math.inf
        return [value for value in dimension.values if peak / 3 < value <= most or value == own]
    return list(dimension.values)


def _spread(tried: list[bool], own: int, count: int, reach: int) -> list[int]:
    """Up to `count` positions, evenly over the untried stretches on either side of `own`."""
    free = []
    for side in (-1, 1):
        steps = takewhile(
            lambda at: 0 <= at < len(tried) and not tried[at], range(own + side, own + side * (reach + 1), side)
        )
        free += list(steps)
    free.sort()
    if len(free) <= count:
        return free
    return [free[(2 * index + 1) * len(free) // (2 * count)] for index in range(count)]
