"""A client, a gateway and fleets of replicas on one timeline."""

import gc
from collections.abc import Callable, Sequence

from testbed.config.settings import Settings
from testbed.config.units import MAX_NS, delay_ns
from testbed.errors import InputError
from testbed.policy.autoscaling.target_tracking import max_replicas
from testbed.policy.oracle import OracleTrace
from testbed.results.records import Period, ReplicaLog
from testbed.sim.autoscaler import Autoscaler
from testbed.sim.fleet import FleetPlan, SimFleet
from testbed.sim.gateway import Gateway
from testbed.sim.handoff import Handoff
from testbed.sim.links import Links
from testbed.sim.outages import Outages
from testbed.sim.server import SimContext
from testbed.sim.timeline import Timeline
from testbed.sim.wiring import Wiring
from testbed.workload.client import Client

_MAX_TIMER_EVENTS = 2_000_000


def is_elastic(settings: Settings, fleets: Sequence[Settings]) -> bool:
    """Whether replicas may come and go."""
    outages = settings.fail_at or settings.mtbf or settings.rolling_restart
    return bool(outages) or any(own.autoscale != "none" for own in fleets)


class Cluster:
    def __init__(
        self,
        client: Client,
        settings: Settings,
        plans: Sequence[FleetPlan],
        *,
        wiring: Wiring | None = None,
        future: OracleTrace | None = None,
        skip: bool = True,
        progress: Callable[[int], None] | None = None,
    ) -> None:
        """`plans` are one fleet, or with `wiring`, one for prefill and one for decode.

        `progress` hears how many requests have been sent. `skip=False` takes every step singly.
        """
        _check_timers(settings, plans, int(client.workload.arrival_ns[-1]))
        elastic = is_elastic(settings, [plan.settings for plan in plans])
        replicas = sum(replica_spec.replicas for plan in plans for replica_spec in plan.replica_specs)
        feedback = client.listens or settings.timeout or settings.max_queue or settings.rate_limit or future
        timeline = Timeline()
        self.world = SimContext(timeline, settings.seed, skip, bool(replicas > 1 or elastic or feedback), elastic)
        fleets = [SimFleet(plan, self.world) for plan in plans]
        self._gateway = gateway = Gateway(client, settings, timeline, fleets[-1], future, progress)
        self.links = Links(wiring, timeline) if wiring else None
        if self.links:
            Handoff(gateway, fleets[0], fleets[1], self.links, timeline)
        for fleet in fleets:
            if fleet.settings.autoscale != "none":
                Autoscaler(fleet, timeline, lambda: gateway.done)
        self.warnings = Outages(settings, fleets, self.world, lambda: gateway.done).warnings

    def run(self) -> list[ReplicaLog]:
        # Requests make no reference cycles, and looking for them in a long queue costs more than the queue.
        collecting = gc.isenabled()
        gc.disable()
        try:
            self._gateway.await_send()
            self.world.timeline.run()
            if not self.world.watched:
                self.world.servers[0].engine.advance(MAX_NS + MAX_NS // 4)
        finally:
            if collecting:
                gc.enable()
        schedulers = (own for server in self.world.servers if server.is_up for own in server.engine.schedulers)
        if self._gateway.last_ns > MAX_NS + MAX_NS // 4 or any(scheduler.has_work for scheduler in schedulers):
            raise InputError("The run would last over a century. Lower --step-time or --num-prompts.")
        return [self._gateway.log, *(log for server in self.world.servers for log in server.logs)]

    def periods(self) -> list[Period]:
        """Up to the end of the last request."""
        return [period for server in self.world.servers for period in server.periods(self._gateway.last_ns)]


def _check_timers(settings: Settings, plans: Sequence[FleetPlan], span_ns: int) -> None:
    for own in (plan.settings for plan in plans):
        horizon_ns = span_ns + delay_ns(own.cold_start)
        if own.autoscale != "none" and horizon_ns > _MAX_TIMER_EVENTS * delay_ns(own.autoscale_interval):
            raise InputError(f"--autoscale-interval makes over {_MAX_TIMER_EVENTS:,} decisions in this run. Raise it.")
        if settings.mtbf and horizon_ns * max_replicas(own) > _MAX_TIMER_EVENTS * delay_ns(settings.mtbf):
            raise InputError(f"--mtbf makes over {_MAX_TIMER_EVENTS:,} crashes in this run. Raise it.")
