"""Turns a plan's ranked fleets into advice, with the runs that put the cheapest in context."""

import math
from dataclasses import dataclass, replace

from testbed.config.settings import Settings, parse_settings
from testbed.json_types import Json
from testbed.results.metrics.holding import program_goodput_at
from testbed.results.run_summary import ModelErrorSummary
from testbed.studies.backends.model_error import ModelError, known_error
from testbed.studies.backends.simulated import SimBackend
from testbed.studies.planning import sizing
from testbed.studies.planning.candidates import Candidate
from testbed.studies.planning.fleets import ReplicaCounts, fleet_settings
from testbed.studies.planning.parallel_sizes import PP, TP
from testbed.studies.planning.report import infeasible_reason
from testbed.studies.planning.scaled_slos import fleet_for_scaled_slos
from testbed.studies.planning.summary import (
    BandEndFleet,
    BandFleets,
    ExactFleet,
    FleetSummary,
    OneFewer,
    PlanAdvice,
    PlanBaseline,
    SloCost,
    SloCosts,
)
from testbed.studies.search.advice import advised_config, launch_keys, no_launch_keys
from testbed.studies.search.answer import TraceCoverage
from testbed.studies.search.journal import Journal
from testbed.studies.tuning.dimensions import DEFAULT_SEARCH
from testbed.studies.tuning.jobs import NO_ERROR, ErrorSide
from testbed.studies.tuning.space import without_search
from testbed.workload.source import LoadSource

# A plan also gives its cost with every limit at these factors.
_TIGHTER_FACTOR = 0.75
_LOOSER_FACTOR = 1.5


