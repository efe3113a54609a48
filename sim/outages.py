"""Crashes and rolling restarts."""

import random
from collections.abc import Callable, Sequence
from functools import partial

from testbed.config.settings import Settings
from testbed.config.units import NS_PER_S, delay_ns, parse_duration_ns
from testbed.errors import InputError
from testbed.policy.autoscaling.target_tracking import max_replicas
from testbed.sim.fleet import SimFleet
from testbed.sim.server import SimContext, SimServer, State


def planned_crashes(settings: Settings, replicas: int) -> list[tuple[int, int]]:
    """The time and the replica of each `--fail-at`. Raises `InputError`."""
    crashes = []
    for text in settings.fail_at:
        time, colon, replica = (part.strip() for part in text.partition(":"))
        try:
            time_ns = parse_duration_ns(time, allow_zero=True)
        except ValueError as error:
            raise InputError(f"--fail-at {text[:40]}: {error}.") from None
        if colon and replica not in map(str, range(replicas)):
            raise InputError(f"--fail-at {text[:40]}: after the colon, name a replica from 0 to {replicas - 1}.")
        crashes.append((time_ns, int(replica or 0)))
    return crashes


class Outages:
    """A replica that crashes loses its requests and its cache, and serves again after a cold start."""

    def __init__(
        self, settings: Settings, fleets: Sequence[SimFleet], world: SimContext, done: Callable[[], bool]
    ) -> None:
        self.warnings: list[str] = []
        self._fleets = fleets
        self._world = world
        self._done = done
        for time_ns, replica in planned_crashes(settings, len(world.servers)):
            world.timeline.at(time_ns, partial(self._planned_crash, world.servers[replica]))
        if settings.mtbf:
            self._random = random.Random(f"crashes {world.seed}")
            self._places = sum(max(max_replicas(fleet.settings), len(fleet.servers)) for fleet in fleets)
            self._mean_gap_ns = delay_ns(settings.mtbf) / self._places
            self._await_crash(0)
        if settings.rolling_restart:
            world.timeline.at(delay_ns(settings.rolling_restart), self._begin_restarts)

    def _cold_start_ns(self, server: SimServer) -> int:
        return next(fleet for fleet in self._fleets if server in fleet.servers).cold_start_ns

    def _crash(self, server: SimServer, now_ns: int) -> None:
        self._world.tally["replica_failures"] += 1
        server.crash(self._cold_start_ns(server), now_ns)

    def _planned_crash(self, server: SimServer, now_ns: int) -> None:
        if server.is_up and not self._done():
            self._crash(server, now_ns)
        else:
            cause = "the run was over" if self._done() else f"replica {server.id} was not up"
            self.warnings.append(f"--fail-at {now_ns / NS_PER_S:g}s did nothing: {cause}.")

    def _await_crash(self, now_ns: int) -> None:
        self._world.timeline.at(now_ns + round(self._random.expovariate(1 / self._mean_gap_ns)), self._random_crash)

    def _random_crash(self, now_ns: int) -> None:
        """One Poisson process over all places for a replica is one for each."""
        if not self._done():
            servers, place = self._world.servers, self._random.randrange(self._places)
            if place < len(servers) and servers[place].is_up:
                self._crash(servers[place], now_ns)
            self._await_crash(now_ns)

    def _begin_restarts(self, now_ns: int) -> None:
        if self._done():
            self.warnings.append("--rolling-restart did nothing: the run was over.")
        else:
            self._restart_next(self._world.servers[::-1], now_ns)

    def _restart_next(self, remaining: list[SimServer], now_ns: int) -> None:
        """Each drains and starts afresh, and the next follows once it serves."""
        while remaining and remaining[-1].state is not State.SERVING:
            remaining.pop()
        if remaining and not self._done():
            server = remaining.pop()

            def restart(at_ns: int) -> None:
                server.restarting, cold_start_ns = False, self._cold_start_ns(server)
                server.start(cold_start_ns, at_ns)
                self._world.timeline.at(at_ns + cold_start_ns, partial(self._restart_next, remaining))

            server.restarting = True
            server.drain(restart, now_ns)
