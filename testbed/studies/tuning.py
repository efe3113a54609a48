"""Searches the engine's settings for the most goodput at a steady rate that meets the SLOs."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna

from testbed.config.engine import EngineConfig
from testbed.config.settings import Settings, definitions
from testbed.config.slo import parse_slos
from testbed.cost.pricing import with_profiled_model
from testbed.errors import InputError
from testbed.results import store
from testbed.results.run import Run
from testbed.studies.capacity import Probe, find_capacity
from testbed.studies.runs import Reporter
from testbed.studies.simulated import Simulated
from testbed.workload.source import LoadSource

SEARCH_REQUESTS = 3000
_CONFIRMATION_FACTOR = 4
_RANGES = {name: flag.search for name, _, flag in definitions("tune") if flag.search}
_CAP = "long_prefill_token_threshold"


@dataclass(frozen=True)
class Operating:
    """Settings, and the fastest run under them that was steady and met the SLOs."""

    config: dict[str, Any]
    run: Run | None
    # The slowest run that was not.
    failed: Run | None = None

    @property
    def goodput(self) -> float:
        return self.run.summary["request_goodput"] if self.run else 0.0

    def as_json(self) -> dict[str, Any]:
        summary = self.run.summary if self.run else {}
        return {
            "config": self.config,
            **{key: summary.get(key) for key in ("request_rate", "request_goodput", "run_dir")},
        }


@dataclass(frozen=True)
class Tuning:
    """What `tune_config` returns."""

    best: Operating
    baseline: Operating
    searched: tuple[str, ...]
    # The settings and goodput of each configuration tried, or the error that it raised.
    trials: tuple[dict[str, Any], ...]
    # Why nothing is feasible.
    reason: str | None
    warnings: tuple[str, ...]

    @property
    def feasible(self) -> bool:
        return self.best.run is not None

    @property
    def config(self) -> dict[str, Any] | None:
        """Settings for `simulate`, or None if none meet the SLOs."""
        return self.best.config if self.feasible else None

    @property
    def summary(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "feasible": self.feasible,
            **self.best.as_json(),
            "config": self.config,
            "baseline": self.baseline.as_json(),
            "searched": list(self.searched),
            "trials": list(self.trials),
            "reason": self.reason,
            "warnings": list(self.warnings),
        }


class Tuner:
    """A setting that the user gave stays fixed. Every trial sees the same requests."""

    def __init__(self, settings: Settings) -> None:
        if not parse_slos(settings.slo):
            raise InputError("--slo is needed: say which latency to hold, as in --slo 'p99_e2e<500ms'.")
        self._source = LoadSource(with_profiled_model(settings))
        self._settings = self._source.settings
        self._defaults = Simulated(self._settings).config
        given = {name for name in settings.model_fields_set if getattr(settings, name) is not None}
        fixed = given if self._defaults.enable_chunked_prefill else given | {_CAP}
        self._searched = tuple(name for name in _RANGES if name not in fixed)
        self._requests = settings.num_prompts or SEARCH_REQUESTS * settings.replicas
        workload = self._source.workload(None, 0, 1)
        self._longest_prompt = int(workload.input_tokens.max())
        self._longest_request = int((workload.input_tokens + workload.output_tokens).max())
        self._tried: dict[EngineConfig, Operating] = {}
        self._trials: list[dict[str, Any]] = []
        self._saturation_rate = 0.0
        self._closest: Run | None = None

    def run(self, report: Reporter | None = None) -> Tuning:
        settings = self._settings
        report = report or (lambda *_: None)
        if settings.out:
            store.prepare(Path(settings.out))
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(seed=settings.seed % 2**32, n_startup_trials=8)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        report("Trials", 0, settings.trials)
        baseline = self._evaluate({name: getattr(self._defaults, name) for name in self._searched})
        for done in range(1, settings.trials if self._searched and self._saturation_rate else 0):
            report("Trials", done, settings.trials)
            trial = study.ask()
            values = self._suggest(trial)
            try:
                study.tell(trial, self._evaluate(values).goodput)
            except InputError as error:
                self._trials.append({"config": values, "error": str(error)})
                study.tell(trial, 0.0)

        # The winner of many noisy trials has been lucky, so both are measured again on other requests.
        winner = max(self._tried.values(), key=lambda point: point.goodput)
        report("Confirming", 0, 2)
        confirmed = self._confirm(baseline)
        report("Confirming", 1, 2)
        best = confirmed if winner is baseline else max(confirmed, self._confirm(winner), key=lambda p: p.goodput)
        warnings = [*best.run.summary["warnings"], *_what_binds(best.failed)] if best.run else []
        reason = None if best.run else self._why_not()
        return Tuning(best, confirmed, self._searched, tuple(self._trials), reason, tuple(warnings))

    def _suggest(self, trial: optuna.Trial) -> dict[str, int]:
        values = {}
        for name in self._searched:
            low, high = _RANGES[name]
            if name == "max_num_batched_tokens":
                whole = 0 if self._defaults.enable_chunked_prefill else self._longest_request
                low = max(low, whole, self._settings.max_num_seqs or 0)
            value = trial.suggest_int(name, low, max(low, high), log=True)
            # Three significant bits tell settings apart, and give numbers that people would write.
            unit = 1 << max(0, value.bit_length() - 3)
            values[name] = -(-value // unit) * unit
        budget = values.get("max_num_batched_tokens", self._defaults.max_num_batched_tokens)
        if "max_num_seqs" in values:
            values["max_num_seqs"] = min(values["max_num_seqs"], budget)
        if values.get(_CAP, 0) >= min(budget, self._longest_prompt):
            values[_CAP] = 0
        return values

    def _evaluate(self, values: dict[str, int]) -> Operating:
        probe = Probe(self._source, self._settings.but(**values, num_prompts=self._requests, out=None))
        if probe.backend.config.max_model_len < min(self._longest_request, self._defaults.max_model_len):
            raise InputError("These settings would turn requests away or cut them short, not serve them faster.")
        if probe.backend.config not in self._tried:
            best_rate = max((p.run.summary["request_rate"] for p in self._tried.values() if p.run), default=0)
            if not self._tried:
                self._saturation_rate = probe.saturation_rate()
            run, _ = self._capacity(probe, best_rate or self._saturation_rate / 2, 0.04 if best_rate else 0.5, 0.02)
            point = self._tried[probe.backend.config] = Operating(self._config(values), run)
            self._trials.append({"config": values, "request_goodput": point.goodput})
        return self._tried[probe.backend.config]

    def _capacity(self, probe: Probe, guess: float, first_step: float, precision: float) -> tuple[Run | None, Run]:
        if not self._saturation_rate:
            self._closest = probe(1.0)
            return None, self._closest
        best, failed = find_capacity(probe, guess, self._saturation_rate, first_step=first_step, precision=precision)
        if best is None and (self._closest is None or _excess(failed) < _excess(self._closest)):
            self._closest = failed
        return best, failed

    def _confirm(self, point: Operating) -> Operating:
        if point.run is None:
            return point
        settings = self._settings.but(
            **{name: point.config[name] for name in self._searched},
            seed=self._settings.seed + 1,
            num_prompts=self._requests * _CONFIRMATION_FACTOR,
        )
        run, failed = self._capacity(
            Probe(self._source, settings.but(out=None)), point.run.summary["request_rate"], 0.02, 0.01
        )
        if run is not None and settings.out:
            run = Probe(self._source, settings)(run.summary["request_rate"])
        return Operating(point.config, run, failed)

    def _config(self, values: dict[str, int]) -> dict[str, Any]:
        """The searched settings, and all others that differ from the defaults or name what was studied."""
        defaults = Settings().as_config("sim")
        always = {"model", "gpu", *_RANGES}
        fixed = {name: getattr(self._defaults, name) for name in _RANGES}
        config = self._settings.but(**fixed | values, seed=0, num_prompts=None).as_config("sim")
        return {name: value for name, value in config.items() if name in always or value != defaults[name]}

    def _why_not(self) -> str:
        summary = self._closest.summary if self._closest else {}
        if summary.get("rejected"):
            return next(warning for warning in summary["warnings"] if "rejected" in warning)
        for verdict in summary.get("slos", ()):
            if not verdict["met"]:
                return f"Even an almost idle engine misses {verdict['slo']}: the best is {verdict['value_ms']:,.1f} ms."
        return "No run was long enough to be shown steady. Raise --num-prompts."


def _what_binds(failed: Run | None) -> list[str]:
    """A warning, if it was not an SLO that set the rate."""
    if failed is None or not failed.summary["slo_met"]:
        return []
    if failed.config["trace"] or failed.summary["steady"] is False:
        return ["No SLO binds: the rate is where the engine stops keeping up, and requests queue for long there."]
    return ["A higher rate met the SLOs too, in a run too short to be shown steady. Raise --num-prompts."]


def _excess(run: Run) -> float:
    """How many times its limit the worst SLO's statistic is."""
    verdicts = run.summary["slos"]
    return float(max((each["value_ms"] or (0 if each["met"] else math.inf)) / each["limit_ms"] for each in verdicts))
