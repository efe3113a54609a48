"""What a policy may read of the scheduler that calls it."""

from collections.abc import Collection
from typing import Protocol

from testbed.config.engine import EngineConfig
from testbed.policy.request import Request


class SchedulerView(Protocol):
    @property
    def config(self) -> EngineConfig: ...

    @property
    def now_ns(self) -> int:
        """The time of the latest plan."""

    @property
    def budget(self) -> int:
        """Tokens left in the step being planned."""

    @property
    def running(self) -> Collection[Request]:
        """In order of latest admission."""

    @property
    def num_waiting(self) -> int: ...

    @property
    def kv_usage(self) -> float:
        """The share of the pool that requests hold, from 0 to 1."""
