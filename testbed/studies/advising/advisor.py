"""`testbed advise` from start to end: compare, calibrate, judge what runs now, and find the best change."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from testbed.config.settings import Settings, parse_settings
from testbed.config.slo import parse_slos
from testbed.cost.profile import write_profile
from testbed.json_types import Json
from testbed.serving.scratch import scratch_folder
from testbed.studies.advising import standing
from testbed.studies.advising.autoscaler import HELD_FIXED, with_autoscaler, without_autoscaler
from testbed.studies.advising.changes import TRIAL_REQUESTS, ChangeSearch, other_change
from testbed.studies.advising.inputs import read_inputs
from testbed.studies.advising.limits import LimitJob, find_limit
from testbed.studies.advising.matching import Matching, match
from testbed.studies.advising.sides import SideSearch
from testbed.studies.advising.summary import AdviceSummary, Findings, OtherChange
from testbed.studies.runs import Reporter
from testbed.studies.search.advice import advised_config, no_launch_keys
from testbed.studies.search.answer import Answer, StudyAdvice
from testbed.studies.search.journal import Journal, open_journal
from testbed.studies.search.workers import workers
from testbed.studies.tuning.space import without_search
from testbed.studies.tuning.summary import Gain, OperatingPoint, TuningSummary

_PROFILE_FILE = "profile.json"
_JOBS_AT_ONCE = 8
# What limits a deployment is looked for at this many times its capacity.
_PAST_CAPACITY = 1.15
# Replicas are taken away only if the rest hold at this many times the rate, and a saturated fleet is sized for as much.
_RATE_MARGIN = 1.25
_HITS_ON_A_FLEET = (
    "Hits may change with the router and the replicas, and metrics cannot tell how. So a router that follows "
    "prefixes is kept, fewer replicas are not tried, and added ones are taken to keep the hit rate. To see what a "
    "prefix-aware router saves, give `testbed plan` a --trace with prefixes."
)
_FROM_TUNING = (*StudyAdvice.__annotations__, "gain", "capacity", "importance", "run_dir", "model_error")


class DeploymentAdvisor:
    """Checks a running deployment against its SLOs, and finds the best change to it."""

    def __init__(self, values: Mapping[str, Any], report: Reporter | None = None) -> None:
        """Checks the input, and reads the metrics. Raises `InputError`."""
        values, self._autoscaler = without_autoscaler(values)
        self._values, self._period = read_inputs(values)
        self._settings = parse_settings("advise", self._values)
        self._report = report

    def run(self) -> Answer[AdviceSummary]:
        """Runs the study, or resumes it, and stores it. Raises `InputError`."""
        settings = self._settings
        if self._report:
            self._report("Calibrating", 0, 1)
        matching = match(settings, self._period)
        # Jobs are resumed only for the same metrics.
        identity = self._values | {"observed": self._period.figures | {"request_rate": self._period.rate}}
        with (
            workers(_JOBS_AT_ONCE, settings.ray_address) as pool,
            open_journal("advise", identity, settings, pool) as journal,
            scratch_folder("advise") as scratch,
        ):
            found: Json = {**_no_advice(settings, matching), **matching.summary}
            warnings = [*self._period.notes, *matching.warnings]
            if matching.summary["matches"]:
                found |= self._advise(matching, journal, journal.folder or scratch, warnings)
            summary = journal.finish(cast(AdviceSummary, found | journal.log(warnings)))
        return Answer(summary, journal.folder, None, journal.store_error)

    def _advise(self, matching: Matching, journal: Journal, folder: Path, warnings: list[str]) -> Json:
        """Returns the findings and the advice, and adds to `warnings`."""
        assert matching.calibration
        settings, profile = matching.calibration.cost_model()
        settings = settings.replace(device=settings.default("device"), request_rate=())
        if profile:
            write_profile(profile, folder / _PROFILE_FILE)
            settings = settings.replace(profile=str(folder / _PROFILE_FILE))
        search_class = SideSearch if settings.prefill_replicas else ChangeSearch
        search = search_class(settings, journal, folder, self._report, self._period.has_assumed_prefix)
        best = search.best_settings()
        baseline = best["baseline"]
        baseline["capacity"] = baseline["capacity"] or search.running_capacity()
        found = self._standing(matching, settings, baseline, journal)
        if best["feasible"]:
            found |= self._best_change(search, best, found, matching)
        else:
            found |= {"reason": best["reason"], "tightest": best["tightest"]}
        if self._autoscaler:
            warnings.append(HELD_FIXED)
            if found.get("config"):
                found["config"] = with_autoscaler(found["config"], self._autoscaler)
        is_fleet = settings.replicas > 1 or settings.prefill_replicas or "replicas" in found.get("changes", {})
        if self._period.has_assumed_prefix and is_fleet:
            warnings.append(_HITS_ON_A_FLEET)
        note = best["model_error"]["note"] if best["model_error"] else None
        warnings += [warning for warning in best["warnings"] if warning != note]
        if profile and not journal.folder:
            # Nothing is stored, so the calibrated profile is gone by the time that anyone reads this.
            (found.get("config") or {}).pop("profile", None)
            (baseline["config"] or {}).pop("profile", None)
        return found | {"baseline": baseline, "trials_run": search.num_trials}

    def _standing(self, matching: Matching, settings: Settings, baseline: OperatingPoint, journal: Journal) -> Json:
        """Returns whether the SLOs are met now, the headroom, and what limits it."""
        assert matching.calibration
        rate = matching.summary["current_rate"]
        overloaded = matching.summary["overloaded"]
        slos = [standing.slo_now(slo, self._period, matching.calibration.draws) for slo in parse_slos(settings.slo)]
        capacity = baseline["capacity"]
        failing_rate = _PAST_CAPACITY * capacity["rate"] if capacity else rate
        job = LimitJob(without_search(settings), failing_rate, settings.num_prompts or TRIAL_REQUESTS)
        (limit,) = journal.run(find_limit, [job], in_process=True)
        return {
            "slo_met": all(slo["met"] for slo in slos),
            "slos": slos,
            "headroom": standing.within_observed(standing.headroom_of(capacity, rate), slos, overloaded),
            "limited_by": limit,
        }

    def _best_change(self, search: ChangeSearch, best: TuningSummary, found: Json, matching: Matching) -> Json:
        """Advises the best settings, on more replicas if they cannot meet the SLOs alone."""
        assert best["capacity"]
        assert best["request_rate"]
        rate = matching.summary["current_rate"]
        replicas = self._settings.replicas
        running = best["baseline"]["values"]
        changes = {
            name: {"from": running[name], "to": to} for name, to in best["values"].items() if to != running[name]
        }
        advice: Json = dict(best)
        others = []
        if not found["slo_met"] and (best["capacity"]["rate"] < rate or not changes):
            wanted = max(rate * (_RATE_MARGIN if matching.summary["overloaded"] else 1), 1.01 * best["request_rate"])
            larger = search.resized(best, wanted)
            if larger is None:
                reason = f"The best settings hold at {best['request_rate']:g} requests/s, and no fleet at {rate:.3g}."
                return {"reason": f"{reason} Loosen the SLOs, or compare hardware with `testbed plan --metrics`."}
            changes = _differing(changes | search.changes_in(larger))
            advice = {**larger, "gain": _fleet_gain(best, larger), "importance": best["importance"]}
        elif best["request_rate"] < rate:
            if larger := search.resized(best, rate):
                others.append(_resizing(search, larger))
        # Fewer replicas cache less, which costs one system prompt nothing and the real prefixes an unknown amount.
        elif not self._period.has_assumed_prefix and (
            smaller := search.resized(best, _RATE_MARGIN * rate, at_most=replicas - 1)
        ):
            others.append(_resizing(search, smaller))
        if found["limited_by"]["resource"] in ("kv_cache", "decode"):
            others += filter(None, [search.with_fp8_kv(cast(TuningSummary, advice))])
        return {name: advice[name] for name in _FROM_TUNING} | {
            "changes": changes,
            "headroom_after": standing.headroom_of(advice["capacity"], rate),
            "other_changes": others,
        }


def _differing(changes: Json) -> Json:
    return {name: change for name, change in changes.items() if change["from"] != change["to"]}


def _resizing(search: ChangeSearch, resized: TuningSummary) -> OtherChange:
    changes = _differing(search.changes_in(resized))
    return other_change({name: change["to"] for name, change in changes.items()}, resized)


def _fleet_gain(best: TuningSummary, larger: TuningSummary) -> Gain | None:
    """Returns the gain of the best settings, times what more replicas multiply their capacity by."""
    gain = best["gain"]
    if not (gain and best["capacity"] and larger["capacity"]):
        return None
    factor = larger["capacity"]["rate"] / best["capacity"]["rate"]
    # Each capacity is a mean over a few seeds.
    capacities = (best["capacity"], larger["capacity"])
    doubt = math.hypot(*(math.log((each["high"] or each["rate"]) / each["rate"]) for each in capacities))
    least, most = gain.get("range") or (gain["low"] or gain["share"], gain["high"] or gain["share"])
    low = (1 + least) * factor / math.exp(doubt) - 1
    high = (1 + most) * factor * math.exp(doubt) - 1
    share = (1 + gain["share"]) * factor - 1
    return {"share": share, "low": low, "high": high, "within_noise": low <= 0, "range": [low, high]}


def _no_advice(settings: Settings, matching: Matching) -> Json:
    """Returns every key of the advice and the findings, as they are if the simulation does not match."""
    baseline = dict.fromkeys(OperatingPoint.__annotations__) | {"config": advised_config(settings, "sim"), "values": {}}
    differences = " ".join(matching.summary["differences"])
    return {
        **dict.fromkeys([*StudyAdvice.__annotations__, *Findings.__annotations__]),
        **no_launch_keys(),
        "feasible": False,
        "reason": f"The simulation does not match the metrics. {differences}" if differences else None,
        "baseline": baseline,
        "slos": [],
        "changes": {},
        "importance": {},
        "other_changes": [],
        "trials_run": 0,
    }
