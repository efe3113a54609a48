"""Runs that differ only in their load make a curve, and those that differ only in their seed make one point of it."""

import hashlib
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import PurePath
from typing import Any, NamedTuple, Self

from testbed.config.settings import Settings, settings_where
from testbed.config.slo import Slo, parse_slos
from testbed.results.metrics.comparison import setup_of
from testbed.results.metrics.holding import Bounds, all_hold, capacity_bounds, holds, slo_name
from testbed.results.metrics.intervals import mean_with_bounds
from testbed.results.report.describe import describe_load, requests_sent
from testbed.results.report.text import number, setting_text, yes_no
from testbed.results.run import Run
from testbed.results.storage.stored import Estimate, statistic_of
from testbed.workload.presets import PRESETS

# These move a run along its curve, or do not move it at all. The device is in the title.
_NOT_CONFIGURATION = settings_where(lambda flag: not flag.splits_curves)
_PATHS = set(settings_where(lambda flag: flag.is_path or flag.is_policy)) - {"model", "gpu"}
LISTED_FIGURES = {
    "request_throughput": "Done req/s",
    "request_goodput": "Goodput req/s",
    "p99_ttft_ms": "p99 TTFT ms",
    "p99_itl_ms": "p99 ITL ms",
    "p99_e2el_ms": "p99 e2e ms",
}


class Load(NamedTuple):
    """A rate of inf with some `clients` is a closed loop."""

    rate: float
    clients: float

    def __str__(self) -> str:
        if self.rate < math.inf:
            return f"{number(self.rate)} requests/s"
        return f"{self.clients:,.0f} clients" if self.clients < math.inf else "all at once"


@dataclass(frozen=True)
class Entry:
    """A stored run, with all that a list of runs needs of it."""

    name: str
    run: Run
    written_ns: int
    title: str
    # All that decides its curve, a digest of that, and what of it the user chose.
    setup: dict[str, Any]
    curve: str
    chosen: dict[str, Any]
    load: Load
    # By their names, which say whose they are.
    slos: dict[str, Slo]
    traffic: str
    length: tuple[Any, ...]
    cells: list[str]

    @classmethod
    def of(cls, name: str, run: Run, written_ns: int) -> Self:
        config, summary = run.config, run.summary
        kind = "simulated" if run.backend == "sim" else "measured"
        hardware = run.info["hardware"]
        device = f"{hardware['count']} x " * (hardware["count"] > 1) + hardware["device"]
        closed = summary["request_rate"] is None
        kind += ", closed loop" * closed + ", partial" * summary["partial"]
        title = f"{PurePath(config['model']).name} on {device} ({kind})"
        left_out = (*_NOT_CONFIGURATION, *["max_concurrency"] * closed)
        setup = {key: value for key, value in setup_of(run).items() if key not in left_out}
        curve = hashlib.sha256(json.dumps([title, setup], sort_keys=True).encode()).hexdigest()[:8]
        given = config | {"policy_source": setup["policy_source"]}
        implied = _defaults() | dict(PRESETS.get(config["workload"], {}))
        chosen = {key: own for key, own in given.items() if key in setup and own != implied.get(key)}
        load = Load(summary["request_rate"] or math.inf, float((closed and config["max_concurrency"]) or math.inf))
        cells = [number(summary["request_rate"]), number(config["seed"]), number(_sent(run))]
        cells += [
            *(number(summary[key]) for key in LISTED_FIGURES),
            yes_no(summary["steady"]),
            yes_no(summary["slo_met"]),
            yes_no(holds(summary)),
        ]
        # A damaged summary shows here, where only its own run is left out.
        capacity_bounds({load.rate: [summary]})
        length = tuple(str(config[key]) for key in ("num_prompts", "duration", "trim"))
        return cls(
            name, run, written_ns, title, setup, curve, chosen, load, slos_of(run), describe_load(run), length, cells
        )


