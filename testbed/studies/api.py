"""The Python face of the commands. Keyword arguments are the flags' names, with underscores."""

import warnings
from pathlib import Path
from typing import Any

from testbed.config.axes import check_list_length
from testbed.config.grid import SettingsGrid
from testbed.config.layers import load_values
from testbed.config.settings import REPEATABLE_SETTINGS
from testbed.policy.plugins.registry import PolicySpecs
from testbed.studies.search.answer import Answer
from testbed.studies.study import run_study

Config = str | Path | None


def simulate(*, config: Config = None, **settings: Any) -> Any:
    """`testbed sim`: a `Run`, or a list of them if any setting is a list of values or there are repeats.

    `config` is a YAML file or a stored run. With `out=None` nothing is stored. Raises `InputError`.
    """
    return _runs("sim", config, settings)


def benchmark(*, config: Config = None, **settings: Any) -> Any:
    """`testbed real`: as `simulate`, but measured on the real engine."""
    return _runs("real", config, settings)


def tune_config(*, config: Config = None, **settings: Any) -> Answer:
    """`testbed tune`: the settings with the most goodput under `slo`. Raises `InputError`."""
    from testbed.studies.tuning.tuner import Tuner

    answer = Tuner(load_values("tune", config, settings)).run()
    _warn_if_not_stored(answer.store_error)
    return answer


def plan_fleet(*, config: Config = None, **settings: Any) -> Answer:
    """`testbed plan`: the cheapest fleets that serve `request_rate` under `slo`. Raises `InputError`."""
    from testbed.studies.planning.planner import Planner

    answer = Planner(load_values("plan", config, settings)).run()
    _warn_if_not_stored(answer.store_error)
    return answer


def _warn_if_not_stored(store_error: str | None) -> None:
    """Raising would lose the results, which are still in memory."""
    if store_error:
        warnings.warn(store_error, RuntimeWarning, stacklevel=3)


def _runs(command: str, config: Config, settings: dict[str, Any]) -> Any:
    if hasattr(rates := settings.pop("request_rate", None), "tolist"):
        rates = rates.tolist()
    if rates is not None:
        check_list_length("request_rate", rates)
        settings["request_rate"] = list(rates) if isinstance(rates, range) else rates
    explain = command == "sim" and settings.pop("explain", False)
    grid = SettingsGrid(command, load_values(command, config, settings), PolicySpecs)
    runs = list(run_study(command, grid.points(), explain=explain))
    _warn_if_not_stored(next((run.store_error for run in runs if run.store_error), None))
    listed = any(isinstance(value, list | tuple) for name, value in settings.items() if name not in REPEATABLE_SETTINGS)
    return runs if len(runs) > 1 or listed else runs[0]
