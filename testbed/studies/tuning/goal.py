"""What a search is after."""

import math
from dataclasses import dataclass
from typing import Any

from testbed.config.settings import Settings
from testbed.config.slo import METRICS
from testbed.errors import InputError, choices_hint
from testbed.results.metrics.sample import STATISTICS, latency_key

Json = dict[str, Any]
_LATENCIES = {f"{statistic}_{metric}": latency_key(statistic, metric) for metric in METRICS for statistic in STATISTICS}
# A capacity must be this far above a given rate to be worth confirming.
_MARGIN = 1.06


@dataclass(frozen=True)
class Goal:
    """Without a `rate`, goodput is for each GPU, and cost and latency are taken at a configuration's capacity.

    With one, goodput stands for headroom over it, and the others are taken there.
    """

    objectives: tuple[str, ...] = ("goodput",)
    rate: float | None = None

    @classmethod
    def of(cls, settings: Settings) -> "Goal":
        """Raises `InputError`."""
        if len(settings.request_rate) > 1 or math.inf in settings.request_rate:
            raise InputError("--request-rate takes one finite rate in a search.")
        objectives = tuple(dict.fromkeys({"latency": "p99_e2e"}.get(name, name) for name in settings.objective))
        for name in objectives:
            if name not in (known := ("goodput", "cost", "latency", *_LATENCIES)):
                raise InputError(f"--objective {name[:40]}: there is no such objective. {choices_hint(name, known)}")
        return cls(objectives or ("goodput",), next(iter(settings.request_rate), None))

    @property
    def prunes(self) -> bool:
        """Whether one run shows that a configuration is no better than the best so far."""
        return self.is_capacity and len(self.objectives) == 1

    @property
    def is_capacity(self) -> bool:
        """Whether more capacity for each `unit` is better by the first objective."""
        return self.objectives[0] == "goodput" or (self.objectives[0] == "cost" and not self.rate)

    @property
    def is_latency(self) -> bool:
        return self.objectives[0] in _LATENCIES

    @property
    def unit(self) -> str | None:
        """What a capacity is divided by."""
        return None if self.rate else "usd_per_hour" if self.objectives[0] == "cost" else "gpus"

    def per_unit(self, trial: Json, key: str = "request_goodput") -> float:
        amount = trial["request_rate" if self.rate else key]
        return float(amount / (trial[self.unit] if self.unit else 1))

    def merit(self, trial: Json) -> float:
        """Of a complete trial, by the first objective. More is better."""
        if self.is_capacity:
            return self.per_unit(trial)
        figure = self.figures(trial)[self.objectives[0]]
        return 1 / figure if figure else 0.0

    def violation(self, trial: Json) -> float:
        if trial["state"] == "failed":
            return 1e6
        if trial["state"] == "infeasible":
            return 100 + float(trial["violation"])
        return max(0.0, math.log(_MARGIN * self.rate / trial["request_rate"])) if self.rate else 0.0

    def figures(self, trial: Json) -> dict[str, float]:
        """Of a complete trial: requests/s, dollars for a million tokens, or milliseconds."""
        tokens_an_hour = 3600 * (self.rate or trial["request_rate"]) * trial["tokens_each"]
        figures = {
            "goodput": trial["request_rate"] if self.rate else trial["request_goodput"] / trial["gpus"],
            "cost": 1e6 * (trial["usd_per_hour"] or 0) / tokens_an_hour,
        }
        return {
            name: figures[name] if name in figures else trial["latencies"][_LATENCIES[name]] or 0.0
            for name in self.objectives
        }

    def losses(self, trial: Json) -> list[float]:
        """Less is better in each."""
        return [-value if name == "goodput" else value for name, value in self.figures(trial).items()]

    def order(self, trial: Json) -> tuple[Any, ...]:
        """The best sorts first."""
        if trial["state"] == "complete":
            return 0, self.violation(trial), *self.losses(trial)
        return (1, -self.per_unit(trial, "request_rate")) if trial["state"] == "pruned" else (2, self.violation(trial))