@dataclass(frozen=True)
class PlanAdvisor:
    """Writes the advice of a plan for one load."""

    journal: Journal
    rate: float
    tokens_per_request: float
    trace: TraceCoverage | None
    # The value of `--model-error`.
    error_share: float | None

    def advise(self, ranked: list[Candidate], unaltered: Candidate | None) -> PlanAdvice:
        """Advises the first of the `ranked` fleets, which is confirmed. The best `unaltered` one is among them."""
        best = ranked[0]
        fleets = [self._fleet_summary(candidate) for candidate in ranked]
        run_summary = best.fleet["summary"]
        error_band, exact = self._on_other_sides(best)
        return {
            **fleets[0],
            "feasible": True,
            "request_rate": self.rate,
            "request_goodput": self.rate * best.fleet["good_share"],
            "program_goodput": program_goodput_at(run_summary, self.rate),
            "baseline": self._baseline(best),
            "checked_rate": best.fleet["checked_rate"],
            "statistics": best.fleet["statistics"],
            "one_fewer": self._one_fewer(best),
            "price_assumed": run_summary["price_assumed"],
            "unvalidated": run_summary["unvalidated"],
            "stretch": next(filter(None, (candidate.fleet.get("stretch") for candidate in ranked)), None),
            "fleets": fleets,
            "unaltered": fleets[ranked.index(unaltered)] if unaltered else None,
            "slo_costs": self._slo_costs(best),
            "error_band": error_band,
            "if_exact": exact,
            "margin": fleets[0]["gpus"] / exact["gpus"] - 1 if exact else None,
            **launch_keys(_settings_of(best)),
            "reason": None,
            "tightest": None,
            "trace": self.trace,
        }

    def may_hold_if_exact(self, failed: Candidate) -> bool:
        """Whether a layout without a fleet missed its limits by no more than the cost model's error."""
        error = self._layout_error(failed)
        gap_factor = max((factor for _, factor in error.gap_factors), default=1)
        largest_factor = max(error.front_end_factor, error.step_factor * gap_factor)
        return not error.is_exact and failed.failure.get("violation", 0) <= math.log(largest_factor)

    def nothing_feasible(self, candidates: list[Candidate], if_exact: Candidate | None) -> PlanAdvice:
        """Explains, from the candidate that came nearest, why none has a fleet. The exact model may have found one."""
        nearest = min(candidates, key=lambda candidate: candidate.failure.get("violation", math.inf))
        error = _error_summary(self._layout_error(nearest))
        exact = self._exact_fleet(if_exact, if_exact.counts) if if_exact else None
        return {
            "config": None,
            "gpus": None,
            "request_rate": self.rate,
            "request_goodput": None,
            "error_band": None,
            "model_error": error,
            "if_exact": exact,
            "margin": None,
            **no_launch_keys(),
            "feasible": False,
            "baseline": {"config": None, "request_rate": None, "request_goodput": None},
            "fleets": [],
            "reason": infeasible_reason(nearest.failure["reason"], error, exact),
            "tightest": nearest.failure.get("tightest"),
            "trace": self.trace,
        }

    def _fleet_summary(self, candidate: Candidate) -> FleetSummary:
        layout = candidate.layout
        counts = candidate.counts
        settings = _settings_of(candidate)
        backend = SimBackend(settings)
        usd_per_hour = usd_per_million_tokens = None
        if layout.usd_per_hour is not None:
            usd_per_hour = candidate.cost
            usd_per_million_tokens = 1e6 * usd_per_hour / (3600 * self.rate * self.tokens_per_request)
        return {
            "config": _config_of(candidate, settings),
            "device": backend.hardware["device"],
            "gpus": candidate.gpus_of(counts),
            "replicas": candidate.num_replicas,
            "usd_per_hour": usd_per_hour,
            "usd_per_million_tokens": usd_per_million_tokens,
            "headroom": candidate.fleet["headroom"],
            "binds": candidate.fleet["binds"],
            "confirmed": candidate.is_confirmed,
            "model_error": _error_summary(known_error(backend, self.error_share)),
            "alters_output": layout.alters_output,
            "output_changes": layout.output_changes,
        }

    def _slo_costs(self, best: Candidate) -> SloCosts:
        return {"tighter": self._slo_cost(best, _TIGHTER_FACTOR), "looser": self._slo_cost(best, _LOOSER_FACTOR)}

    def _slo_cost(self, best: Candidate, factor: float) -> SloCost:
        scaled = fleet_for_scaled_slos(best, factor, self.journal, self.rate)
        cost: SloCost = {
            "factor": factor,
            "slo": scaled.layout.values["slo"],
            "config": None,
            "gpus": None,
            "usd_per_hour": None,
            "reason": None,
        }
        if not scaled.has_fleet:
            return cost | {"reason": scaled.failure["reason"]}
        if scaled.is_too_large:
            return cost | {"reason": "It would need more replicas than a fleet can have."}
        return cost | {
            "config": _config_of(scaled, _settings_of(scaled)),
            "gpus": scaled.gpus_of(scaled.counts),
            "usd_per_hour": _usd_per_hour(scaled, scaled.counts),
        }

    def _baseline(self, best: Candidate) -> PlanBaseline:
        """Runs the same fleet with the default settings."""
        untuned = replace(best, sizing=best.fleet | {"tuned": {}, "prefill_tuned": {}})
        result: sizing.DefaultsResult = {"holds": True, "good_share": best.fleet["good_share"], "sent": 0}
        # The run that confirmed it was of the same trace at the same rate, so it need not be made again.
        if not (best.fleet.get("stretch") and _resolve_alike(best, untuned)):
            (result,) = self.journal.run(sizing.at_defaults, [untuned.job(self.rate)])
        return {
            "config": advised_config(_settings_of(untuned), "sim"),
            "request_rate": self.rate,
            "request_goodput": self.rate * result["good_share"],
            "holds": result["holds"],
        }

    def _one_fewer(self, best: Candidate) -> OneFewer | None:
        if best.fleet["replicas"] == 1:
            return None
        if "one_fewer" in best.fleet:
            return best.fleet["one_fewer"]
        (result,) = self.journal.run(sizing.one_fewer, [best.job(self.rate)])
        return {"holds": result["holds"], "clear": result["clear"], "statistics": result["statistics"]}

    def _layout_error(self, candidate: Candidate) -> ModelError:
        settings = without_search(parse_settings("plan", candidate.layout.values))
        return known_error(SimBackend(settings), self.error_share)

    def _on_other_sides(self, best: Candidate) -> tuple[BandFleets | None, ExactFleet | None]:
        """Step 6: sizes the same kind of fleet on the fast side of the error, and by the exact model or the slow side.

        The advice is of the slow side, unless `--model-error 0` makes it that of the exact model.
        """
        share = self.error_share or None
        backend = SimBackend(_settings_of(best))
        slow_error = known_error(backend, share)
        if slow_error.is_exact:
            return None, None
        is_advice_exact = self.error_share == 0
        sides = [ErrorSide(share, fast=True), ErrorSide(share) if is_advice_exact else NO_ERROR]
        results = self.journal.run(sizing.resize, [best.job(self.rate, side) for side in sides])
        fast_counts, other_counts = (_whole_fleet(best, result) for result in results)
        assert fast_counts
        slow_counts = other_counts
        exact = None
        if not is_advice_exact:
            assert other_counts
            slow_counts = best.counts
            exact = self._exact_fleet(best, other_counts)
            # Chance must not make the fast end the larger.
            fast_counts = min(fast_counts, other_counts, key=best.gpus_of)
        fast_end = _band_end(best, known_error(backend, share, fast=True), fast_counts)
        return {"fast": fast_end, "slow": _band_end(best, slow_error, slow_counts)}, exact

    def _exact_fleet(self, candidate: Candidate, counts: ReplicaCounts) -> ExactFleet:
        settings = _settings_of(candidate, counts)
        return {
            "config": _config_of(candidate, settings),
            "device": SimBackend(settings).hardware["device"],
            "gpus": candidate.gpus_of(counts),
            "usd_per_hour": _usd_per_hour(candidate, counts),
        }