@dataclass(frozen=True)
class Point:
    load: Load
    # Of one length, and each with a seed or a measurement of its own.
    entries: list[Entry]

    @property
    def summaries(self) -> list[dict[str, Any]]:
        return [entry.run.info["summary"] for entry in self.entries]

    @property
    def offered(self) -> float | None:
        """The clients of a closed loop offer what gets done."""
        if self.load.rate < math.inf:
            return self.load.rate
        return self.figure("request_throughput").value if self.load.clients < math.inf else None

    @property
    def steady(self) -> bool | None:
        verdicts = {summary["steady"] for summary in self.summaries}
        return False if False in verdicts else True if verdicts == {True} else None

    @property
    def holds(self) -> bool | None:
        return all_hold(self.summaries)

    def figure(self, key: str) -> Estimate:
        return _pooled([Estimate(summary[key]) for summary in self.summaries])

    def latency(self, statistic: str, metric: str) -> Estimate:
        """Raises `InputError` if it has to be read from a table that is damaged."""
        return _pooled([statistic_of(entry.run, statistic, metric) for entry in self.entries])


@dataclass(frozen=True)
class Curve:
    # The newest first.
    entries: list[Entry]

    @property
    def first(self) -> Entry:
        return self.entries[0]

    @cached_property
    def points(self) -> list[Point]:
        """In order of load. Of runs at one load only the longest count, since short ones hide overload."""
        at_load: dict[Load, list[Entry]] = {}
        for entry in self.entries:
            at_load.setdefault(entry.load, []).append(entry)
        points = []
        for load, entries in sorted(at_load.items()):
            length = max(entries, key=lambda entry: _sent(entry.run)).length
            alike = [entry for entry in reversed(entries) if entry.length == length]
            distinct = {own.run.config["seed"] if own.run.backend == "sim" else own.name: own for own in alike}
            points.append(Point(load, list(distinct.values())))
        return points

    @cached_property
    def bounds(self) -> Bounds:
        """Only arrivals at a rate can show a capacity."""
        return capacity_bounds(
            {point.load.rate: point.summaries for point in self.points if point.load.rate < math.inf}
        )

    @cached_property
    def capacity(self) -> Point | None:
        """The fastest point that clearly holds, below the slowest rate that clearly fails."""
        return next((point for point in self.points if point.load.rate == self.bounds.holds_at), None)


def slos_of(run: Run) -> dict[str, Slo]:
    return {slo_name(verdict): parse_slos([verdict["slo"]])[0] for verdict in run.summary["slos"]}


def curves_of(entries: Iterable[Entry]) -> dict[str, Curve]:
    curves: dict[str, Curve] = {}
    for entry in entries:
        curves.setdefault(entry.curve, Curve([])).entries.append(entry)
    return curves


def labels_of(curves: Sequence[Curve]) -> list[str]:
    """Each names the model and the device, and those of its choices in which any two curves differ."""
    firsts = [curve.first for curve in curves]
    chosen = {key for entry in firsts for key in entry.chosen} - {"model", "device"}
    varied = {key for key in chosen if len({str(own.setup[key]) for own in firsts if key in own.setup}) > 1}
    return [
        ", ".join([entry.title, *(f"{key}={_short(key, own)}" for key, own in entry.chosen.items() if key in varied)])
        for entry in firsts
    ]


@cache
def _defaults() -> dict[str, Any]:
    return Settings().as_config("sim") | Settings().as_config("real")


def _short(name: str, value: Any) -> str:
    return PurePath(str(value)).name if name in _PATHS else setting_text(value)


def _sent(run: Run) -> int:
    return requests_sent(run.info["summary"])


def _pooled(estimates: list[Estimate]) -> Estimate:
    """One run has its own interval, and several have that of their mean. Identical repeats give none."""
    if len(estimates) == 1:
        return estimates[0]
    values = [own.value for own in estimates if own.value is not None]
    if len(values) < len(estimates):
        return Estimate(None)
    return Estimate(*mean_with_bounds(values))
