"""One plan from start to end: screen every layout, size the promising ones, and confirm the cheapest."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from testbed.config.groups.cluster import MAX_REPLICAS
from testbed.config.settings import Settings, canonical, flag_name, parse_settings
from testbed.errors import InputError
from testbed.studies.backends.simulated import SimBackend
from testbed.studies.backends.trust import shipped_or_own_band
from testbed.studies.planning import fleets
from testbed.studies.planning.fleets import SizingJob, fleet_settings
from testbed.studies.planning.layouts import LINK, PP, TP, first_settings, layouts
from testbed.studies.runs import Reporter
from testbed.studies.search.advice import advised_config, vllm_advice
from testbed.studies.search.answer import Answer
from testbed.studies.search.journal import open_journal
from testbed.studies.search.workers import workers
from testbed.studies.tuning.goal import Goal
from testbed.studies.tuning.holdout import Holdout
from testbed.studies.tuning.space import DEFAULT_SEARCH
from testbed.studies.tuning.tuner import check_pauses, needs_slos
from testbed.workload.source import LoadSource

Json = dict[str, Any]
_LAYOUTS_AT_ONCE = 4
# A tuned replica in a steady state may beat its own rate on a burst of requests: by as much as any other has
# been seen to, and this much more.
_OPTIMISM = 1.04
_MAX_SHOWN = 8
MAX_PLANNED_RATE = 1_000_000
# A layout is too slow for the largest fleet if it would be so at this many times its rate on a burst.
_BURST_RATE_SLACK = 1.5


@dataclass
class Candidate:
    values: Json
    # Of one replica.
    gpus: int
    usd_per_hour: float | None
    most_rate: float
    fleet: Json | None = None

    @property
    def unit_cost(self) -> float:
        return self.gpus if self.usd_per_hour is None else self.usd_per_hour

    @property
    def is_quantised(self) -> bool:
        return self.values.get("quantization") not in (None, "none")

    def outdoes_pipeline(self, other: "Candidate") -> bool:
        """More stages shorten no latency, so they must serve more for each GPU than fewer do."""
        alike = {**self.values, PP: 0} == {**other.values, PP: 0} and self.values[PP] < other.values[PP]
        return alike and self.most_rate / self.gpus >= other.most_rate / other.gpus

    def counts(self, spare: int, fleet: Json | None = None) -> tuple[int, int]:
        """Prefill and other replicas. Each side gets the spares, since the lost ones may all be of one."""
        own, cells = fleet or self.fleet or {}, (self.fleet or {})["cells"]
        return own["prefill"] and own["prefill"] * cells + spare, own["replicas"] * cells + spare


class Planner:
    def __init__(self, values: Mapping[str, Any], report: Reporter | None = None) -> None:
        """Raises `InputError`."""
        self._values = canonical(values)
        self._reporter = report or (lambda *_: None)
        link = {name: value for name, value in self._values.items() if name in LINK}
        of_replicas = {name: value for name, value in self._values.items() if name not in LINK}
        self._settings = settings = first_settings(of_replicas)
        if link and settings.serving == "combined":
            raise InputError(f"{flag_name(min(link))} does nothing with --serving combined. Leave one out.")
        self._link = {name: getattr(parse_settings("plan", link, allow_idle=True), name) for name in link}
        source = LoadSource(settings)
        needs_slos(source)
        workload = source.workload(None, settings.seed, None if settings.trace else 4000)
        if not (rate := Goal.of(settings).rate or (workload.rate if source.timed else None)):
            raise InputError("--request-rate is needed: say how many requests a second the fleet must serve.")
        if settings.num_prompts and not settings.trace:
            raise InputError(
                "--num-prompts only cuts a trace in `testbed plan`, which chooses its own runs. Leave it out."
            )
        if rate > MAX_PLANNED_RATE:
            raise InputError(
                f"--request-rate is at most {MAX_PLANNED_RATE:,} in `testbed plan`, and this load has {rate:g} "
                "requests/s. Plan for a share of it."
            )
        check_pauses(source, source.workload(rate, 0, 1000))
        # A fleet must cover a trace's peak wherever that is, so none of it is held back.
        self._trace = Holdout.of(settings, split=False)
        self._rate: float = rate
        self._tokens_each = float((workload.input_tokens + workload.output_tokens).mean())
        self._warnings: list[str] = []
        longest_request = int((workload.input_tokens + workload.output_tokens).max())
        self._layouts = layouts(of_replicas, longest_request, self._warnings)
        self._optimism = _OPTIMISM

    def run(self) -> Answer:
        settings = self._settings
        with (
            workers(_LAYOUTS_AT_ONCE, settings.ray_address) as pool,
            open_journal("plan", self._values, settings.replace(**self._link), pool) as journal,
        ):
            self._journal = journal
            sized = self._size(self._screen())
            found = [candidate for candidate in sized if "replicas" in (candidate.fleet or {})]
            ranked = self._confirm(found)
            if not ranked and any(map(self._is_too_large, found)):
                raise self._too_many_replicas()
            summary = self._summary(ranked) if ranked else self._nothing_feasible(sized)
            summary |= {
                "request_rate": self._rate,
                "spare": settings.spare,
                "layouts_screened": len(self._layouts),
                "layouts_sized": self._layouts_sized,
                "layouts_ruled_out": len(self._layouts) - self._layouts_sized,
                "trace": self._trace and self._trace.as_json(),
                "requests_run": journal.requests,
                "resumed_jobs": journal.resumed,
                "warnings": list(dict.fromkeys(self._warnings)),
                "study_dir": journal.folder and str(journal.folder),
            }
            summary = journal.finish(summary, summary["config"] and summary["config"] | {"request_rate": self._rate})
        return Answer(summary, journal.folder, store_error=journal.store_error)

    def _report(self, stage: str, done: int, total: int) -> None:
        self._reporter(stage, done, total)
        self._journal.note(stage, done, total)

    def _ask(self, job: Any, candidates: list[Candidate]) -> list[Json]:
        quiet = {"out": None, "ray_address": None}
        return self._journal.run(job, [SizingJob(own.values | quiet, self._rate, own.fleet) for own in candidates])

    def _cost(self, candidate: Candidate) -> float:
        return sum(candidate.counts(self._settings.spare)) * candidate.unit_cost

    def _is_too_large(self, candidate: Candidate) -> bool:
        return "replicas" in (candidate.fleet or {}) and sum(candidate.counts(self._settings.spare)) > MAX_REPLICAS

    def _too_many_replicas(self) -> InputError:
        return InputError(
            f"--request-rate {self._rate:g} needs more than {MAX_REPLICAS:,} replicas, which is the most in a fleet. "
            "Plan for a share of it."
        )

    def _least_cost(self, candidate: Candidate) -> float:
        replicas = math.ceil(self._rate / (self._optimism * candidate.most_rate)) if candidate.most_rate else 1
        return (replicas + self._settings.spare) * candidate.unit_cost

    def _order(self, candidate: Candidate) -> tuple[Any, ...]:
        """At one price, what is confirmed, keeps its weights and is simpler comes first."""
        fleet = candidate.fleet or {}
        return (
            round(self._cost(candidate), 9),
            candidate.is_quantised,
            bool(fleet["prefill"]),
            not fleet.get("confirmed"),
            candidate.gpus,
        )

    def _screen(self) -> list[Candidate]:
        self._report("Screening layouts", 0, len(self._layouts))
        results = self._ask(fleets.screen, [Candidate(values, 0, None, 0) for values in self._layouts])
        candidates = [
            Candidate(values, own["gpus"], own["usd_per_hour"], own["most_rate"])
            for values, own in zip(self._layouts, results, strict=True)
        ]
        if len({own.usd_per_hour is None for own in candidates}) > 1:
            raise InputError("--gpu-price is needed for a GPU from a file, to rank it beside others.")
        candidates = [own for own in candidates if not any(other.outdoes_pipeline(own) for other in candidates)]
        least_rate = self._rate / MAX_REPLICAS / _BURST_RATE_SLACK
        candidates = [candidate for candidate in candidates if not 0 < candidate.most_rate < least_rate]
        if not candidates:
            raise self._too_many_replicas()
        return sorted(candidates, key=lambda own: (self._least_cost(own), own.unit_cost / (own.most_rate or 1e-9)))

    def _size(self, waiting: list[Candidate]) -> list[Candidate]:
        """Goes on for as long as some layout might be cheaper than the best, or than the best that is not quantised."""
        sized: list[Candidate] = []
        batch = [waiting[0], *[own for own in waiting if own.is_quantised != waiting[0].is_quantised][:1]]
        while batch:
            self._report("Sizing fleets", len(sized), len(sized) + len(batch))
            for candidate, fleet in zip(batch, self._ask(fleets.size_combined, batch), strict=True):
                candidate.fleet = fleet | {"link": self._link}
                if candidate.most_rate:
                    self._optimism = max(self._optimism, _OPTIMISM * fleet.get("rate_each", 0) / candidate.most_rate)
            sized += batch
            found = [own for own in sized if "replicas" in (own.fleet or {}) and not self._is_too_large(own)]
            bars = {
                quantised: min(
                    (self._cost(own) for own in found if quantised or not own.is_quantised), default=math.inf
                )
                for quantised in (True, False)
            }
            batch = [own for own in waiting if own.fleet is None and self._least_cost(own) < bars[own.is_quantised]]
            batch = batch[: _LAYOUTS_AT_ONCE // 2 if len(found) else _LAYOUTS_AT_ONCE]
        self._layouts_sized = len(sized)
        if self._settings.serving == "combined":
            return sized
        # A fleet of one or two has nothing to gain by splitting.
        wanted = self._settings.serving == "disaggregated"
        bases = [own for own in sorted(found, key=self._order) if wanted or own.counts(0)[1] > 2][:1]
        split = [
            replace(own, fleet=fleet)
            for own, fleet in zip(bases, self._ask(fleets.size_disaggregated, bases), strict=True)
        ]
        return split if wanted and split else sized + split

    def _confirm(self, candidates: list[Candidate]) -> list[Candidate]:
        """Confirms the cheapest until the cheapest is a confirmed one, and then estimates each one's headroom."""
        candidates = [candidate for candidate in candidates if not self._is_too_large(candidate)]
        while candidates and not ((best := min(candidates, key=self._order)).fleet or {}).get("confirmed"):
            self._report("Confirming", 0, 2)
            (best.fleet,) = self._ask(fleets.confirm, [best])
            if "replicas" not in best.fleet or self._is_too_large(best):
                candidates = [own for own in candidates if own is not best]
        ranked = sorted(candidates, key=self._order)[:_MAX_SHOWN]
        self._report("Confirming", 1, 2)
        for candidate in ranked[:1]:
            candidate.fleet = self._untuned_if_as_good(candidate) | {"best": True}
        for candidate, estimate in zip(ranked, self._ask(fleets.estimate_headroom, ranked), strict=True):
            candidate.fleet = (candidate.fleet or {}) | estimate
        return ranked

    def _untuned_if_as_good(self, candidate: Candidate) -> Json:
        """The fleet at the default settings, if tuning gained no more than noise and saves no replica."""
        fleet = candidate.fleet or {}
        if not fleet.get("equally_good_defaults"):
            return fleet
        untuned = {key: value for key, value in fleet.items() if key not in ("too_few", "confirmed")}
        untuned["tuned"] = fleet["equally_good_defaults"]
        (result,) = self._ask(fleets.confirm, [replace(candidate, fleet=untuned)])
        return result if result.get("confirmed") else fleet

    def _fleet_settings(self, candidate: Candidate) -> Settings:
        settings = fleet_settings(candidate.values, candidate.fleet or {}, *candidate.counts(self._settings.spare))
        return LoadSource(settings).settings

    def _shown(self, candidate: Candidate) -> Json:
        fleet, settings = candidate.fleet or {}, self._fleet_settings(candidate)
        prefill, replicas = candidate.counts(self._settings.spare)
        usd = None if candidate.usd_per_hour is None else self._cost(candidate)
        always = (
            *(("gpu",) if "gpu" in candidate.values else ()),
            TP,
            PP,
            *DEFAULT_SEARCH,
            *(() if prefill else ("replicas",)),
        )
        return {
            "config": advised_config(settings, "sim", always),
            "device": SimBackend(settings).hardware["device"],
            "gpus": (prefill + replicas) * candidate.gpus,
            "replicas": prefill + replicas,
            "usd_per_hour": usd,
            "usd_per_million_tokens": usd and 1e6 * usd / (3600 * self._rate * self._tokens_each),
            "headroom": fleet["headroom"],
            "binds": fleet["binds"],
            "confirmed": fleet.get("confirmed", False),
        }

    def _summary(self, ranked: list[Candidate]) -> Json:
        best, shown = ranked[0], [self._shown(own) for own in ranked]
        fleet, settings = best.fleet or {}, self._fleet_settings(best)
        line, notes = vllm_advice(settings)
        self._warnings += fleet["summary"]["warnings"]
        if best.is_quantised and "quantization" not in self._values:
            self._warnings.append(
                "The cheapest fleet has FP8 weights, which change the model's answers. --quantization none rules "
                "that out."
            )
        if fleet["cells"] > 1:
            self._warnings.append(
                f"The fleet was simulated as one of {fleet['cells']} equal cells, so it may have up to that many "
                "replicas too many."
            )
        untuned: tuple[Json, Json] = best.values, fleet | {"tuned": {}, "prefill_tuned": {}}
        (baseline,) = self._journal.run(
            fleets.at_defaults, [SizingJob(untuned[0] | {"out": None, "ray_address": None}, self._rate, untuned[1])]
        )
        fewer = self._ask(fleets.one_fewer, [best] * (fleet["replicas"] > 1))
        defaults = LoadSource(fleet_settings(*untuned, *best.counts(self._settings.spare))).settings
        return shown[0] | {
            "feasible": True,
            "request_goodput": self._rate * fleet["good_share"],
            "baseline": {
                "config": advised_config(defaults, "sim"),
                "request_rate": self._rate,
                "request_goodput": self._rate * baseline["good_share"],
                "holds": baseline["holds"],
            },
            **{key: fleet[key] for key in ("checked_rate", "statistics")},
            "one_fewer": {key: own for key, own in fewer[0].items() if key != "sent"} if fewer else None,
            **{key: fleet["summary"][key] for key in ("price_assumed", "unvalidated")},
            "fleets": shown,
            "error_band": self._band(best, settings),
            "vllm_command": line,
            "vllm_notes": notes,
            "reason": None,
            "tightest": None,
        }

    def _band(self, best: Candidate, settings: Settings) -> Json | None:
        """The same kind of fleet, sized again with step times and TTFT at each end of the band."""
        if not (band := shipped_or_own_band(SimBackend(settings).pricing)):
            return None
        ends = [
            {"": steps, "ttft": ttft} for steps, ttft in zip(band["mean_tpot_ms"], band["mean_ttft_ms"], strict=True)
        ]
        values = best.values | {"out": None, "ray_address": None}
        results = self._journal.run(
            fleets.resize, [SizingJob(values, self._rate, best.fleet, factors) for factors in ends]
        )
        own = sum(best.counts(self._settings.spare))
        sides: Json = {}
        for name, pick, factors, result in zip(("fast", "slow"), (min, max), ends, results, strict=True):
            replicas = result["replicas"] and pick(own, sum(best.counts(self._settings.spare, result)))
            usd = replicas and best.usd_per_hour and replicas * best.usd_per_hour
            sides[name] = {
                "step_time_factor": factors[""],
                "ttft_factor": factors["ttft"],
                "gpus": replicas and replicas * best.gpus,
                "usd_per_hour": usd,
            }
        return sides

    def _nothing_feasible(self, sized: list[Candidate]) -> Json:
        nearest = min((own.fleet or {} for own in sized), key=lambda fleet: fleet.get("violation", math.inf))
        nothing = dict.fromkeys(("config", "gpus", "request_goodput", "error_band", "vllm_command"))
        baseline = dict.fromkeys(("config", "request_rate", "request_goodput"))
        return nothing | {
            "feasible": False,
            "baseline": baseline,
            "fleets": [],
            "reason": nearest["reason"],
            "tightest": nearest.get("tightest"),
        }
