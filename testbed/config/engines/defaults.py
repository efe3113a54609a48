"""The settings whose defaults depend on the engine, and their defaults on testbed's real engine."""

from dataclasses import dataclass, fields, replace
from typing import Self

from testbed.config.settings import Settings


@dataclass(frozen=True)
class EngineDefaults:
    """The values that an engine takes for these settings if the user gives none."""

    block_size: int
    gpu_memory_utilization: float
    async_scheduling: bool

    def overridden_by(self, settings: Settings) -> Self:
        """Returns the values in effect: the user's where there is one, and otherwise these."""
        given = {field.name: getattr(settings, field.name) for field in fields(self)}
        return replace(self, **{name: value for name, value in given.items() if value is not None})


# The real engine sizes its pool from a trial step and an estimate of its graphs, so it leaves a tenth free.
TESTBED_DEFAULTS = EngineDefaults(block_size=16, gpu_memory_utilization=0.9, async_scheduling=True)


def real_block_size(settings: Settings) -> int:
    return TESTBED_DEFAULTS.overridden_by(settings).block_size


def real_memory_utilization(settings: Settings) -> float:
    return TESTBED_DEFAULTS.overridden_by(settings).gpu_memory_utilization
