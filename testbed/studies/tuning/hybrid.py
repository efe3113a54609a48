"""The real engine's part in a hybrid search: a profile before it, and the finalists after it."""

import json
from pathlib import Path
from typing import NamedTuple

from testbed.config.settings import Settings
from testbed.json_types import Json
from testbed.studies.search.capacity import SearchBudget
from testbed.studies.search.journal import Journal
from testbed.studies.tuning.rate_check import RateCheck, RateCheckResult, check_rate, run_dir_of
from testbed.studies.tuning.summary import Finalist, FinalistRun
from testbed.studies.tuning.trials import Trial

MEASURED_REQUESTS = 200
_BACK_OFF = 0.15


class CalibrationJob(NamedTuple):
    """The input of `calibrated`. A journal hashes the fields in this order."""

    model: str
    dtype: str
    device: str


class FinalistResult(NamedTuple):
    """One configuration's runs at one rate, on the simulator and on the real engine."""

    trial: Trial
    settings: Settings
    rate: float
    predicted: RateCheckResult
    measured: RateCheckResult

    @property
    def miss(self) -> float:
        """How far the measured run was from holding.

        It is 0 for all that hold. The simulator's order stands among those, since one short run cannot tell them apart.
        """
        if not self.trial["eligible"]:
            return 1e9
        return max(0, self.measured.get("pressure", 1e6))

    def summary(self) -> Finalist:
        return {
            "config": self.trial["values"],
            "request_rate": self.rate,
            "predicted": _run_summary(self.predicted),
            "measured": _run_summary(self.measured),
        }


def calibrated(job: CalibrationJob) -> Json:
    """The job that times the real engine. Returns its profile."""
    # SciPy is slow to import, and only this job needs it.
    from testbed.studies.calibration.calibrate import calibrate

    profile, _ = calibrate(Settings(**job._asdict()), [])
    return profile.model_dump(mode="json")


def write_profile(settings: Settings, journal: Journal, folder: Path) -> Path:
    """Calibrates on this device, and returns the profile's file in `folder`."""
    job = CalibrationJob(settings.model, settings.dtype, settings.device)
    (profile,) = journal.run(calibrated, [job], in_process=True)
    file = folder / "profile.json"
    file.write_text(json.dumps(profile, indent=1), encoding="utf-8")
    return file


def run_finalist(trial: Trial, settings: Settings, rate: float, requests: int, journal: Journal) -> FinalistResult:
    """Simulates a finalist, and then measures it on the same requests."""
    budget = SearchBudget(requests)
    checks = [
        RateCheck("sim", settings, rate, budget, final=False),
        RateCheck("real", settings.replace(profile=None), rate, budget, final=False),
    ]
    predicted, measured = journal.run(check_rate, checks, in_process=True)
    return FinalistResult(trial, settings, rate, predicted, measured)


def last_run(finalist: FinalistResult, is_rate_given: bool, requests: int, journal: Journal) -> RateCheckResult:
    """Measures the chosen finalist on requests that it has not seen, and lowers its rate unless the user gave it."""
    settings = finalist.settings.replace(profile=None, seed=finalist.settings.seed + 1)
    back_off = 0 if is_rate_given else _BACK_OFF
    check = RateCheck("real", settings, finalist.rate, SearchBudget(requests), back_off)
    (result,) = journal.run(check_rate, [check], in_process=True)
    return result


def _run_summary(check: RateCheckResult) -> FinalistRun:
    return {
        "holds": check.get("holds"),
        "statistics": check.get("statistics"),
        "error": check.get("error"),
        "run_dir": run_dir_of(check),
    }
