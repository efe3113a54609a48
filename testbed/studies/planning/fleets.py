"""A fleet of one kind of replica: how it is described between jobs, and how it is simulated at any size."""

import math
from collections.abc import Callable
from typing import NamedTuple, NotRequired, TypedDict, cast, final

from testbed.config.engines.registry import engine_profile
from testbed.config.settings import Settings, parse_settings
from testbed.results.run_summary import RunSummary
from testbed.studies.backends.model_error import ModelError, known_error
from testbed.studies.planning.parallel_sizes import ranks_of
from testbed.studies.planning.shared_prefixes import lead_in_of
from testbed.studies.planning.stretch import StretchLoad, breaks_whole_trace
from testbed.studies.planning.summary import OneFewer, Stretch
from testbed.studies.search.answer import SloStatistics
from testbed.studies.search.bracket import COLLAPSE_MARGIN
from testbed.studies.search.probe import Probe, ProbeResult
from testbed.studies.tuning.holdout import Selection
from testbed.studies.tuning.jobs import ErrorSide
from testbed.studies.tuning.space import Values, without_search

# One run can be lucky, so by the exact model a fleet is sized for this much more than it is asked to serve.
_SIZING_MARGIN = 1.02
# A guess at a count is seldom right to one part in this many.
_FIRST_STEP_DIVISOR = 16


@final
class SizedFleet(TypedDict):
    """A fleet that serves the rate. Each job passes it on with what it has found."""

    # A large fleet is simulated as one of several equal cells. The two counts are of one cell.
    # They count engines, each of which may have several replicas as its data-parallel attention ranks.
    cells: int
    # 0 unless it is disaggregated. `replicas` are then the ones that decode.
    prefill: int
    replicas: int
    # The tuned values of a replica, and the defaults if those were within noise of them.
    tuned: Values
    equally_good_defaults: Values | None
    prefill_tuned: NotRequired[Values]
    # The parallel sizes of a prefill side that has its own.
    prefill_sizes: NotRequired[Values]
    # The settings of the link between the two sides.
    link: NotRequired[Values]
    # The capacity of one replica.
    rate_each: float
    # Whether one replica's prefix cache collapses just above that.
    caches_collapse: NotRequired[bool]
    # The length of the runs that tuned it, and the longest request that it takes.
    tuning_requests: int
    max_model_len: int
    # That of the job that sized it.
    cached_share: NotRequired[float]
    # The length of its runs, and the part of a trace that they take.
    requests: int
    selection: Selection
    # The part of that which short runs take, if it has arrival times and is long.
    stretch: NotRequired[Stretch | None]
    # The requests that the last job sent.
    sent: int
    # From `confirm`: a count of `replicas` that failed, or else the run that held.
    too_few: NotRequired[int]
    # Only under an error of the cost model, where its rate is all but the fleet's own: the run that was too few.
    one_fewer: NotRequired[OneFewer]
    confirmed: NotRequired[bool]
    checked_rate: NotRequired[float]
    good_share: NotRequired[float]
    statistics: NotRequired[SloStatistics]
    summary: NotRequired[RunSummary]
    # From `estimate_headroom` or `bracket_capacity`.
    headroom: NotRequired[float]
    binds: NotRequired[str]
    # Its capacity on short runs as a multiple of the rate. On a trace's busiest stretch that may be under 1.
    capacity_factor: NotRequired[float]
    # From `bracket_capacity`: two near rates of the whole fleet, at which a run held and failed.
    held_rate: NotRequired[float]
    failed_rate: NotRequired[float]


_HEADROOM_KEYS = ("headroom", "binds", "capacity_factor", "held_rate", "failed_rate")
_CONFIRMATION_KEYS = ("too_few", "one_fewer", "confirmed", "checked_rate", "good_share", "statistics", "summary")


def without_headroom(fleet: SizedFleet) -> SizedFleet:
    return cast(SizedFleet, {key: value for key, value in fleet.items() if key not in _HEADROOM_KEYS})


def unchecked(fleet: SizedFleet) -> SizedFleet:
    """Returns a fleet as it was sized, without the findings that a change to it would outdate."""
    sized = without_headroom(fleet)
    return cast(SizedFleet, {key: value for key, value in sized.items() if key not in _CONFIRMATION_KEYS})


@final
class SizingFailure(TypedDict):
    """Why no fleet of a layout serves the rate."""

    reason: str
    tightest: NotRequired[SloStatistics | None]
    # How far it was from holding. The nearest failure explains a plan that finds no fleet.
    violation: NotRequired[float]
    # Set if the engine cannot start it.
    is_refused: NotRequired[bool]
    # Set if it held without using the lever that was tried.
    is_unused: NotRequired[bool]
    # Set if only the job's `max_engines` were tried. More may hold.
    too_few_engines: NotRequired[int]
    sent: int


