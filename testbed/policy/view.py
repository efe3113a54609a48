"""What a policy may read of the scheduler that calls it."""

from abc import ABC, abstractmethod

from testbed.config.engine import EngineConfig
from testbed.policy.predictor import Batch
from testbed.policy.request import Request


class SchedulerView(ABC):
    """A policy only reads it, and only during the call that it is passed to."""

    config: EngineConfig
    # The number of the step being planned, the time, and the tokens left in that step.
    step: int
    now_ns: int
    budget: int
    # Its keys are the running requests, in order of latest admission.
    running: dict[Request, None]
    num_waiting: int

    @property
    @abstractmethod
    def kv_usage(self) -> float:
        """The share of the pool that requests hold, from 0 to 1."""

    @abstractmethod
    def cached_tokens(self, request: Request) -> int:
        """The prefix hit that a waiting request would get now."""

    @abstractmethod
    def planned(self) -> Batch:
        """All requests that are decoding, and the pieces of prompts that are in this step so far."""
