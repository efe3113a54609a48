"""The Python face of the commands. Keyword arguments are the flags' names, with underscores."""

from pathlib import Path
from typing import Any

from testbed.config.fields import ONE_VALUE
from testbed.config.layers import load_values
from testbed.studies.answer import Answer
from testbed.studies.grid import arms_of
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

    return Tuner(load_values("tune", config, settings)).run()


def plan_fleet(*, config: Config = None, **settings: Any) -> Answer:
    """`testbed plan`: the cheapest fleets that serve `request_rate` under `slo`. Raises `InputError`."""
    from testbed.studies.planning.planner import Planner

    return Planner(load_values("plan", config, settings)).run()


def _runs(command: str, config: Config, settings: dict[str, Any]) -> Any:
    if hasattr(rates := settings.pop("request_rate", None), "tolist"):
        rates = rates.tolist()
    if rates is not None:
        settings["request_rate"] = list(rates) if isinstance(rates, range) else rates
    explain = command == "sim" and settings.pop("explain", False)
    runs = list(run_study(command, arms_of(command, load_values(command, config, settings)), explain=explain))
    listed = any(isinstance(value, list | tuple) for name, value in settings.items() if name not in ONE_VALUE)
    return runs if len(runs) > 1 or listed else runs[0]
