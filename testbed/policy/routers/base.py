"""The router protocol, and what a router sees."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from testbed.config.engine import EngineConfig
from testbed.policy.request import Request


@dataclass(slots=True, eq=False)
class ReplicaView:
    """A replica's last report. It sends one when its counts or backlog change, which takes `--router-delay` to come.

    A replica that restarts keeps its id, and gets a new view.
    """

    id: int
    config: EngineConfig
    device: str = ""
    running: int = 0
    waiting: int = 0
    kv_usage: float = 0.0
    # vLLM's score, in which waiting requests weigh more once the pool is half full.
    load: float = 0
    # The prompt tokens that it has yet to compute, less what was cached of each prompt when it joined the queue.
    backlog: int = 0

    def report(self, running: int, waiting: int, kv_usage: float, backlog: int = 0) -> None:
        self.running, self.waiting, self.kv_usage, self.backlog = running, waiting, kv_usage, backlog
        self.load = running + waiting
        if waiting and kv_usage > 0.5:
            self.load += 6 * waiting * (kv_usage - 0.5)


class Router(Protocol):
    @abstractmethod
    def route(self, request: Request, replicas: Sequence[ReplicaView]) -> ReplicaView:
        """One of `replicas`, which are those that take requests now and have room for this one, in order of id."""
