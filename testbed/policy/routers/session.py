"""Sticky sessions."""

from collections.abc import Sequence

from testbed.policy.request import Request
from testbed.policy.routers.base import ReplicaView, Router


class SessionAffinity(Router):
    """A conversation starts on the least loaded replica, and stays there for as long as that one is up."""

    reads = "session"

    def __init__(self) -> None:
        self._replica_of_session: dict[int, ReplicaView] = {}

    def route(self, request: Request, replicas: Sequence[ReplicaView]) -> ReplicaView:
        replica = self._replica_of_session.get(request.session)
        if replica is None or replica not in replicas:
            replica = min(replicas, key=lambda view: view.load)
            if request.session >= 0:
                self._replica_of_session[request.session] = replica
        return replica
