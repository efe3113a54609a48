"""Adds and removes replicas, in the manner of Kubernetes' horizontal autoscaler."""

import math
from collections import deque
from collections.abc import Callable
from functools import partial

from testbed.config.groups.cluster import MAX_REPLICAS
from testbed.config.settings import Settings
from testbed.config.units import delay_ns
from testbed.sim.fleet import SimFleet
from testbed.sim.server import SimServer, State
from testbed.sim.timeline import Timeline

_TARGETS = {"queue": 4.0, "kv": 0.7, "utilization": 0.8}


def most_replicas(settings: Settings) -> int:
    if settings.autoscale == "none":
        return settings.replicas
    return settings.max_replicas or min(MAX_REPLICAS, 8 * max(settings.replicas, settings.min_replicas))


class Autoscaler:
    """It wants as many replicas as would hold the signal at its target.

    One decision at most doubles them or adds four. It removes one, and only if no decision within the
    scale-down delay wanted it.
    """

    def __init__(self, fleet: SimFleet, timeline: Timeline, done: Callable[[], bool]) -> None:
        self._fleet = fleet
        self._timeline = timeline
        self._done = done
        self._settings = settings = fleet.settings
        self._target = settings.autoscale_target or _TARGETS[settings.autoscale]
        self._interval_ns = delay_ns(settings.autoscale_interval)
        self._wishes = deque([(0, len(fleet.servers))])
        self._busy_ns: dict[SimServer, int] = {}
        # Those that it has removed. They are draining, asleep or stopped.
        self._spare: dict[SimServer, None] = {}
        timeline.at(self._interval_ns, self._decide)

    def _decide(self, now_ns: int) -> None:
        if self._done():
            return
        kept = [server for server in self._fleet.servers if server not in self._spare]
        wanted = min(max(self._wanted(kept, now_ns), self._settings.min_replicas), most_replicas(self._settings))
        wishes = self._wishes
        while wishes and (wishes[0][0] <= now_ns - delay_ns(self._settings.scale_down_delay)):
            wishes.popleft()
        wishes.append((now_ns, wanted))
        for _ in range(min(wanted - len(kept), max(len(kept), 4))):
            self._add(now_ns)
        if max(wish for _, wish in wishes) < len(kept):
            self._remove([server for server in kept if not server.restarting], now_ns)
        self._timeline.at(now_ns + self._interval_ns, self._decide)

    def _wanted(self, kept: list[SimServer], now_ns: int) -> int:
        busy_ns = {server: server.busy_ns(now_ns) for server in self._fleet.servers}
        busy = sum(busy_ns[server] - self._busy_ns.get(server, 0) for server in kept) / self._interval_ns
        self._busy_ns = busy_ns
        engines = [server.engine for server in kept if server.is_up]
        for engine in engines:
            engine.advance(now_ns)
        signals = {
            "queue": len(self._fleet.unrouted) + sum(engine.schedulers[0].num_waiting for engine in engines),
            "kv": sum(engine.schedulers[0].kv_usage for engine in engines),
            "utilization": busy,
        }
        # Replicas that are not up yet give no signal, which does not make them spare.
        starting = len(kept) if self._fleet.unrouted else 0
        in_use = bool(busy or self._fleet.unrouted)
        return max(math.ceil(signals[self._settings.autoscale] / self._target - 1e-9), in_use, starting)

    def _add(self, now_ns: int) -> None:
        """Takes back the one that is ready soonest."""
        order = [State.DRAINING, State.ASLEEP, State.STOPPED]
        spare = min(self._spare, key=lambda server: order.index(server.state), default=None)
        server = spare or self._fleet.new_server(self._fleet.servers[0].replica_spec)
        self._spare.pop(server, None)
        if server.state is State.DRAINING:
            server.enter(State.SERVING, now_ns)
        else:
            asleep = server.state is State.ASLEEP
            server.start(delay_ns(self._settings.wake_time) if asleep else self._fleet.cold_start_ns, now_ns)

    def _remove(self, candidates: list[SimServer], now_ns: int) -> None:
        if not candidates:
            return
        server = min(reversed(candidates), key=lambda each: each.views[0].load if each.is_up else -1)
        self._spare[server] = None
        if server.is_up:
            server.drain(partial(server.enter, State.ASLEEP if self._settings.wake_time else State.STOPPED), now_ns)
        else:
            server.enter(State.STOPPED, now_ns)
