"""One plan from start to end, in the steps of docs/guides/tuning.md: search, and then advise."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from testbed.config.axes import split_axes
from testbed.config.groups.cluster import MAX_REPLICAS
from testbed.config.settings import Settings, canonical, flag_name, parse_settings
from testbed.errors import InputError
from testbed.results.report.text import progress_line
from testbed.studies.planning import ranking, sizing
from testbed.studies.planning.advisor import PlanAdvisor
from testbed.studies.planning.candidates import Candidate
from testbed.studies.planning.fleet_search import FleetSearch
from testbed.studies.planning.fleets import SizedFleet, unchecked
from testbed.studies.planning.gpu_stock import layouts_in_stock
from testbed.studies.planning.layouts import LINK_SETTINGS, first_settings, layouts
from testbed.studies.planning.levers import MTP, TIER, Levers, without_open_mtp
from testbed.studies.planning.parallel_sizes import Refusal
from testbed.studies.planning.scope import PlanScope
from testbed.studies.planning.search_record import SearchRecord
from testbed.studies.planning.shortage import advise_beyond_stock
from testbed.studies.planning.summary import PlanAdvice, PlanSummary
from testbed.studies.runs import Reporter
from testbed.studies.search.answer import Answer
from testbed.studies.search.bracket import COLLAPSE_WARNING
from testbed.studies.search.checks import check_pauses, require_slos
from testbed.studies.search.journal import open_journal
from testbed.studies.search.workers import workers
from testbed.studies.tuning.goal import Goal
from testbed.studies.tuning.holdout import Holdout, trace_coverage
from testbed.studies.tuning.space import Values
from testbed.workload.source import LoadSource

MAX_PLANNED_RATE = 1_000_000
_LAYOUTS_AT_ONCE = 4
# The lengths of a synthetic load are taken from this many of its requests.
_SAMPLE_REQUESTS = 4000


class Planner:
    """Finds the cheapest fleets that serve a rate."""

    def __init__(self, values: Mapping[str, Any], report: Reporter | None = None) -> None:
        """Checks all input, and lists the layouts, before anything runs. Raises `InputError`."""
        self._values = canonical(values)
        self._reporter = report
        self._scope = PlanScope(self._values)
        replica_values = {name: value for name, value in self._scope.values.items() if name not in LINK_SETTINGS}
        replica_values, mtp = without_open_mtp(replica_values)
        self._settings = settings = first_settings(replica_values)
        # The settings that tell this study from others, and that no layout starts with.
        self._set_aside: Values = {MTP: mtp} if mtp else {}
        self._link = _link_values(self._values, settings)

        source = LoadSource(settings)
        require_slos(source)
        workload = source.workload(None, settings.seed, None if settings.trace else _SAMPLE_REQUESTS)
        self._rate = _planned_rate(settings, workload.rate if source.timed else None)
        check_pauses(source, self._rate)
        # A fleet must cover a trace's peak wherever that is, so none of it is held back.
        self._trace = trace_coverage(Holdout.of(settings, split=False))
        request_tokens = workload.input_tokens + workload.output_tokens
        self._tokens_per_request = float(request_tokens.mean())

        self._warnings = list(settings.deployment_warnings)
        longest_request = max(int(request_tokens.max()), self._scope.longest_request)
        self._levers = Levers.of(replica_values, settings, mtp)
        _, axes = split_axes(replica_values)
        self._record = SearchRecord([name for name, _ in axes], lambda line: self._journal.write_log(line))
        self._layouts = self._list_layouts(replica_values, longest_request)
        self._levers.check_mtp(self._layouts)
        self._levers.explain_layouts(replica_values, settings)

    def run(self) -> Answer[PlanSummary]:
        """Runs the plan, or resumes it, and stores it. Raises `InputError`."""
        settings = self._settings
        study_settings = settings.replace(**self._link, **self._set_aside, **self._scope.given)
        with (
            workers(_LAYOUTS_AT_ONCE, settings.ray_address) as pool,
            open_journal("plan", self._values, study_settings, pool) as journal,
        ):
            self._journal = journal
            search = self._new_search(self._levers, self._record)
            best = search.run(self._layouts)
            unaltered = search.best(unaltered_only=True)
            ranked = []
            if best:
                if not best.layout.alters_output:
                    unaltered = best
                best.sizing = self._untuned_if_as_good(best)
                ranked = ranking.shown(ranking.usable(search.candidates), best, unaltered)
                self._report("Finding headroom", 0, len(ranked))
                self._find_advised_headroom(search, best)
                search.find_headroom(ranked)
            advice = self._scope.completed(self._advise(ranked, unaltered, search.candidates), ranked, journal)
            summary: PlanSummary = {
                **advice,
                "spare": settings.spare,
                **self._record.account(self._levers),
                **journal.log(self._warnings),
            }
            journal.write_log("Finished")
            summary = journal.finish(summary)
        return Answer(summary, journal.folder, store_error=journal.store_error)

    def _list_layouts(self, values: Values, longest_request: int) -> list[Values]:
        """Returns the layouts to screen, and records the others. Raises `InputError`."""
        refusals: list[Refusal] = []
        fitting = layouts(values, longest_request, self._warnings, refusals)
        in_stock = layouts_in_stock(fitting, self._settings.spare, self._warnings)
        for refusal in refusals:
            self._record.layout(refusal.values, "refused", str(refusal.error))
        for layout in fitting:
            if layout not in in_stock:
                self._record.layout(layout, "not_tried", "It is too large for --max-gpus.")
        return in_stock

    def _new_search(self, levers: Levers, record: SearchRecord) -> FleetSearch:
        return FleetSearch(self._journal, self._settings, self._rate, self._link, levers, record, self._report)

    def _find_advised_headroom(self, search: FleetSearch, best: Candidate) -> None:
        """Gives the advised fleet its headroom precisely, and on the whole of a trace."""
        if not best.fleet.get("stretch"):
            search.find_headroom([best], precisely=True)
            return
        job = best.job(self._rate)._replace(fleet=best.fleet | {"stretch": None})
        (result,) = self._journal.run(sizing.bracket_capacity, [job])
        fleet: SizedFleet = {**best.fleet, **result}
        best.sizing = fleet

    def _untuned_if_as_good(self, candidate: Candidate) -> SizedFleet:
        """Returns the fleet at the default settings, if tuning gained no more than noise and saves no replica."""
        defaults = candidate.fleet["equally_good_defaults"]
        if not defaults:
            return candidate.fleet
        untuned = replace(candidate, sizing=unchecked(candidate.fleet) | {"tuned": defaults})
        (untuned.sizing,) = self._journal.run(sizing.confirm, [untuned.job(self._rate)])
        if untuned.has_fleet and untuned.is_confirmed:
            return untuned.fleet
        return candidate.fleet

    def _advise(self, ranked: list[Candidate], unaltered: Candidate | None, candidates: list[Candidate]) -> PlanAdvice:
        """Step 6: describes the ranking and what the advice depends on, or says why there is no fleet."""
        advisor = PlanAdvisor(
            self._journal, self._rate, self._tokens_per_request, self._trace, self._settings.model_error
        )
        if ranked:
            self._warn_about(ranked[0])
            self._report("Sizing for other SLOs and the model's error", 0, 1)
            return advisor.advise(ranked, unaltered)
        if any(candidate.is_over_stock for candidate in candidates):
            return advise_beyond_stock(advisor, candidates)
        if not candidates or any(candidate.is_too_large for candidate in candidates):
            raise self._too_many_replicas()
        near = {candidate.layout: None for candidate in candidates if advisor.may_hold_if_exact(candidate)}
        return advisor.nothing_feasible(candidates, self._cheapest_if_exact([layout.values for layout in near]))

    def _cheapest_if_exact(self, layouts: list[Values]) -> Candidate | None:
        """Takes steps 1 to 5 again by the exact model, for layouts that its error may have ruled out."""
        if not layouts:
            return None
        search = self._new_search(Levers.all_closed(), SearchRecord([], self._journal.write_log))
        return search.run([values | {"model_error": 0} for values in layouts])

    def _warn_about(self, best: Candidate) -> None:
        self._warnings += best.fleet["summary"]["warnings"]
        if best.fleet.get("caches_collapse"):
            self._warnings.append(COLLAPSE_WARNING)
        if self._levers.is_open(TIER) and TIER in best.layout.values:
            self._warnings.append(
                "The price leaves out the KV tier's host memory. --kv-tier none plans without a tier."
            )
        if best.fleet["cells"] > 1:
            self._warnings.append(
                f"The fleet was simulated as one of {best.fleet['cells']} equal cells, so it may have up to that many "
                "replicas too many."
            )

    def _too_many_replicas(self) -> InputError:
        return InputError(
            f"--request-rate {self._rate:g} needs more than {MAX_REPLICAS:,} replicas, which is the most in a fleet. "
            "Plan for a share of it."
        )

    def _report(self, stage: str, done: int, total: int) -> None:
        if self._reporter:
            self._reporter(stage, done, total)
        self._journal.write_progress(stage, done, total)
        self._journal.write_log(progress_line(stage, done, total))


def _link_values(values: Values, settings: Settings) -> Values:
    """Returns the parsed settings of a disaggregated fleet's link. Raises `InputError`."""
    given = {name: value for name, value in values.items() if name in LINK_SETTINGS}
    if not given:
        return {}
    if settings.serving == "combined":
        raise InputError(f"{flag_name(min(given))} does nothing with --serving combined. Leave one out.")
    parsed = parse_settings("plan", given, allow_idle=True)
    return {name: getattr(parsed, name) for name in given}


def _planned_rate(settings: Settings, trace_rate: float | None) -> float:
    """Returns `--request-rate`, or else the rate of a trace with arrival times. Raises `InputError`."""
    rate = Goal.of(settings).rate or trace_rate
    if not rate:
        raise InputError("--request-rate is needed: say how many requests a second the fleet must serve.")
    if settings.num_prompts and not settings.trace:
        raise InputError("--num-prompts only cuts a trace in `testbed plan`, which chooses its own runs. Leave it out.")
    if rate > MAX_PLANNED_RATE:
        raise InputError(
            f"--request-rate is at most {MAX_PLANNED_RATE:,} in `testbed plan`, and this load has {rate:g} "
            "requests/s. Plan for a share of it."
        )
    return rate