def _resolve_alike(tuned: Candidate, untuned: Candidate) -> bool:
    """Whether a combined fleet's tuned values are only the batch limits that its engine has by default."""
    if tuned.fleet["prefill"] or tuned.fleet["tuned"].keys() - set(DEFAULT_SEARCH):
        return False
    return SimBackend(_settings_of(tuned)).limits == SimBackend(_settings_of(untuned)).limits


def _error_summary(error: ModelError) -> ModelErrorSummary | None:
    return None if error.is_exact else error.as_json()


def _whole_fleet(best: Candidate, result: sizing.ResizeResult) -> ReplicaCounts | None:
    if result["replicas"] is None:
        return None
    return best.whole_fleet(ReplicaCounts(result["prefill"] or 0, result["replicas"]))


def _band_end(best: Candidate, error: ModelError, counts: ReplicaCounts | None) -> BandEndFleet:
    return {
        "step_time_factor": error.step_factor,
        "ttft_factor": error.front_end_factor,
        "gpus": best.gpus_of(counts) if counts else None,
        "usd_per_hour": _usd_per_hour(best, counts) if counts else None,
    }


def _usd_per_hour(candidate: Candidate, counts: ReplicaCounts) -> float | None:
    return None if candidate.layout.usd_per_hour is None else candidate.cost_of(counts)


def _config_of(candidate: Candidate, settings: Settings) -> Json:
    always_shown = [TP, PP, *DEFAULT_SEARCH]
    if "gpu" in candidate.layout.values:
        always_shown.append("gpu")
    if not settings.prefill_replicas:
        always_shown.append("replicas")
    return advised_config(settings, "sim", always_shown)


def _settings_of(candidate: Candidate, counts: ReplicaCounts | None = None) -> Settings:
    """Returns the settings of a candidate's whole fleet, or of the like with other `counts`."""
    return LoadSource(fleet_settings(candidate.layout.values, candidate.fleet, counts or candidate.counts)).settings
