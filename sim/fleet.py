"""Servers behind one router."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from testbed.config.settings import Settings
from testbed.config.units import delay_ns
from testbed.policy.admission.queue_limit import NO_QUEUE_LIMIT, QueueLimit
from testbed.policy.dispatch import Dispatcher
from testbed.policy.routers.base import ReplicaView, Router
from testbed.results.records import ReplicaLog
from testbed.sim.attempt import Attempt
from testbed.sim.replica_spec import ReplicaSpec
from testbed.sim.server import SimContext, SimServer, State


class FleetPlan(NamedTuple):
    replica_specs: Sequence[ReplicaSpec]
    router: Router
    # For the router's delay, autoscaling and the cold start.
    settings: Settings


class SimFleet:
    """While no server takes requests, they wait here."""

    on_finish: Callable[[ReplicaLog, Attempt], None]
    on_crash: Callable[[ReplicaLog, Attempt, int], None]
    on_admit: Callable[[Attempt, int], None] | None = None
    on_pull: Callable[[Attempt, int, int], None] | None = None

    def __init__(self, plan: FleetPlan, world: SimContext) -> None:
        self.settings = plan.settings
        self.cold_start_ns = delay_ns(plan.settings.cold_start)
        self.unrouted: dict[Attempt, None] = {}
        self.servers: list[SimServer] = []
        self._world = world
        self._dispatcher = Dispatcher(plan.router, delay_ns(plan.settings.router_delay))
        self.report, self.reads_backlog = self._dispatcher.report, self._dispatcher.reads_backlog
        self._places: dict[ReplicaView, tuple[SimServer, int]] = {}
        self._least_model_len = min(replica_spec.config.max_model_len for replica_spec in plan.replica_specs)
        self._views: list[ReplicaView] | None = None
        for replica_spec in plan.replica_specs:
            for _ in range(replica_spec.replicas // replica_spec.lockstep):
                self.new_server(replica_spec).boot(0)

    def new_server(self, replica_spec: ReplicaSpec) -> SimServer:
        self.servers.append(SimServer(replica_spec, self, self._world))
        return self.servers[-1]

    def dispatch(self, attempt: Attempt, now_ns: int, queue_limit: QueueLimit = NO_QUEUE_LIMIT) -> bool:
        """Returns False if the queue that it would join is full."""
        views = self._serving() if self._views is None else self._views
        if not views:
            if queue_limit.is_full(len(self.unrouted)):
                return False
            self.unrouted[attempt] = None
            return True
        if attempt.prompt_tokens + attempt.max_tokens > self._least_model_len:
            views = _with_room(attempt, views)
        # A prefill router sees the request as the client sent it, and not the one-token leg that it routes.
        server, rank = self._places[self._dispatcher.route(attempt.parent or attempt, views, now_ns)]
        if queue_limit.is_full(server.engine.schedulers[rank].num_waiting):
            return False
        server.add(rank, attempt, now_ns)
        return True

    @property
    def is_serving(self) -> bool:
        """Whether any server takes requests."""
        return any(server.state is State.SERVING for server in self.servers)

    def regroup(self, now_ns: int) -> None:
        """A server has changed its state. The router learns of that at once."""
        self._views = None
        if self.unrouted and self._serving():
            waiting, self.unrouted = self.unrouted, {}
            for attempt in waiting:
                self.dispatch(attempt, now_ns)

    def _serving(self) -> list[ReplicaView]:
        serving = (server for server in self.servers if server.state is State.SERVING)
        self._places = {view: (server, rank) for server in serving for rank, view in enumerate(server.views)}
        self._views = list(self._places)
        return self._views


def _with_room(attempt: Attempt, views: list[ReplicaView]) -> list[ReplicaView]:
    """Those that can hold the whole request, or if none can, the most of it."""
    enough = min(attempt.prompt_tokens + attempt.max_tokens, max(view.config.max_model_len for view in views))
    return [view for view in views if view.config.max_model_len >= enough]
