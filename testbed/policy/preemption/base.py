"""The preemption policy protocol."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Protocol

from testbed.policy.request import Request


class PreemptionPolicy(Protocol):
    @abstractmethod
    def victim(self, running: Sequence[Request]) -> Request:
        """One of `running`, which is in order of latest admission and includes the request in need."""