class SizingJob(NamedTuple):
    """The input of every job of a plan. A journal hashes the fields in this order."""

    # A layout's values.
    values: Values
    rate: float
    # What an earlier job found.
    fleet: SizedFleet | None = None
    # The side of the cost model's error to run under, unless it is the one that the plan advises for.
    other_side: ErrorSide | None = None
    # The share of prompt tokens that a fleet's caches could hold between them.
    cached_share: float = 0
    # For `size_if_as_good`: a rate of the whole fleet.
    must_hold_at: float = 0
    # For the same: whether the change is a KV tier, which must then be used.
    adds_tier: bool = False
    # Unless it is 0, sizing gives up if so many engines of this layout, or their GPUs, are too few for the whole fleet.
    max_engines: int = 0
    # Whether a size that holds on a trace's busiest stretch must hold on the whole too, since nothing will confirm it.
    needs_whole_trace: bool = False

    @property
    def error_side(self) -> ErrorSide:
        return self.other_side or ErrorSide(self.values.get("model_error"))

    def probe(self, settings: Settings) -> Probe:
        """Returns a probe of some settings, under their own error on this job's side."""
        probe = Probe("sim", settings, lead_in=lead_in_of(settings))
        side = self.error_side
        return probe.under(known_error(probe.backend, side.share, fast=side.fast))


class ReplicaCounts(NamedTuple):
    # Each counts engines. Without `prefill` ones, the others are combined ones.
    prefill: int
    replicas: int

    @property
    def total(self) -> int:
        return self.prefill + self.replicas


def fleet_settings(values: Values, fleet: SizedFleet, counts: ReplicaCounts) -> Settings:
    """Returns the settings of a layout's tuned fleet, at any size."""
    settings = without_search(parse_settings("plan", values))
    replicas = counts.replicas * ranks_of(values)
    if not counts.prefill:
        return with_tuned(settings, fleet["tuned"]).replace(replicas=replicas)
    sizes = fleet.get("prefill_sizes", {})
    prefill = _for_one_side(settings, fleet["prefill_tuned"])
    decode = _for_one_side(settings, fleet["tuned"])
    # What the prefill side's tuning left open must not come from the decode side's.
    shared = {name: value for name, value in decode.items() if name in prefill}
    decode_only = {name: value for name, value in decode.items() if name not in prefill}
    return with_tuned(settings, shared).replace(
        replicas=1,
        prefill_replicas=counts.prefill * ranks_of(values | sizes),
        decode_replicas=replicas,
        prefill_config=sizes | prefill or None,
        decode_config=decode_only or None,
        **fleet.get("link", {}),
    )


def _for_one_side(settings: Settings, tuned: Values) -> Values:
    """Returns the tuned values without those that do nothing once prefill and decode are apart."""
    ruled_out_by = engine_profile(settings).search.ruled_out_by
    return {name: value for name, value in tuned.items() if "prefill_replicas" not in ruled_out_by.get(name, ())}


def with_tuned(settings: Settings, tuned: Values) -> Settings:
    """Returns the settings with a trial's values, in which a name with a dot is a policy's parameter."""
    parameters = {name: value for name, value in tuned.items() if "." in name}
    settings = settings.replace(**{name: value for name, value in tuned.items() if name not in parameters})
    if not parameters:
        return settings
    return settings.replace(policy_param=(settings.policy_param or {}) | parameters)


