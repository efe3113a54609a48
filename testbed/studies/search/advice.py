"""Advice in the forms that people use: settings for `--config`, and the commands that run them."""

import shlex
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from testbed.config.launch import fill_command, without_keys
from testbed.config.settings import Settings, settings_where
from testbed.interop.exporters.resolved_pool import ResolvedPool
from testbed.interop.exporters.vllm_serve import VllmAdvice, serve_commands
from testbed.studies.backends.simulated import SimBackend
from testbed.studies.runs import with_absolute_paths
from testbed.workload.source import LoadSource

# Of a study, and not of what it found.
_NOT_ADVISED = settings_where(lambda flag: not flag.advised)
# Enough of a synthetic load to show how long its requests get.
_SAMPLED_REQUESTS = 20_000


def advised_config(settings: Settings, command: str, always: tuple[str, ...] = ()) -> dict[str, Any]:
    """What differs from the defaults, and the model and `always` in any case. A trace keeps its length."""
    defaults, config = Settings().as_config(command), with_absolute_paths(settings).as_config(command)
    left_out = [name for name in _NOT_ADVISED if not (name == "num_prompts" and settings.trace)]
    left_out += ["model"] * bool(settings.launch and "model" not in settings.model_fields_set)
    return {
        name: value
        for name, value in config.items()
        if name not in left_out and (value != defaults[name] or (name in ("model", *always) and value is not None))
    }


def own_command(summary: dict[str, Any], config_file: str) -> str:
    """The line that runs a study's advice on the back end that confirmed it."""
    return shlex.join(["testbed", "sim" if summary.get("backend", "sim") == "sim" else "real", "--config", config_file])


def launch_command(settings: Settings) -> str:
    return without_keys(shlex.join(fill_command(settings, settings.port)), settings)


def vllm_advice(settings: Settings, measured_engine: Mapping[str, Any] | None = None) -> VllmAdvice:
    """Returns the lines for what `settings` simulate, or for the real engine whose limits are `measured_engine`."""
    longest_request = _longest_request(settings)
    if measured_engine is None:
        pools = [
            ResolvedPool(pool.role, pool.settings, asdict(pool.pricing.config), pool.pricing.deployment)
            for pool in SimBackend(settings).pools
        ]
    else:
        pools = [ResolvedPool("combined", settings, measured_engine, None)]
    return serve_commands(settings, pools, longest_request)


def _longest_request(settings: Settings) -> int:
    source = LoadSource(settings.replace(duration=None))
    workload = source.workload(None, settings.seed, None if source.trace else _SAMPLED_REQUESTS)
    return int((workload.input_tokens + workload.output_tokens).max())
