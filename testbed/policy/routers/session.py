"""Sticky sessions."""

from collections.abc import Sequence

from testbed.policy.request import Request
from testbed.policy.routers.base import ReplicaView, Router


class SessionAffinity(Router):
    """A conversation starts on the least loaded replica, and stays there for as long as that one is up."""

    reads = "session"

    def __init__(self) -> None:
        self._homes: dict[int, ReplicaView] = {}

    def route(self, request: Request, replicas: Sequence[ReplicaView]) -> ReplicaView:
        home = self._homes.get(request.session)
        if home is None or home not in replicas:
            home = min(replicas, key=lambda view: view.load)
            if request.session >= 0:
                self._homes[request.session] = home
        return home
