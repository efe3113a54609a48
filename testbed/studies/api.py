"""The Python face of the commands. Keyword arguments are the flags' names, with underscores."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from testbed.config.files import load_settings
from testbed.results.run import Run
from testbed.studies.runs import run_sweep

if TYPE_CHECKING:
    from testbed.studies.tuning import Tuning

Config = str | Path | None


@overload
def simulate(*, request_rate: float | None = None, config: Config = None, **settings: Any) -> Run: ...
@overload
def simulate(*, request_rate: Sequence[float], config: Config = None, **settings: Any) -> list[Run]: ...
def simulate(*, request_rate: Any = None, config: Config = None, **settings: Any) -> Run | list[Run]:
    """`testbed sim`: a run, or a list of them for a list of rates.

    `config` is a YAML file or a stored run. With `out=None` nothing is stored. Raises `InputError`.
    """
    return _runs("sim", request_rate, config, settings)


@overload
def benchmark(*, request_rate: float | None = None, config: Config = None, **settings: Any) -> Run: ...
@overload
def benchmark(*, request_rate: Sequence[float], config: Config = None, **settings: Any) -> list[Run]: ...
def benchmark(*, request_rate: Any = None, config: Config = None, **settings: Any) -> Run | list[Run]:
    """`testbed real`: as `simulate`, but measured on the real engine."""
    return _runs("real", request_rate, config, settings)


def tune_config(*, config: Config = None, **settings: Any) -> "Tuning":
    """`testbed tune`: the settings with the most goodput under `slo`. Raises `InputError`."""
    from testbed.studies.tuning import Tuner

    return Tuner(load_settings("tune", config, settings)).run()


def _runs(command: str, request_rate: Any, config: Config, settings: dict[str, Any]) -> Run | list[Run]:
    if hasattr(request_rate, "tolist"):
        request_rate = request_rate.tolist()
    if request_rate is not None:
        settings["request_rate"] = list(request_rate) if isinstance(request_rate, range) else request_rate
    explain = command == "sim" and settings.pop("explain", False)
    runs = list(run_sweep(command, load_settings(command, config, settings), explain=explain))
    return runs if len(runs) > 1 or isinstance(request_rate, list | tuple | range) else runs[0]
