"""What `tune_config` and `plan_fleet` return."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Answer:
    # What `--json` prints.
    summary: dict[str, Any] = field(repr=False)
    # The study's folder, if it is stored.
    path: Path | None = None
    # The `run.json` of the run that confirmed the advice.
    run_info: dict[str, Any] | None = field(default=None, repr=False)
    # Why the study could not be stored whole. The same call resumes it from what was stored.
    store_error: str | None = None

    @property
    def feasible(self) -> bool:
        return bool(self.summary["feasible"])

    @property
    def config(self) -> dict[str, Any] | None:
        """Settings for `simulate` or `benchmark`, or None if none meet the SLOs."""
        return dict(self.summary["config"]) if self.feasible else None

    @property
    def reason(self) -> str | None:
        """Why nothing is feasible."""
        return self.summary["reason"] and str(self.summary["reason"])