class Cell:
    """Simulates one of a fleet's equal cells, with its share of the load, at any size."""

    def __init__(self, job: SizingJob, is_confirming: bool = False) -> None:
        """A confirming cell has other requests than the search had, and starts with empty caches."""
        assert job.fleet
        self.fleet = job.fleet
        self.rate = job.rate / job.fleet["cells"]
        self._job = job
        self._is_confirming = is_confirming
        self._probes: dict[ReplicaCounts, Probe] = {}
        self._stretch_probes: dict[ReplicaCounts, Probe] = {}
        # For counts that failed on the stretch: whether that shows that they fail on the whole trace.
        self._hopeless: dict[ReplicaCounts, bool] = {}
        # The requests that it sent with other settings, or through probes that it does not keep.
        self.sent_otherwise = 0

    @property
    def requests_sent(self) -> int:
        probes = [*self._probes.values(), *self._stretch_probes.values()]
        return self.sent_otherwise + sum(probe.requests_sent for probe in probes)

    @property
    def counts(self) -> ReplicaCounts:
        return ReplicaCounts(self.fleet["prefill"], self.fleet["replicas"])

    @property
    def lasting_share(self) -> float:
        """The share of the rate that holds in a sizing run which also holds for long."""
        return 1 - COLLAPSE_MARGIN if self.fleet.get("caches_collapse") else 1

    def scaled_to(self, replicas: int) -> ReplicaCounts:
        """Returns `replicas`, with prefill replicas in the same proportion as the fleet has."""
        return ReplicaCounts(math.ceil(self.fleet["prefill"] * replicas / self.fleet["replicas"]), replicas)

    def probe(self, counts: ReplicaCounts) -> Probe:
        if counts not in self._probes:
            settings = fleet_settings(self._job.values, self.fleet, counts)
            probe = self._job.probe(settings.replace(**self.fleet["selection"]))
            if self._is_confirming:
                probe = probe.reseeded(1)
                probe.lead_in = 0
            self._probes[counts] = probe
        return self._probes[counts]

    def short_probe(self, counts: ReplicaCounts) -> Probe:
        """Returns a probe of the trace's busiest stretch, or of the whole load if the fleet has no stretch."""
        stretch = self.fleet.get("stretch")
        whole = self.probe(counts)
        if not stretch:
            return whole
        if counts not in self._stretch_probes:
            self._stretch_probes[counts] = probe = whole.under(whole.error)
            probe.source = StretchLoad(whole.settings, stretch)
        return self._stretch_probes[counts]

    def short_run(self, counts: ReplicaCounts) -> ProbeResult:
        """Runs a cell of this size at the rate that it is sized for."""
        probe = self.short_probe(counts)
        if not probe.source.timed:
            return probe(self.rate * sizing_margin(probe.error) / self.lasting_share, self.fleet["requests"])
        sent = probe.requests_sent
        run = probe.run_exactly(self.rate, self.fleet["requests"])
        if self.fleet.get("stretch") and probe.requests_sent > sent and not run.holds:
            assert probe.source.trace
            share = run.requests / len(probe.source.trace.workload)
            self._hopeless[counts] = breaks_whole_trace(probe.last_result.records, share)
        return run

    def suffices(self, counts: ReplicaCounts) -> bool:
        """Whether a cell of this size holds. Its short run becomes `last_run`."""
        self.last_run = self.short_run(counts)
        self._last_counts = counts
        if self._hopeless.get(counts) or not self.fleet.get("stretch"):
            return self.last_run.holds
        if self.last_run.holds and not self._job.needs_whole_trace:
            return True
        # The rest of the trace may make up for the misses of its busiest stretch, or add to them.
        probe = self.probe(counts)
        probe.gives_up_on_traces = True
        return probe.run_exactly(self.rate, self.fleet["requests"]).holds

    def last_run_in_full(self) -> ProbeResult:
        """Returns `last_run`, or if that was of a stretch, the same on the whole trace."""
        if not self.fleet.get("stretch"):
            return self.last_run
        whole = self.probe(self._last_counts)
        probe = whole.under(whole.error)
        probe.gives_up_on_traces = False
        run = probe.run_exactly(self.rate, self.fleet["requests"])
        self.sent_otherwise += probe.requests_sent
        return run


def failure_of(run: ProbeResult, violation: float, sent: int) -> SizingFailure:
    return {"reason": run.why_infeasible(), "tightest": run.tightest_limits, "violation": violation, "sent": sent}


def too_few_engines(job: SizingJob, run: ProbeResult, sent: int) -> SizingFailure:
    failure = failure_of(run, run.pressure, sent) | {"too_few_engines": job.max_engines}
    assert job.fleet
    if job.fleet.get("stretch") and run.holds:
        failure["reason"] = "It held on the trace's busiest stretch, but not on the whole."
    elif job.fleet.get("stretch") and not run.overloaded:
        failure["reason"] += " That figure is of the trace's busiest stretch."
    return failure


def fewest_combined(cell: Cell, max_replicas: int) -> int | None:
    return fewest(lambda count: cell.suffices(ReplicaCounts(0, count)), cell.fleet["replicas"], max_replicas)


def sizing_margin(error: ModelError) -> float:
    """Returns the factor on the rate that covers a lucky run. Luck and the model's error add in quadrature."""
    model_doubt = abs(math.log(error.step_factor))
    return math.exp(math.hypot(math.log(_SIZING_MARGIN), model_doubt) - model_doubt)


def fewest(suffices: Callable[[int], bool], start: int, max_count: int = 0, too_few: int = 0) -> int | None:
    """Returns the least count above `too_few` that suffices, given that more always do.

    Returns None past `max_count`, or by default about four times `start`.
    """
    # Widen from `start` in growing steps, until `low` fails and `high` suffices.
    step = max(1, start // _FIRST_STEP_DIVISOR)
    if suffices(start):
        high = start
        while high - step > too_few and suffices(high - step):
            high -= step
            step = start - high
        low = max(too_few, high - step)
    else:
        low = start
        while not suffices(low + step):
            low += step
            step *= 2
            if low > (max_count or 4 * start + 4):
                return None
        high = low + step
    while high - low > 1:
        middle = (low + high) // 2
        if suffices(middle):
            high = middle
        else:
            low = middle
    return high
