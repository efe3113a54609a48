"""The keys of the summary that `advise --json` prints and `study.json` stores."""

from typing import Literal, NotRequired, TypedDict

from testbed.json_types import Json
from testbed.results.run_summary import ModelErrorSummary
from testbed.studies.search.answer import StudySummary
from testbed.studies.tuning.summary import CapacityEstimate, Gain, OperatingPoint

# The keys of `corrections`, in words.
TITLES = {
    "step": "the fixed time of a step",
    "prompt_token": "the time of a prompt token",
    "context_token": "the time of a cached token",
    "front_end": "the front end",
}


class ComparedFigure(TypedDict):
    """An observed figure, and the simulated one before and after calibration."""

    key: str
    title: str
    observed: float
    # None on an unknown device, which has no times until they are fitted.
    uncalibrated: float | None
    simulated: float
    # None for a gauge that was read too seldom to judge.
    agrees: bool | None


class SloNow(TypedDict):
    """How the observed period stands to one SLO."""

    slo: str
    met: bool
    # `observed` if the metrics alone decide it.
    basis: Literal["observed", "simulated"]
    # The bounds of the bucket that holds the statistic, of which None is open. A mean is exact.
    observed_ms: list[float | None]
    simulated_ms: float | None


class Headroom(TypedDict):
    """By what share the rate can rise before an SLO is missed, and the ends of that with the model's error."""

    share: float
    low: float
    high: float


class Limit(TypedDict):
    # The SLO that is missed first, or keeping up.
    slo: str
    # `max_num_seqs`, `max_num_batched_tokens`, `kv_cache`, `prefill`, `decode` or `kv_link`.
    resource: str
    # Of a disaggregated fleet, `prefill` or `decode`.
    side: NotRequired[str]
    text: str


class OtherChange(TypedDict):
    """A further change on top of the advice, which is the user's to decide."""

    values: Json
    alters_output: bool
    request_rate: float | None
    capacity: CapacityEstimate | None


class Match(TypedDict):
    """How the simulation compares with the metrics."""

    matches: bool
    # What differs, and what may explain it.
    differences: list[str]
    likely_causes: list[str]
    # The period's mean figures, by the names of a run's summary where it has them.
    observed: dict[str, float]
    simulated: dict[str, float]
    figures: list[ComparedFigure]
    # What was calibrated, as in "the H100 SXM", or None for an unknown device. By term, its time over that before.
    hardware: str | None
    corrections: dict[str, float]
    # How requests are taken to have come, their rate while they came, and whether the server fell behind.
    arrivals: str | None
    current_rate: float
    overloaded: bool


class Findings(TypedDict):
    """What follows from a match. Without one, these are None or empty."""

    slo_met: bool | None
    slos: list[SloNow]
    headroom: Headroom | None
    limited_by: Limit | None
    # What runs now.
    baseline: OperatingPoint
    # For each changed setting, its value `from` and `to`.
    changes: dict[str, Json]
    # In goodput, over what runs now. It is None if that meets the SLOs at no rate.
    gain: Gain | None
    capacity: CapacityEstimate | None
    headroom_after: Headroom | None
    # For each changed setting, the share of the result that is lost by putting it back.
    importance: dict[str, float]
    other_changes: list[OtherChange]
    trials_run: int
    model_error: ModelErrorSummary | None
    # The simulated run that confirmed the advice.
    run_dir: str | None


class AdviceSummary(StudySummary, Match, Findings):
    """The summary of `advise_deployment`."""
