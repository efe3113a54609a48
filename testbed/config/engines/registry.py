"""Finds the profile of an engine's release."""

from functools import cache
from importlib import import_module

from testbed.config.engines.profile import EngineProfile
from testbed.config.settings import Settings


@cache
def load_profile(engine: str = "vllm", release: str | None = None) -> EngineProfile:
    """Returns the profile from the module of this folder that is named `engine`. The default release is the newest."""
    profile: EngineProfile = import_module(f"{__package__}.{engine}").profile(release)
    return profile


def engine_profile(settings: Settings) -> EngineProfile:
    """Returns the profile of the engine that `settings` describe: vLLM, at `--engine-version`."""
    return load_profile("vllm", settings.engine_version)
