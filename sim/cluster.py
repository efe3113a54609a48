"""A client, a gateway and fleets of replicas on one timeline."""

import gc
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from testbed.config.settings import Settings
from testbed.config.units import MAX_NS, delay_ns
from testbed.errors import InputError
from testbed.policy.autoscaling.scaler import max_replicas
from testbed.policy.oracle import OracleTrace
from testbed.results.records import Period
from testbed.results.replica_log import ReplicaLog
from testbed.sim.fleet import FleetSpec, SimFleet
from testbed.sim.gateway import Gateway
from testbed.sim.outages import Outages
from testbed.sim.server import SimContext
from testbed.sim.timeline import Timeline
from testbed.workload.client import Client

if TYPE_CHECKING:
    from testbed.sim.kv_links import KVLinks
    from testbed.sim.links import Links
    from testbed.sim.migration import LinksBetween

_MAX_TIMER_EVENTS = 2_000_000
# A run must end by then, which leaves its last requests time to finish.
_END_OF_TIME_NS = MAX_NS + MAX_NS // 4


def is_elastic(settings: Settings, fleets: Sequence[Settings]) -> bool:
    """Returns whether replicas may come and go."""
    outages = settings.fail_at or settings.mtbf or settings.rolling_restart
    return bool(outages) or any(fleet.autoscale != "none" for fleet in fleets)


class Cluster:
    """One simulated run. The constructor joins its parts, and `run` plays it to the end."""

    # Between prefill and decode replicas, if there are such.
    links: "Links | None" = None

    def __init__(
        self,
        client: Client,
        settings: Settings,
        fleet_specs: Sequence[FleetSpec],
        *,
        kv_links: "KVLinks | None" = None,
        migration_links: "LinksBetween | None" = None,
        future: OracleTrace | None = None,
        skip: bool = True,
        progress: Callable[[int], None] | None = None,
    ) -> None:
        """`fleet_specs` are one fleet, or with `kv_links`, one for prefill and one for decode.

        With `migration_links`, the one fleet's migration policy moves requests over those.
        `progress` is called with how many requests have been sent. `skip=False` takes every step singly.
        """
        _check_timers(settings, fleet_specs, int(client.workload.arrival_ns[-1]))
        elastic = bool(migration_links) or is_elastic(settings, [fleet_spec.settings for fleet_spec in fleet_specs])
        replicas = sum(spec.replicas for fleet_spec in fleet_specs for spec in fleet_spec.replica_specs)
        has_feedback = client.listens or settings.timeout or settings.max_queue or settings.rate_limit or future
        watched = bool(replicas > 1 or elastic or has_feedback)
        timeline = Timeline()
        self.context = SimContext(timeline, settings.seed, skip, watched, elastic, settings.token_times)
        fleets = [SimFleet(fleet_spec, self.context) for fleet_spec in fleet_specs]
        self._gateway = gateway = Gateway(client, settings, timeline, fleets, future, progress)
        if gateway.dispatcher.has_admission or gateway.dispatcher.has_pd_router:
            self.context.watched = True
            for fleet in fleets:
                fleet.reads_backlog = True
        self.context.watched |= gateway.dispatcher.hears_of_ends
        self.prefill_ends: Sequence[int] = ()
        if kv_links:
            from testbed.sim.handoff import Handoff
            from testbed.sim.links import Links

            self.links = Links(kv_links, timeline)
            self.prefill_ends = Handoff(gateway, fleets[0], fleets[1], self.links, timeline).prefill_ends
        if migration_links:
            from testbed.sim.migration import Migrator

            Migrator(fleets[0], self.context, migration_links, lambda: gateway.done)
        for fleet in fleets:
            if fleet.settings.autoscale != "none":
                from testbed.sim.autoscaler import Autoscaler

                Autoscaler(fleet, timeline, lambda: gateway.done)
        self.warnings = Outages(settings, fleets, self.context, lambda: gateway.done).warnings

    def run(self) -> list[ReplicaLog]:
        """Returns the gateway's log, of requests that ended outside any replica, and then every replica's."""
        # Requests make no reference cycles, and looking for them in a long queue costs more than the queue.
        gc_was_enabled = gc.isenabled()
        gc.disable()
        try:
            self._gateway.schedule_next_send()
            self.context.timeline.run()
            if not self.context.watched:
                self.context.servers[0].engine.advance(_END_OF_TIME_NS)
        finally:
            if gc_was_enabled:
                gc.enable()
        live_engines = [server.engine for server in self.context.servers if server.is_up]
        has_work = any(scheduler.has_work for engine in live_engines for scheduler in engine.schedulers)
        if self._gateway.last_ns > _END_OF_TIME_NS or has_work:
            raise InputError("The run would last over a century. Lower --step-time or --num-prompts.")
        return [self._gateway.log, *(log for server in self.context.servers for log in server.logs)]

    def periods(self) -> list[Period]:
        """Returns the states that the replicas were in, up to the end of the last request."""
        return [period for server in self.context.servers for period in server.periods(self._gateway.last_ns)]


def _check_timers(settings: Settings, fleet_specs: Sequence[FleetSpec], span_ns: int) -> None:
    """Refuses autoscaling or crashes so frequent that they would take far longer to simulate than the requests."""
    for fleet_spec in fleet_specs:
        fleet = fleet_spec.settings
        horizon_ns = span_ns + delay_ns(fleet.cold_start)
        if fleet.autoscale != "none" and horizon_ns > _MAX_TIMER_EVENTS * delay_ns(fleet.autoscale_interval):
            raise InputError(f"--autoscale-interval makes over {_MAX_TIMER_EVENTS:,} decisions in this run. Raise it.")
        if settings.mtbf and horizon_ns * max_replicas(fleet) > _MAX_TIMER_EVENTS * delay_ns(settings.mtbf):
            raise InputError(f"--mtbf makes over {_MAX_TIMER_EVENTS:,} crashes in this run. Raise it.")
