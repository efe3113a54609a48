"""The trials. Optuna proposes some, and the others halve the gaps along each setting around the best so far."""

import math
import warnings
from collections.abc import Callable, Iterator
from itertools import islice, pairwise, product
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import TrialState

from testbed.config.settings import json_value
from testbed.errors import InputError
from testbed.studies.journal import Journal
from testbed.studies.tuning.goal import Goal
from testbed.studies.tuning.space import BUDGET, SEQS, Dimension, Space, Values
from testbed.studies.tuning.trials import Job, try_settings
from testbed.workload.source import LoadSource

Json = dict[str, Any]
# A trial must do this much better to be worth more than one run.
_WORTH_A_LOOK = 1.005
_ASKS_FOR_A_NEW_ONE = 30


class Search:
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

    @property
    def requests(self) -> int:
        return self._template.requests

    @property
    def ranked(self) -> list[Json]:
        """The trials within the user's bounds, best first, and of equal ones the earliest."""
        return sorted((trial for trial in self.trials if trial["eligible"]), key=self._goal.order)

    def run(self, trials: int, batch: int, report: Callable[[int], None]) -> None:
        self._try_defaults()
        while len(self.trials) < trials:
            report(len(self.trials))
            proposals = list(islice(self._proposals(batch), min(batch, trials - len(self.trials))))
            if not proposals:
                return
            self.trials += self.evaluate(proposals, self._goal.prunes)

    def job(self, values: Values, like: Json | None) -> Job:
        """One that starts from the capacity of the trial `like`. Raises `InputError`."""
        settings = self.space.at(values).settings.but(**self._changes())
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
            {"values": json_value(values), "eligible": True, **(refused.get(index) or next(results))}
            for index, values in enumerate(proposals)
        ]

    def _good_share(self, trial: Json) -> float:
        return 1.0 if self._goal.rate else float(trial["request_goodput"] / trial["request_rate"])

    def _changes(self) -> Json:
        own = self._template.settings
        return {name: getattr(own, name) for name in ("seed", "profile", "num_prompts", *OF_THE_SEARCH)}

    def _try_defaults(self) -> None:
        space = self.space
        workload = LoadSource(self._template.settings).workload(None, self._template.settings.seed, self.requests)
        (trial,) = self._journal.run(
            try_settings, [self._template._replace(settings=space.defaults.but(**self._changes()))]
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
        self.trials.append({"values": values, "eligible": eligible, **trial})
        self._new(values)

    def _new(self, values: Values) -> Values | None:
        """The values that have any effect, unless a trial has had them."""
        try:
            label = self.space.at(values).label
            values = {name: values[name] if isinstance(values[name], type) else label[name] for name in label}
        except InputError:
            pass
        if (key := repr(sorted(json_value(values).items()))) in self._seen:
            return None
        self._seen.add(key)
        return values

    def _proposals(self, batch: int) -> Iterator[Values]:
        nearby = filter(None, map(self._new, self._neighbours()))
        yield from islice(nearby, batch - batch // 4 if batch > 1 else len(self.trials) % 4)
        yield from filter(None, map(self._new, self._from_optuna(_ASKS_FOR_A_NEW_ONE * batch)))
        yield from nearby
        # What is left of a small space.
        names = [dimension.name for dimension in self.space.dimensions]
        everything = product(*(dimension.values for dimension in self.space.dimensions))
        yield from filter(None, (self._new(dict(zip(names, each, strict=True))) for each in islice(everything, 2000)))

    def _neighbours(self) -> Iterator[Values]:
        """The best trial with one setting changed, in the widest gap first. Gaps beside it count double."""
        ranked = self.ranked
        if not ranked or ranked[0]["state"] == "failed":
            return
        best = ranked[0]
        lines = {}
        for dimension in self.space.dimensions:
            if dimension.name in best["values"]:
                others = {name: value for name, value in best["values"].items() if name != dimension.name}
                on_line = (
                    t
                    for t in self.trials
                    if all(t["values"].get(name, value) == value for name, value in others.items())
                )
                lines[dimension.name] = {_position(dimension, trial) for trial in on_line}
        while moves := [
            move for d in self.space.dimensions if d.name in lines for move in _moves(d, best, lines[d.name])
        ]:
            _, dimension, position = max(moves, key=lambda move: move[0])
            lines[dimension.name].add(position)
            middles = {d.name: d.values[len(d.values) // 2] for d in self.space.dimensions}
            own = {d.name: d.values[at] for d in self.space.dimensions if (at := _position(d, best)) is not None}
            yield middles | own | {dimension.name: dimension.values[position]}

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
            yield {d.name: d.values[asked.params[d.name]] for d in dimensions}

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
OF_THE_SEARCH = (
    "backend",
    "search",
    "objective",
    "trials",
    "parallel_trials",
    "ray_address",
    "out",
    "request_rate",
    "spare",
    "serving",
)


def _position(dimension: Dimension, trial: Json) -> int | None:
    known = json_value(dimension.values)
    value = trial["values"].get(dimension.name)
    return known.index(value) if value in known else None


def _moves(dimension: Dimension, best: Json, tried: set[int | None]) -> Iterator[tuple[float, Dimension, int]]:
    """Untried positions, each with how promising it is."""
    size, own = len(dimension.values), _position(dimension, best) or 0
    if not dimension.ordered:
        yield from ((16.0, dimension, position) for position in range(size) if position not in tried)
        return
    if dimension.name == SEQS and (peak := best.get("peak_running", math.inf)) < dimension.values[own]:
        # Every limit above what ran at once gives the same run.
        own = size = next(at for at, value in enumerate(dimension.values) if value > peak)
    marks = sorted({-1, size, *(at for at in tried if at is not None and at < size)})
    for low, high in pairwise(marks):
        if high - low > 1:
            # A short list has wide steps, and the budget matters most.
            weight = (2 if dimension.name == BUDGET else 1) * max(1, 16 / len(dimension.values))
            yield (high - low) * weight * (1 if own in (low, high) else 0.4), dimension, (low + high) // 2
