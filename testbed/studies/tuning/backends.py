"""Where a search's trials run, and which settings can apply there."""

from collections.abc import Mapping
from typing import Any

from testbed.config import launch
from testbed.config.groups.server import ServerSettings
from testbed.config.settings import LAYOUT_SETTINGS, definitions, flag_name, parse_settings, refuse_changed
from testbed.cost.formats import FORMAT_SETTINGS
from testbed.errors import InputError
from testbed.studies.backends.base import check_measurable
from testbed.studies.backends.simulated import SimBackend
from testbed.studies.tuning.goal import Goal
from testbed.studies.tuning.search import SEARCH_SETTINGS
from testbed.studies.tuning.space import DEFAULT_SEARCH, Space


def launch_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """What `--launch` implies: the back end, and the command with a place for every setting. Raises `InputError`."""
    space = Space(values)
    if not (command := space.defaults.launch):
        raise InputError("A server at --url cannot be given other settings. Add --launch 'COMMAND', which starts it.")
    if values.get("backend", "real") != "real":
        raise InputError(f"--launch measures every trial, so --backend {values['backend']} cannot apply. Leave it out.")
    named = [*values, *(dimension.axis[0] for dimension in space.dimensions)]
    return {
        "backend": "real",
        "launch": launch.complete_command(command, named, DEFAULT_SEARCH, bool(space.defaults.url)),
    }


def check_backend(space: Space, goal: Goal, values: Mapping[str, Any]) -> None:
    """Raises `InputError`."""
    settings = space.defaults
    if settings.backend == "sim":
        if settings.changed("device"):
            raise InputError("--device is where the real engine runs. Add --backend real or hybrid, or use --gpu.")
        refuse_changed(settings, ["num_warmups"], "--backend sim")
        if "cost" in goal.objectives and space.is_default and not SimBackend(settings).usd_per_hour:
            raise InputError("--objective cost needs a --gpu-price for this device.")
        return
    of_real = {name for name, _, _ in definitions("real")} | {*SEARCH_SETTINGS}
    # A real fleet may share one device, and then its goodput says nothing.
    of_fleets = {name for name, _, flag in definitions() if flag.group == "Pools"} | {
        "replicas",
        "router",
        "router_delay",
    }
    allowed = of_real - of_fleets - {"ray_address"}
    if settings.backend == "hybrid":
        # The search runs on one profile, which has the formats and the layout built in.
        allowed = allowed - {*FORMAT_SETTINGS, *LAYOUT_SETTINGS, "kv_tier"} | {"profile", "ray_address"}
    if settings.launch:
        allowed = allowed - {"policy_param", "preset"} | {*launch.LAUNCHABLE_SETTINGS, *ServerSettings.model_fields}
    for name in (*filter(settings.changed, values), *(dimension.axis[0] for dimension in space.dimensions)):
        if name not in allowed:
            where = "--launch" if settings.launch else f"--backend {settings.backend}"
            raise InputError(f"{flag_name(name)} does not apply to {where}. Leave it out.")
    if "cost" in goal.objectives:
        raise InputError("--objective cost needs --backend sim, which has prices.")
    if not settings.launch:
        parse_settings("real", {name: value for name, value in values.items() if name == "model"})
    check_measurable(settings)
