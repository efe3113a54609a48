"""The keys of a plan's summary, which `plan --json` prints and `study.json` stores."""

from typing import Literal, NotRequired, TypedDict

from testbed.json_types import Json
from testbed.results.run_summary import ModelErrorSummary
from testbed.studies.planning.day_summary import DaySummary, PoolSummary, Shortage
from testbed.studies.search.answer import SloStatistics, StudyAdvice, StudySummary


class FleetSummary(TypedDict):
    """One fleet of the ranking. Its counts and prices include the spares, and its headroom does not."""

    config: Json
    device: str
    gpus: int
    replicas: int
    usd_per_hour: float | None
    usd_per_million_tokens: float | None
    headroom: float
    # The limit that is crossed first.
    binds: str
    # False if it was sized on short runs only.
    confirmed: bool
    # The error under which it was sized and its headroom found, or None. Plans of early releases lack it.
    model_error: NotRequired[ModelErrorSummary | None]
    # Whether it answers otherwise than the checkpoint, and the settings that do so. Plans of early releases lack both.
    alters_output: NotRequired[bool]
    output_changes: NotRequired[list[str]]


# What became of an attempt:
# - sized, no_fleet: it was tuned and run as a fleet, and has one or has none.
# - bounded_out: a burst of requests shows that it cannot win.
# - slower: it served no more of a burst than a like layout, which went on in its place.
# - no_gain: a fleet with this change failed at the rate that it had to reach.
# - refused: it does not fit, or the engine cannot start it.
# - not_tried: it was never simulated.
Outcome = Literal["sized", "no_fleet", "bounded_out", "too_few", "slower", "no_gain", "refused", "not_tried"]


class Attempt(TypedDict):
    """A layout, or a change to a fleet, that a plan considered."""

    # The settings that set it apart.
    config: Json
    outcome: Outcome
    reason: str
    # If sized: on short runs, before any confirmation.
    gpus: int | None


class LeverSummary(TypedDict):
    state: Literal["searched", "fixed", "not_tried"]
    # The values that were simulated, or why there was no search.
    detail: str


class SearchAccount(TypedDict):
    """What a plan tried. Plans of early releases have only the first key, or the first three."""

    # Those that were sent a burst of requests, which were then either sized or ruled out.
    layouts_screened: int
    layouts_sized: NotRequired[int]
    layouts_ruled_out: NotRequired[int]
    layouts: NotRequired[list[Attempt]]
    # Routers, tiers, drafts and disaggregation, each tried on a sized fleet.
    changes: NotRequired[list[Attempt]]
    # By the name of each lever's setting.
    levers: NotRequired[dict[str, LeverSummary]]


class SloCost(TypedDict):
    """The advised layout under other limits, tuned again and sized on short runs."""

    # On every limit, those of tenants too.
    factor: float
    slo: list[str]
    # None if this layout has no fleet, and then `reason` says why.
    config: Json | None
    gpus: int | None
    usd_per_hour: float | None
    reason: str | None


class SloCosts(TypedDict):
    tighter: SloCost
    looser: SloCost


class PlanBaseline(TypedDict):
    """The cheapest fleet, with the default settings in place of the tuned ones."""

    config: Json | None
    request_rate: float | None
    request_goodput: float | None
    holds: NotRequired[bool]


class OneFewer(TypedDict):
    """A run of the cheapest fleet less one replica."""

    holds: bool
    clear: bool
    statistics: SloStatistics


class BandEndFleet(TypedDict):
    """The cheapest kind of fleet, sized again at one end of the cost model's error band."""

    step_time_factor: float
    # The TTFT band's factor. Only the front end is scaled by it, since the steps cause the rest of that band.
    ttft_factor: float
    # None if no number of them would do.
    gpus: int | None
    usd_per_hour: float | None


class BandFleets(TypedDict):
    fast: BandEndFleet
    slow: BandEndFleet


class ExactFleet(TypedDict):
    """The fleet that would do if the cost model were exact."""

    config: Json
    device: str
    gpus: int
    usd_per_hour: float | None


class Stretch(TypedDict):
    """Some consecutive requests of a trace."""

    first_request: int
    requests: int


class PlanAdvice(StudyAdvice):
    """The planner's advice."""

    # The advised one, and then the cheapest first.
    fleets: list[FleetSummary]
    baseline: PlanBaseline
    error_band: BandFleets | None
    # Plans of early releases lack the next three. The error is that of the cheapest fleet, or of the nearest layout.
    model_error: NotRequired[ModelErrorSummary | None]
    # The cheapest fleet's layout at its size without that error. If only the error rules out every fleet, it is the
    # cheapest by the exact model. None if the plan was made by the exact model.
    if_exact: NotRequired[ExactFleet | None]
    # The share by which the advice has more GPUs than `if_exact`.
    margin: NotRequired[float | None]
    # Only a feasible plan has the rest. They describe the cheapest fleet, first as its `FleetSummary` does.
    device: NotRequired[str]
    replicas: NotRequired[int]
    usd_per_hour: NotRequired[float | None]
    usd_per_million_tokens: NotRequired[float | None]
    headroom: NotRequired[float]
    binds: NotRequired[str]
    confirmed: NotRequired[bool]
    # In programs per second.
    program_goodput: NotRequired[float]
    # The rate of the run that confirmed it, and that run's statistics.
    checked_rate: NotRequired[float]
    statistics: NotRequired[SloStatistics]
    one_fewer: NotRequired[OneFewer | None]
    price_assumed: NotRequired[bool]
    unvalidated: NotRequired[list[str]]
    # The part of a trace with arrival times that short runs took, or None if they took all of the load.
    stretch: NotRequired[Stretch | None]
    alters_output: NotRequired[bool]
    output_changes: NotRequired[list[str]]
    # The best of `fleets` that leaves the model's output alone, or None if there is none.
    unaltered: NotRequired[FleetSummary | None]
    # None if only tenants have limits.
    slo_costs: NotRequired[SloCosts | None]
    # For `--rate-shape daily` or a trace with arrival times: the plan by hour, or why there is none.
    day: NotRequired[DaySummary]
    no_day: NotRequired[str]
    # If no one type of GPU within `--max-gpus` is enough: the pools of a mixed fleet, or else what is missing.
    mix: NotRequired[list[PoolSummary]]
    shortage: NotRequired[Shortage]


class PlanSummary(PlanAdvice, SearchAccount, StudySummary):
    """The summary of `plan_fleet`."""

    spare: int
