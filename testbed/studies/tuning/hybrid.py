"""The real engine's part in a hybrid search: a profile before it, and the finalists after it."""

from typing import Any, NamedTuple

from testbed.config.settings import Settings
from testbed.studies.calibration.calibrate import calibrate
from testbed.studies.search.capacity import SearchBudget
from testbed.studies.search.journal import Journal
from testbed.studies.tuning.trials import RateCheck, check_rate

Json = dict[str, Any]
REAL_REQUESTS = 200
_BACK_OFF = 0.15


class Calibration(NamedTuple):
    model: str
    dtype: str
    device: str


def calibrated(job: Calibration) -> Json:
    return calibrate(Settings(**job._asdict()), [])[0].model_dump(mode="json")


def measure_finalists(finalists: list[Settings], rate: float, requests: int, journal: Journal) -> list[Json]:
    """Each on the same requests, simulated and then measured."""
    effort = SearchBudget(requests, 1, 1, 0)
    checks = [
        RateCheck(backend, _for(backend, own), rate, effort, final=False)
        for own in finalists
        for backend in ("sim", "real")
    ]
    results = journal.run(check_rate, checks, here=True)
    return [
        {"predicted": predicted, "measured": measured}
        for predicted, measured in zip(results[::2], results[1::2], strict=True)
    ]


def settle(settings: Settings, rate: float, fixed: bool, requests: int, journal: Journal) -> Json:
    """The last runs, on the real engine and on requests that it has not seen."""
    fresh = _for("real", settings).replace(seed=settings.seed + 1)
    return journal.run(
        check_rate,
        [RateCheck("real", fresh, rate, SearchBudget(requests, 1, 1, 0), 0 if fixed else _BACK_OFF)],
        here=True,
    )[0]


def _for(backend: str, settings: Settings) -> Settings:
    return settings.replace(profile=None) if backend == "real" else settings
