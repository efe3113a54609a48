"""One tuning study from start to end: search, trim what does not matter, confirm, and advise."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from testbed.config.groups.load import MAX_REQUESTS
from testbed.config.settings import Settings, canonical
from testbed.config.units import NS_PER_S
from testbed.cost.pricing import with_profile_defaults
from testbed.errors import InputError
from testbed.results.metrics.window import MAX_LEFT_OUT, WARM_UP_SHARE
from testbed.results.report.describe import requests_sent
from testbed.serving.scratch import scratch_folder
from testbed.studies.runs import Reporter
from testbed.studies.search.advice import advised_config, launch_command, vllm_advice
from testbed.studies.search.answer import Answer
from testbed.studies.search.journal import open_journal
from testbed.studies.search.workers import workers
from testbed.studies.tuning.backends import check_backend, launch_values
from testbed.studies.tuning.confirmation import LAST_RUN_GROWTH, Confirmation, ConfirmationBudget
from testbed.studies.tuning.goal import Goal
from testbed.studies.tuning.holdout import Holdout
from testbed.studies.tuning.search import SEARCH_SETTINGS, TrialSearch
from testbed.studies.tuning.space import DEFAULT_SEARCH, Space
from testbed.studies.tuning.trials import Job
from testbed.workload.source import LoadSource
from testbed.workload.workload import Workload

Json = dict[str, Any]
# By back end: trials, the requests in each run of one, and the precision of its capacity.
_EFFORTS = {"sim": (28, 4000, 0.035), "real": (8, 100, 0.1)}
_FINALISTS = 3
# A setting that gains less than this goes back to its default.
_WORTH_CHANGING = 0.003
# The last run is many times as long as a trial, and must still be within the limit on any run.
MAX_TRIAL_REQUESTS = int(MAX_REQUESTS / ConfirmationBudget.of("sim").longest / LAST_RUN_GROWTH)
MAX_PAUSED_HOURS = 6


def without_search(settings: Settings) -> Settings:
    return settings.replace(**{name: getattr(Settings(), name) for name in SEARCH_SETTINGS} | {"out": None})


def needs_slos(source: LoadSource) -> None:
    if not (source.settings.slo or any(tenant.slos for tenant in source.tenants)):
        raise InputError("--slo is needed: say which latency to hold, as in --slo 'p99_e2e<500ms'.")


def check_pauses(source: LoadSource, workload: Workload) -> None:
    """Raises `InputError` for conversations so long that a search would take hours to reach a steady state."""
    if source.timed or workload.pause_ns is None:
        return
    pauses_ns = np.add.reduceat(np.maximum(workload.pause_ns, 0), np.flatnonzero(workload.openers))
    # The warm-up of a run goes by this percentile.
    if (hours := np.quantile(pauses_ns, 0.9) / NS_PER_S / 3600) > MAX_PAUSED_HOURS:
        raise InputError(
            f"A conversation's pauses add up to {hours:,.1f} hours, and a search takes at most {MAX_PAUSED_HOURS}. "
            "Lower --think-time or --turns."
        )


class Tuner:
    def __init__(self, values: Mapping[str, Any], report: Reporter | None = None) -> None:
        """Raises `InputError`."""
        self._values = canonical(values)
        self._reporter = report or (lambda *_: None)
        asked = Space(self._values)
        settings, searched = asked.defaults, {dimension.name for dimension in asked.dimensions}
        if settings.launch or settings.url:
            self._values |= launch_values(self._values)
        profiled = with_profile_defaults(settings)
        for name in profiled.model_fields_set - settings.model_fields_set - searched:
            self._values[name] = getattr(profiled, name)
        self._space = Space(self._values)
        self._source = LoadSource(self._space.defaults)
        self._settings = settings = self._space.defaults
        self._goal = Goal.of(settings)
        self._backend = "real" if settings.backend == "real" else "sim"
        self._warnings = list(self._space.warnings)
        needs_slos(self._source)
        if (settings.num_prompts or 0) > MAX_TRIAL_REQUESTS and not self._source.timed:
            raise InputError(
                f"--num-prompts is at most {MAX_TRIAL_REQUESTS:,} in `testbed tune`, whose last run is much longer. "
                "Lower it."
            )
        check_pauses(self._source, self._source.workload(self._goal.rate or 1.0, 0, 1000))
        check_backend(self._space, self._goal, self._values)

    def run(self) -> Answer:
        settings = self._settings
        at_once = (
            1 if self._backend == "real" else max(settings.parallel_trials, 2 * ConfirmationBudget.of("sim").seeds)
        )
        with (
            workers(at_once, settings.ray_address) as pool,
            open_journal("tune", self._values, settings, pool) as journal,
            scratch_folder("tune") as scratch,
        ):
            self._journal = journal
            summary, run_info = self._search_and_advise(journal.folder or scratch)
            summary |= {
                "backend": settings.backend,
                **self._searched(),
                "requests_run": journal.requests,
                "resumed_jobs": journal.resumed,
                "warnings": list(dict.fromkeys(self._warnings + (run_info["summary"]["warnings"] if run_info else []))),
                "study_dir": journal.folder and str(journal.folder),
            }
            runs_here = summary["feasible"] and not settings.launch
            config = summary["config"] | {"request_rate": summary["request_rate"]} if runs_here else None
            summary = journal.finish(summary, config)
        return Answer(summary, journal.folder, run_info, journal.store_error)

    def _search_and_advise(self, folder: Path) -> tuple[Json, Json | None]:
        # Measured runs take too long to be made on a trace's parts as well.
        self._holdout = Holdout.of(self._settings, split=self._backend == "sim")
        self._run_search(folder)
        summary, run_info = self._advise()
        if not summary["feasible"] and self._holdout and self._holdout.held_back:
            # Half of a trace cannot show that no settings serve the whole of it.
            self._holdout = Holdout.of(self._settings, split=False)
            self._run_search(folder)
            summary, run_info = self._advise()
        return summary, run_info

    def _run_search(self, folder: Path) -> None:
        settings, base = self._settings, without_search(self._settings)
        trials, requests, precision = _EFFORTS[self._backend]
        if settings.backend == "hybrid" and not settings.profile:
            from testbed.studies.tuning.hybrid import Calibration, calibrated

            self._report("Calibrating", 0, 1)
            (profile,) = self._journal.run(
                calibrated, [Calibration(settings.model, settings.dtype, settings.device)], here=True
            )
            (folder / "profile.json").write_text(json.dumps(profile, indent=1), encoding="utf-8")
            base = base.replace(profile=str(folder / "profile.json"))
        if settings.num_prompts and settings.backend != "hybrid":
            requests = settings.num_prompts
        trials = settings.trials or trials
        if self._holdout:
            base = base.replace(**self._holdout.searched)
        search = self._search = TrialSearch(
            self._space, self._goal, self._journal, Job(self._backend, base, requests, precision)
        )
        self._report("Trials", 0, trials)
        search.run(1, 1, lambda done: None)
        self._check_warm_up(search.trials[0])
        search.run(trials, settings.parallel_trials, lambda done: self._report("Trials", done, trials))
        one_cause = self._space.is_default or len({trial.get("error") for trial in search.trials}) == 1
        if one_cause and all(trial.get("bad_input") for trial in search.trials):
            raise InputError(search.trials[0]["error"])

    def _check_warm_up(self, trial: Json) -> None:
        """Raises `InputError` if most turns came after the trial's arrivals, so that it overstates the capacity."""
        if self._backend != "sim" or self._source.timed or trial["state"] != "complete":
            return
        warm_up_requests = WARM_UP_SHARE * trial["warm_up_s"] * trial["request_rate"]
        if warm_up_requests > MAX_LEFT_OUT * trial["requests"]:
            raise InputError(
                f"This load does not reach a steady state within {trial['requests']:,} requests, the most in a trial. "
                "Lower --think-time or --turns."
            )

    def _report(self, stage: str, done: int, total: int) -> None:
        self._reporter(stage, done, total)
        self._journal.note(stage, done, total, **({} if stage == "Calibrating" else self._searched()))

    def _searched(self) -> Json:
        return {
            "objectives": list(self._goal.objectives),
            "given_rate": self._goal.rate,
            "searched": [dimension.name for dimension in self._space.dimensions],
            "trials": [self._shown(trial) for trial in self._search.trials],
            "pareto": [self._shown(trial) for trial in self._front()],
        }

    def _advise(self) -> tuple[Json, Json | None]:
        search, goal, defaults = self._search, self._goal, self._search.trials[0]
        candidates = [trial for trial in search.ranked if trial["state"] == "complete"][:_FINALISTS]
        summary: Json = dict.fromkeys(
            (
                "config",
                "request_rate",
                "request_goodput",
                "run_dir",
                "gpus",
                "capacity",
                "headroom",
                "gain",
                "binds",
                "statistics",
                "tightest",
                "vllm_command",
                "launch_command",
                "finalists",
            )
        )
        summary |= {
            "feasible": False,
            "baseline": self._operating(defaults, None, None),
            "importance": {},
            "vllm_notes": [],
            "trace": self._holdout and self._holdout.as_json(),
        }
        if not candidates:
            return summary | self._nothing_feasible(), None
        self._report("Confirming", 0, 3)
        candidates[0], summary["importance"] = self._trimmed(candidates[0])
        outcomes: list[tuple[Json, Json | None]] = []
        for trial in candidates:
            outcomes.append(self._confirmed(trial, summary))
            # By capacity, the next would only fall shorter of a given rate.
            if outcomes[-1][0]["feasible"] or (goal.is_capacity and outcomes[-1][0]["capacity"]):
                return outcomes[-1]
            summary["importance"] = {}
        return outcomes[0]

    def _confirmed(self, trial: Json, summary: Json) -> tuple[Json, Json | None]:
        goal, defaults = self._goal, self._search.trials[0]
        self._report("Confirming", 1, 3)
        # The defaults may fail on the part of a trace that was searched, and still serve the whole.
        is_part = bool(self._holdout and self._holdout.held_back)
        compares = defaults["state"] == "complete" or (is_part and defaults["state"] == "infeasible")
        ours, *others = self._confirmations([trial, defaults] if compares else [trial], trial)
        theirs = others[0] if others and not others[0].whole.error else None
        if fault := ours.whole.error:
            return summary | {"reason": f"The best settings failed when they were run again: {fault}"}, None
        self._report("Confirming", 2, 3)
        if theirs and self._keeps_defaults(ours, theirs):
            trial, ours, summary = defaults, theirs, summary | {"importance": {}}
        chosen, check, finalists = self._checked(trial, ours)
        if chosen is not trial:
            (ours,) = self._confirmations([chosen], trial)
            summary = summary | {"importance": {}}
        if fault := check.get("error") or ours.whole.error:
            return summary | {"reason": f"The best settings failed when they were run again: {fault}"}, None
        baseline = check if chosen is defaults else self._checked_baseline(theirs) if theirs else None
        facts = {
            "baseline": self._operating(defaults, theirs, baseline),
            "gain": theirs and ours.gain_over(theirs, goal.per_unit),
        }
        return self._advice(summary | facts | {"finalists": finalists}, chosen, ours, check)

    def _confirmations(self, trials: list[Json], fallback: Json) -> list[Confirmation]:
        """Each starts from its trial's capacity, or from that of `fallback` if it has none."""
        jobs = []
        for trial in trials:
            job = self._search.job(trial["asked"], trial if trial["state"] == "complete" else fallback)
            jobs.append(
                job._replace(settings=self._on_given_load(job), rate=job.rate if self._goal.is_latency else None)
            )
        return Confirmation.of(jobs, self._journal, self._holdout)

    def _on_given_load(self, job: Job) -> Settings:
        """A trial's settings, with the requests that the user gave in place of those that the search saw."""
        given = job.settings.replace(trace_part=self._settings.trace_part, num_prompts=self._settings.num_prompts)
        return given.replace(**self._holdout.whole) if self._holdout else given

    def _keeps_defaults(self, winner: Confirmation, defaults: Confirmation) -> bool:
        """Whether the defaults will do, since the winner's gain cannot be told from none."""
        goal, trial = self._goal, self._search.trials[0]
        if not (trial["eligible"] and trial["state"] == "complete"):
            return False
        if goal.rate and defaults.whole.safe_rate < goal.rate <= winner.whole.safe_rate:
            return False
        # At a given rate a cost is a price, which has no noise.
        return (goal.is_capacity or goal.is_latency) and not winner.clearly_beats(defaults, goal)

    def _advice(self, summary: Json, trial: Json, confirmation: Confirmation, check: Json) -> tuple[Json, Json | None]:
        capacities = confirmation.whole
        rate, capacity = self._goal.rate, capacities.as_json()["rate"]
        summary |= {
            "capacity": capacities.as_json(),
            "binds": capacities.binds,
            # A simulated capacity says nothing exact of a measured rate.
            "headroom": None if summary["finalists"] else capacity / check["request_rate"] - 1,
        }
        if not check["holds"] or (rate and rate > capacities.safe_rate and not summary["finalists"]):
            most = f"The best settings found safely serve {capacities.safe_rate:g} requests/s. " if rate else ""
            cause = check["reason"] or f"{rate:g} is too near their capacity of {capacity:.3g} to hold on every run."
            return summary | {"reason": most + cause, "tightest": check["tightest"]}, None
        if not check["clear"]:
            self._warnings.append("The last run met the SLOs, but was too short to show that beyond doubt.")
        if any(name.startswith("max_") for name in check["statistics"]):
            self._warnings.append("A maximum grows with the length of a run, so no run can make a limit on it safe.")
        info = check["run"]["info"]
        if self._holdout:
            # A hybrid search's rate is measured, and the part that was held back is only simulated.
            held = (
                None if summary["finalists"] else confirmation.holds_on_held_back(self._journal, check["request_rate"])
            )
            last_run = {"last_run_requests": requests_sent(info["summary"]), "held_back_holds": held}
            summary["trace"] = summary["trace"] | last_run
        advice = {"feasible": True, "reason": None, "gpus": trial["gpus"]}
        if (settings := self._space.at(trial["asked"]).settings).launch:
            advice["launch_command"] = launch_command(settings)
        else:
            measured_engine = None if self._settings.backend == "sim" else info["engine"]
            advice["vllm_command"], advice["vllm_notes"] = vllm_advice(settings, measured_engine)
        return summary | self._operating(trial, confirmation, check) | advice, info

    def _checked(self, trial: Json, confirmation: Confirmation) -> tuple[Json, Json, list[Json] | None]:
        """The trial to advise, its last run, and in a hybrid search the finalists."""
        settings, rate = self._settings, self._goal.rate
        if settings.backend != "hybrid":
            return trial, confirmation.checked(self._journal, rate, settings.out), None
        from testbed.studies.tuning import hybrid

        runners_up = [each for each in self._search.ranked[1:] if each["state"] in ("complete", "pruned")]
        trials = list(
            {
                repr(each["values"]): each for each in (trial, *runners_up[: _FINALISTS - 1], self._search.trials[0])
            }.values()
        )
        finalists = [
            self._on_given_load(self._search.job(each["asked"], None)).replace(out=settings.out) for each in trials
        ]
        at, requests = rate or confirmation.safe_rate, settings.num_prompts or hybrid.REAL_REQUESTS
        self._report("Measuring", 0, 2)
        results = hybrid.measure_finalists(finalists, at, requests, self._journal)
        # The simulator's order stands among those that hold, since one short run cannot tell them apart.
        misses = [
            max(0, own["measured"].get("pressure", 1e6)) if each["eligible"] else 1e9
            for each, own in zip(trials, results, strict=True)
        ]
        best = misses.index(min(misses))
        self._report("Measuring", 1, 2)
        check = hybrid.settle(finalists[best], at, rate is not None, requests, self._journal)
        shown = [
            {"config": each["values"], "request_rate": at, **{side: _brief(run) for side, run in own.items()}}
            for each, own in zip(trials, results, strict=True)
        ]
        return trials[best], check, shown

    def _checked_baseline(self, confirmation: Confirmation) -> Json | None:
        """In a hybrid search the defaults' rate is the simulator's."""
        check = confirmation.checked(self._journal, self._goal.rate, self._settings.out)
        return check if check.get("holds") else None

    def _trimmed(self, best: Json) -> tuple[Json, dict[str, float]]:
        """The best trial less its changes that do nothing, and the share of its result that each other one is worth."""
        goal, defaults = self._goal, self._search.trials[0]["asked"]
        changed = [
            name
            for name, value in best["asked"].items()
            if name in best["values"] and defaults.get(name, value) != value
        ]
        if not (changed and goal.is_capacity):
            return best, {}
        worth = {}
        # The best is run again beside them, since where a search starts moves its answer a little.
        proposals = [best["asked"], *(best["asked"] | {name: defaults[name]} for name in changed)]
        again, *undone = self._search.evaluate(proposals, prunes=False)
        best = again if again["state"] == "complete" else best
        for name, trial in zip(changed, undone, strict=True):
            worth[name] = (
                max(0.0, 1 - goal.per_unit(trial) / goal.per_unit(best)) if trial["state"] == "complete" else 1.0
            )
        idle = [name for name in changed if worth[name] < _WORTH_CHANGING and self._space.allows(name, defaults[name])]
        if idle:
            (plain,) = self._search.evaluate([best["asked"] | {name: defaults[name] for name in idle}], prunes=False)
            if plain["state"] == "complete" and goal.per_unit(plain) >= goal.per_unit(best) * (1 - _WORTH_CHANGING):
                best = self._search.trials[0] if plain["values"] == self._search.trials[0]["values"] else plain
                worth = {name: share for name, share in worth.items() if name not in idle}
        return best, dict(sorted(worth.items(), key=lambda item: -item[1]))

    def _operating(self, trial: Json, confirmation: Confirmation | None, check: Json | None) -> Json:
        command = "sim" if self._settings.backend == "sim" else "real"
        settings = self._space.at(trial["asked"]).settings if trial.get("engine") else self._settings
        resolved = {name: trial["engine"][name] for name in DEFAULT_SEARCH if name in trial.get("engine", ())}
        settings = LoadSource(settings.replace(**resolved)).settings
        check = check or {}
        return {
            "config": advised_config(
                settings, command, ("gpu" if not settings.profile else "", *DEFAULT_SEARCH, *trial["values"])
            ),
            "values": trial["values"],
            **{key: check.get(key) for key in ("request_rate", "request_goodput", "statistics")},
            "capacity": confirmation and confirmation.whole.as_json(),
            "gpus": trial.get("gpus"),
            "run_dir": check.get("run", {}).get("run_dir"),
        }

    def _nothing_feasible(self) -> Json:
        nearest = min(self._search.ranked or self._search.trials, key=self._goal.order)
        if nearest["state"] == "failed":
            return {"reason": f"Every configuration failed. The first: {nearest['error']}"}
        return {key: nearest.get(key) for key in ("reason", "tightest", "binds")}

    def _front(self) -> list[Json]:
        goal = self._goal
        trials = [own for own in self._search.ranked if own["state"] == "complete" and not goal.violation(own)]
        front: list[Json] = []
        for trial in trials if len(goal.objectives) > 1 else ():
            if not any(all(map(float.__le__, goal.losses(kept), goal.losses(trial))) for kept in front):
                front.append(trial)
        return front

    def _shown(self, trial: Json) -> Json:
        figures = self._goal.figures(trial) if trial["state"] == "complete" else None
        keys = ("state", "request_rate", "request_goodput", "gpus", "binds", "error")
        return {"config": trial["values"], **{key: trial.get(key) for key in keys}, "objectives": figures}


def _brief(check: Json) -> Json:
    return {key: check.get(key) for key in ("holds", "statistics", "error")} | {
        "run_dir": check.get("run", {}).get("run_dir")
    }
