"""Steps 1 to 5 of a plan: finds the fleet to advise, and the best one that leaves the model's output alone.

It is greedy. Layouts are sized for as long as a bound lets one win, and the other levers are tried on the best fleets.
"""

import math
from dataclasses import replace

from testbed.config.settings import Settings
from testbed.results.report.text import count_text, number
from testbed.studies.planning import ranking, sizing, splitting
from testbed.studies.planning.candidates import Candidate, ScreenedLayout, sizing_job
from testbed.studies.planning.fleets import SizedFleet, SizingFailure, SizingJob, unchecked
from testbed.studies.planning.levers import MTP, ROUTER, SERVING, TIER, Levers, output_changes, refusal_of
from testbed.studies.planning.parallel_sizes import PP, gpus_of, ranks_of, sizes_of
from testbed.studies.planning.router_lever import for_two_pools
from testbed.studies.planning.screening import Screener
from testbed.studies.planning.search_record import Progress, SearchRecord
from testbed.studies.planning.summary import Outcome
from testbed.studies.search.journal import Journal
from testbed.studies.tuning.space import Values

# A tuned replica in a steady state may beat its rate on a burst of requests: by as much as any other has been seen
# to, and this much more.
_OPTIMISM = 1.04
# A lever is turned on for at least this factor in capacity.
_MIN_LEVER_GAIN = 1.04


