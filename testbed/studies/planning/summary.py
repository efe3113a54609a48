"""The keys of a plan's summary, which `plan --json` prints and `study.json` stores."""

from typing import NotRequired, TypedDict

from testbed.json_types import Json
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
    ttft_factor: float
    # None if no number of them would do.
    gpus: int | None
    usd_per_hour: float | None


class BandFleets(TypedDict):
    fast: BandEndFleet
    slow: BandEndFleet


class PlanAdvice(StudyAdvice):
    """The planner's advice."""

    # Cheapest first.
    fleets: list[FleetSummary]
    baseline: PlanBaseline
    error_band: BandFleets | None
    # Only a feasible plan has the rest. They describe the cheapest fleet, first as its `FleetSummary` does.
    device: NotRequired[str]
    replicas: NotRequired[int]
    usd_per_hour: NotRequired[float | None]
    usd_per_million_tokens: NotRequired[float | None]
    headroom: NotRequired[float]
    binds: NotRequired[str]
    confirmed: NotRequired[bool]
    # The rate of the run that confirmed it, and that run's statistics.
    checked_rate: NotRequired[float]
    statistics: NotRequired[SloStatistics]
    one_fewer: NotRequired[OneFewer | None]
    price_assumed: NotRequired[bool]
    unvalidated: NotRequired[list[str]]


class PlanSummary(PlanAdvice, StudySummary):
    """The summary of `plan_fleet`."""

    spare: int
    layouts_screened: int
    # Plans of early releases lack these two.
    layouts_sized: NotRequired[int]
    layouts_ruled_out: NotRequired[int]
