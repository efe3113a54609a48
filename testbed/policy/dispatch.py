"""What stands between replicas and their router, on both back ends."""

from collections import deque
from collections.abc import Sequence
from functools import partial

from testbed.policy.plugins.guard import Guard
from testbed.policy.request import Request
from testbed.policy.routers.base import ReplicaView, Router


class Dispatcher:
    """A report takes `delay_ns` to reach the router. Reports must be made in the order of their times."""

    def __init__(self, router: Router, delay_ns: int) -> None:
        self._router = router
        self._guard = router if isinstance(router, Guard) else None
        # A user's router may read a replica's backlog. Where none does, the simulator does not count it.
        self.reads_backlog = bool(self._guard) or getattr(router, "reads", None) == "backlog"
        self._delay_ns = delay_ns
        self._reports: deque[tuple[int, ReplicaView, int, int, float, int]] = deque()

    def report(self, view: ReplicaView, running: int, waiting: int, kv_usage: float, backlog: int, now_ns: int) -> None:
        if self._delay_ns:
            self._reports.append((now_ns + self._delay_ns, view, running, waiting, kv_usage, backlog))
        else:
            view.report(running, waiting, kv_usage, backlog)

    def route(self, request: Request, views: Sequence[ReplicaView], now_ns: int) -> ReplicaView:
        while self._reports and self._reports[0][0] <= now_ns:
            _, view, running, waiting, kv_usage, backlog = self._reports.popleft()
            view.report(running, waiting, kv_usage, backlog)
        if self._guard:
            self._guard.where = partial("request {}".format, request.id)
        return self._router.route(request, views) if self._guard or len(views) > 1 else views[0]


def seed_for(seed: int, replica: int) -> int:
    """Of a replica's policies. Replica 0 gets the study's own, and routers count down from -1."""
    return (seed + replica * 0x9E3779B97F4A7C15) % (1 << 62)
