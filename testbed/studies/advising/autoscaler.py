"""Holds an autoscaled fleet at the size that was observed, and gives the advice its autoscaler back."""

from collections.abc import Mapping
from typing import Any

from testbed.config.settings import FLAGS, canonical, parse_settings, settings_where
from testbed.errors import InputError
from testbed.json_types import Json

HELD_FIXED = (
    "The autoscaler is not simulated: the headroom and the gain are of a fixed number of replicas. The advice keeps "
    "it, and raises --max-replicas if it adds more. For its settings, use `testbed plan --rate-shape daily`."
)
_OF_AUTOSCALER = settings_where(lambda flag: flag.group == "Autoscaling")


def without_autoscaler(given: Mapping[str, Any]) -> tuple[Json, Json]:
    """Returns the settings of a fixed fleet, and those of its autoscaler if it has one. Raises `InputError`."""
    values = dict(canonical(given))
    if values.get("autoscale") in (None, "none"):
        return values, {}
    if values.get("prefill_replicas"):
        raise InputError("`testbed advise` takes a disaggregated fleet at a fixed size. Leave out its autoscaler.")
    autoscaler = {name: values.pop(name) for name in _OF_AUTOSCALER if values.get(name) is not None}
    # A restart after a failure takes `cold_start` too.
    values |= {name: value for name, value in autoscaler.items() if any(map(values.get, FLAGS[name].needs))}
    fewest = parse_settings("advise", autoscaler, allow_idle=True).min_replicas
    values.setdefault("replicas", fewest)
    return values, autoscaler


def with_autoscaler(config: Json, autoscaler: Json) -> Json:
    """Returns a fixed fleet's config with the autoscaler, whose bounds then hold that fleet."""
    settings = parse_settings("advise", autoscaler, allow_idle=True)
    config = config | autoscaler | {"replicas": max(config.get("replicas", 1), settings.min_replicas)}
    if settings.max_replicas:
        config["max_replicas"] = max(settings.max_replicas, config["replicas"])
    return config