class FleetSearch:
    """One search of some layouts. `candidates` holds every fleet that it has sized."""

    def __init__(
        self,
        journal: Journal,
        settings: Settings,
        rate: float,
        link: Values,
        levers: Levers,
        record: SearchRecord,
        progress: Progress,
    ) -> None:
        self._journal = journal
        self._settings = settings
        self._rate = rate
        self._link = link
        self._levers = levers
        self._record = record
        self._progress = progress
        self._screener = Screener(journal, rate, levers, record)
        self._optimism = _OPTIMISM
        # The router, tier and drafts that layouts are sized with.
        self._choices = levers.first_choices()
        self._waiting: list[ScreenedLayout] = []
        # For some of those, the most engines that a run has shown to be too few, and how that run failed.
        self._too_few: dict[ScreenedLayout, SizingFailure] = {}
        self._combined: list[Candidate] = []
        self._split: list[Candidate] = []
        self._changes_tried: list[tuple[Candidate, Values]] = []
        self._has_tried_levers = False

    @property
    def candidates(self) -> list[Candidate]:
        """The candidates that `--serving` allows, or the combined ones if none could be split."""
        if self._settings.serving == "disaggregated" and self._split:
            return self._split
        return self._combined + self._split

    def run(self, layouts: list[Values]) -> Candidate | None:
        """Returns the fleet to advise, or None. It and the best unaltered one are confirmed. Raises `InputError`."""
        # Pipelines and engines of many ranks are slow to simulate, so they go last.
        quick = [values for values in layouts if ranks_of(values) == 1 and values[PP] == 1]
        self._size_layouts(quick)
        self._size_layouts([values for values in layouts if values not in quick and self._may_win_alone(values)])
        for unaltered_only in (False, True):
            if best := self._best_of(self._combined, unaltered_only):
                self._try_changes(best, [{TIER: "host"}] if self._levers.is_open(TIER) else [])
        self._disaggregate()
        while unconfirmed := self._unconfirmed_best():
            self._progress("Confirming", 0, len(unconfirmed))
            results = self._journal.run(sizing.confirm, [each.job(self._rate) for each in unconfirmed])
            for candidate, result in zip(unconfirmed, results, strict=True):
                candidate.sizing = result
            # A fleet that has grown may have lost to a layout that it had ruled out.
            self._size_contenders()
        self._record_bounded_out()
        return self.best()

    def best(self, unaltered_only: bool = False) -> Candidate | None:
        return self._best_of(self.candidates, unaltered_only)

    def find_headroom(self, candidates: list[Candidate], precisely: bool = False) -> None:
        """Gives each fleet its headroom, unless it has it."""
        key = "held_rate" if precisely else "headroom"
        missing = [candidate for candidate in candidates if key not in candidate.fleet]
        function = sizing.bracket_capacity if precisely else sizing.estimate_headroom
        results = self._journal.run(function, [candidate.job(self._rate) for candidate in missing])
        for candidate, result in zip(missing, results, strict=True):
            fleet: SizedFleet = {**candidate.fleet, **result}
            candidate.sizing = fleet

    def _best_of(self, candidates: list[Candidate], unaltered_only: bool) -> Candidate | None:
        """Returns the fleet with the most headroom among those of about the lowest price."""
        alike = ranking.cheapest_alike(ranking.usable(candidates, unaltered_only))
        if len(alike) > 1:
            self.find_headroom(alike, precisely=True)
        return ranking.roomiest(alike) if alike else None

    def _rivals(self, alters_output: bool) -> list[Candidate]:
        """Returns the fleets that a layout must beat, the cheapest first. One that alters nothing has fewer."""
        fleets = self._combined if self._settings.serving == "disaggregated" else self.candidates
        return ranking.usable(fleets, unaltered_only=not alters_output)

    def _may_win_alone(self, values: Values) -> bool:
        """Whether one engine of a layout costs no more than about the cheapest fleet."""
        # This is not asked again, so a fleet that may yet outgrow --max-gpus rules nothing out.
        rivals = [rival for rival in self._rivals(bool(output_changes(values))) if not rival.is_near_stock]
        same_gpu = [layout for layout in self._screener.kept if layout.values.get("gpu") == values.get("gpu")]
        if not (rivals and same_gpu):
            return True
        if gpus_of(values) * same_gpu[0].cost / same_gpu[0].gpus <= ranking.PRICE_TIE * rivals[0].cost:
            return True
        self._record.layout(values, "not_tried", "One such engine costs more than a whole fleet of another layout.")
        return False

    def _size_layouts(self, layouts: list[Values]) -> None:
        if layouts:
            self._progress("Screening layouts", 0, len(layouts))
            self._waiting += self._screener.screen(layouts)
            self._size_contenders()

    def _size_contenders(self) -> None:
        """Step 2: sizes layouts, the most promising first, for as long as one might win."""
        while contenders := sorted(filter(self._may_win, self._waiting), key=self._promise):
            # The first is tuned alone, since the rest start from its settings and levers.
            batch = contenders[:1]
            if self._combined:
                batch += [layout for layout in contenders if layout.alters_output != batch[0].alters_output][:1]
            self._progress("Sizing fleets", len(self._combined), len(self._combined) + len(batch))
            self._size_batch(batch)
            if not self._has_tried_levers and (first := self._best_of(self._combined, unaltered_only=False)):
                self._has_tried_levers = True
                self._choices |= self._try_changes(first, self._levers.other_choices())

    def _min_replicas(self, layout: ScreenedLayout) -> int:
        by_burst = math.ceil(self._rate / (self._optimism * layout.max_rate)) if layout.max_rate else 1
        if layout in self._too_few:
            return max(by_burst, self._too_few[layout]["too_few_engines"] + 1)
        return by_burst

    def _max_replicas(self, layout: ScreenedLayout, rival: Candidate) -> int:
        """Returns the most replicas, without spares, that cost about as much as a rival or less."""
        return math.floor(ranking.PRICE_TIE * rival.cost / layout.cost) - self._settings.spare

    def _min_cost(self, layout: ScreenedLayout) -> float:
        """Returns the least that a fleet of this layout could cost."""
        return (self._min_replicas(layout) + self._settings.spare) * layout.cost

    def _promise(self, layout: ScreenedLayout) -> tuple[float, float]:
        """Sorts the likely cheapest first. A fleet's hits lie between those of one replica and those of the bound."""
        likely_rate = math.sqrt(layout.burst_rate * layout.max_rate) or math.inf
        replicas = max(1, math.ceil(self._rate / (self._optimism * likely_rate)))
        return (replicas + self._settings.spare) * layout.cost, layout.cost / likely_rate

    def _may_win(self, layout: ScreenedLayout) -> bool:
        """Whether a layout might cost less than its rivals, or about as much with more headroom."""
        rivals = self._rivals(layout.alters_output)
        if not rivals or self._min_cost(layout) < rivals[0].cost:
            return True
        replicas = self._max_replicas(layout, rivals[0])
        if replicas < self._min_replicas(layout):
            return False
        capacity = max(rival.likely_capacity(self._rate) for rival in ranking.cheapest_alike(rivals))
        return replicas * self._optimism * layout.max_rate > ranking.CAPACITY_NOISE * capacity

    def _size_batch(self, batch: list[ScreenedLayout]) -> None:
        with_levers = [replace(layout, values=self._with_choices(layout.values)) for layout in batch]
        results = self._journal.run(sizing.size_combined, [self._sizing_job(layout) for layout in with_levers])
        for screened, layout, result in zip(batch, with_levers, results, strict=True):
            if "too_few_engines" in result:
                # It keeps waiting, since its rival may yet grow.
                self._too_few[screened] = result
                self._record.layout(screened.values, "too_few", self._too_few_reason(screened), sized_as=layout.values)
                continue
            self._waiting.remove(screened)
            candidate = Candidate(layout, result, self._settings.spare)
            self._combined.append(candidate)
            self._record.layout(screened.values, *_verdict(candidate), sized_as=layout.values)
            if candidate.has_fleet:
                candidate.fleet["link"] = self._link
                if layout.max_rate:
                    self._optimism = max(self._optimism, _OPTIMISM * candidate.fleet["rate_each"] / layout.max_rate)

    def _with_choices(self, values: Values) -> Values:
        """Returns a layout with those of the levers chosen so far that it can take."""
        for name, choice in self._choices.items():
            changed = self._levers.applied(values, {name: choice})
            if refusal := refusal_of(changed):
                self._record.change(changed, "refused", refusal)
            else:
                values = changed
        return values

    def _sizing_job(self, layout: ScreenedLayout) -> SizingJob:
        """Returns a layout's job, which starts from the nearest like layout that has a fleet."""
        job = sizing_job(layout.values, self._rate)._replace(cached_share=self._levers.reusable_share)
        alike = [each for each in self._combined if each.has_fleet and each.layout.is_like(layout)]
        if not alike:
            return job
        ratios = [layout.max_rate / each.layout.max_rate for each in alike]
        ratio, nearest = min(zip(ratios, alike, strict=True), key=lambda pair: abs(math.log(pair[0])))
        like = unchecked(nearest.fleet)
        like["rate_each"] *= ratio
        like["replicas"] = math.ceil(like["replicas"] / ratio)
        job = job._replace(fleet=like)
        rivals = self._rivals(layout.alters_output)
        # Each GPU and engine gets a fleet to show, and data-parallel attention may win only once it is split.
        if ranks_of(layout.values) > 1 or not any(rival.layout.is_like(layout) for rival in rivals):
            return job
        return job._replace(max_engines=self._max_replicas(layout, rivals[0]))

    def _try_changes(self, candidate: Candidate, changes: list[Values]) -> Values:
        """Step 3: makes each change to a fleet that gains, or turns a lever off at no loss. Returns those it made."""
        made: Values = {}
        for change in changes:
            values = self._levers.applied(candidate.layout.values, change)
            if values == candidate.layout.values or (candidate, change) in self._changes_tried:
                continue
            self._changes_tried.append((candidate, change))
            if self._try_change(candidate, values, turns_off=None in change.values()):
                made |= change
        return made

    def _try_change(self, candidate: Candidate, values: Values, turns_off: bool) -> bool:
        self._progress("Trying routers, tiers and drafts", len(self._changes_tried) - 1, len(self._changes_tried))
        split = _prefill_sizes(candidate)
        if refusal := refusal_of(values):
            self._record.change(values, "refused", refusal, split=split)
            return False
        self.find_headroom([candidate], precisely=True)
        fleet = candidate.fleet
        bar = max(fleet["failed_rate"], _MIN_LEVER_GAIN * self._rate * fleet["capacity_factor"])
        if turns_off:
            bar = max(fleet["held_rate"], self._rate * min(1, fleet["capacity_factor"]))
        # No rate at all may hold on a trace's busiest stretch.
        bar = bar or self._rate
        adds_tier = TIER in values and TIER not in candidate.layout.values
        job = sizing_job(values, self._rate, unchecked(fleet))._replace(must_hold_at=bar, adds_tier=adds_tier)
        # A lever may be needed for only some part of a trace.
        job = job._replace(needs_whole_trace=turns_off)
        (result,) = self._journal.run(sizing.size_if_as_good, [job])
        changed = replace(candidate, layout=replace(candidate.layout, values=values), sizing=result)
        if not changed.has_fleet:
            gpus = count_text(candidate.gpus_of(candidate.counts), "GPU")
            reason = f"The same {gpus} would have to hold at {number(bar)} requests/s, and did not."
            if "is_unused" in changed.failure:
                reason = changed.failure["reason"]
            self._record.change(values, "no_gain", reason, split=split)
            return False
        self._record.change(values, *_verdict(changed), split=split)
        candidate.layout = changed.layout
        candidate.sizing = result
        return True

    def _unconfirmed_best(self) -> list[Candidate]:
        """Returns the best fleet and the best unaltered one, unless confirmed, less the levers that they can spare."""
        changes: list[Values] = [{name: None} for name in (TIER, ROUTER, MTP) if self._levers.is_open(name)]
        for unaltered_only in (True, False):
            while (best := self.best(unaltered_only)) and self._try_changes(best, changes):
                continue
        leaders = [self.best()]
        # An advised fleet that alters nothing is both.
        if leaders[0] and leaders[0].layout.alters_output:
            leaders.append(self.best(unaltered_only=True))
        return [each for each in leaders if each and not each.is_confirmed]

    def _disaggregate(self) -> None:
        """Step 4: splits the best fleet. The best unaltered one follows, unless that gained nothing."""
        if self._settings.serving == "combined":
            return
        is_required = self._settings.serving == "disaggregated"
        # A fleet that is over --max-gpus may fit once it is split.
        fleets = ranking.usable(self._combined) or [each for each in self._combined if each.is_over_stock]
        if not fleets:
            return
        best = self._best_of(self._combined, unaltered_only=False) or min(fleets, key=Candidate.sort_key)
        # Data-parallel attention gains most once prompts no longer hold up its ranks.
        bases = list(dict.fromkeys([best, *[each for each in fleets if ranks_of(each.layout.values) > 1][:1]]))
        self._split_each(bases, is_required)
        unaltered = self._best_of(self._combined, unaltered_only=True)
        if unaltered is None or unaltered in bases:
            return
        if is_required or any(each.cost <= ranking.PRICE_TIE * best.cost for each in ranking.usable(self._split)):
            self._split_each([unaltered], is_required)
        else:
            reason = "Splitting did not pay for the best fleet."
            self._record.change(unaltered.layout.values, "not_tried", reason, split={})

    def _split_each(self, bases: list[Candidate], is_required: bool) -> None:
        splits = []
        for base in bases:
            if is_required or base.fleet["replicas"] * base.fleet["cells"] > 2:
                self._progress("Disaggregating", len(self._split), len(self._split) + 1)
                if self._levers.is_open(ROUTER):
                    base = replace(base, layout=replace(base.layout, values=for_two_pools(base.layout.values)))
                splits += splitting.splits_of(base, self._screener.kept, self._journal, self._rate)
            else:
                self._levers.leave_out("a fleet of one or two engines gains nothing by it", SERVING)
        jobs = [split.job(self._rate) for split in splits]
        if not is_required:
            jobs = [splitting.at_about_the_same_price(job) for job in jobs]
        for split, result in zip(splits, self._journal.run(splitting.size_disaggregated, jobs), strict=True):
            sized = replace(split, sizing=result)
            self._split.append(sized)
            sizes = _prefill_sizes(sized) or split.fleet.get("prefill_sizes", {})
            self._record.change(sized.layout.values, *_verdict(sized), split=sizes)

    def _too_few_reason(self, layout: ScreenedLayout) -> str:
        failure = self._too_few[layout]
        gpus = count_text(failure["too_few_engines"] * layout.gpus, "GPU")
        return f"It failed on {gpus}, and more would cost more than {_rival_text(layout)}. {failure['reason']}"

    def _record_bounded_out(self) -> None:
        for layout in self._waiting:
            if layout in self._too_few and self._min_replicas(layout) == self._too_few[layout]["too_few_engines"] + 1:
                continue
            gpus = (self._min_replicas(layout) + self._settings.spare) * layout.gpus
            rivals = self._rivals(layout.alters_output)
            rival = _rival_text(layout)
            verdict = f"cost more than {rival}"
            if rivals and self._min_cost(layout) <= ranking.PRICE_TIE * rivals[0].cost:
                verdict = f"have no more headroom than {rival}, at about its price"
            reason = (
                f"One engine served at most {number(layout.max_rate)} requests/s of a burst, so a fleet has at least "
                f"{count_text(gpus, 'GPU')}. It would {verdict}."
            )
            self._record.layout(layout.values, "bounded_out", reason)


def _rival_text(layout: ScreenedLayout) -> str:
    return "the best fleet" if layout.alters_output else "the best fleet with unaltered output"


def _prefill_sizes(candidate: Candidate) -> Values | None:
    """Returns the parallel sizes of a fleet's prefill side, or None if it has none."""
    if not (candidate.has_fleet and candidate.fleet["prefill"]):
        return None
    return candidate.fleet.get("prefill_sizes") or sizes_of(candidate.layout.values)


def _verdict(candidate: Candidate) -> tuple[Outcome, str, int | None]:
    """Returns what became of a candidate, in words too, and its GPUs."""
    if candidate.has_fleet:
        gpus = candidate.gpus_of(candidate.counts)
        return "sized", f"It needs {count_text(gpus, 'GPU')} on short runs.", gpus
    failure = candidate.failure
    return "refused" if failure.get("is_refused") else "no_fleet", failure["reason"], None
