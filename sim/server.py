"""One engine on the timeline: its life from start to stop, its alarms, and its reports to the router."""

import heapq
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from typing import Any, Protocol, cast

from testbed.policy.core.scheduler import Scheduler
from testbed.policy.request import Request
from testbed.policy.routers.base import ReplicaView
from testbed.results.records import Period, ReplicaLog
from testbed.sim.attempt import Attempt
from testbed.sim.drafts import Acceptance
from testbed.sim.engines import SimulatedEngine
from testbed.sim.lockstep import Lockstep
from testbed.sim.replica_spec import ReplicaSpec
from testbed.sim.single_rank import SingleRankEngine
from testbed.sim.timeline import COMPLETE, PLAN, TIME_SHIFT, Timeline


class State(StrEnum):
    STARTING = "starting"
    SERVING = "serving"
    DRAINING = "draining"
    ASLEEP = "asleep"
    STOPPED = "stopped"


@dataclass
class SimContext:
    """What all servers of a run share."""

    timeline: Timeline
    seed: int
    # With False every step is taken singly, for the same result.
    skip: bool
    # Whether anybody must hear of an engine's changes on time. If not, it catches up when it is next read.
    watched: bool
    # Whether servers may crash or drain, and so must know their requests.
    elastic: bool
    servers: list["SimServer"] = field(default_factory=list)
    tally: Counter[str] = field(default_factory=Counter)


class Owner(Protocol):
    """The fleet that a server is part of."""

    on_finish: Callable[[ReplicaLog, Attempt], None]
    on_crash: Callable[[ReplicaLog, Attempt, int], None]
    on_admit: Callable[[Attempt, int], None] | None
    # Hears that an attempt with so many cached tokens needs the rest of its KV.
    on_pull: Callable[[Attempt, int, int], None] | None
    reads_backlog: bool

    def report(
        self, view: ReplicaView, running: int, waiting: int, kv_usage: float, backlog: int, now_ns: int
    ) -> None: ...

    def regroup(self, now_ns: int) -> None: ...


class SimServer:
    """It keeps its ids and its logs when it restarts, and gets new schedulers."""

    engine: SimulatedEngine

    def __init__(self, replica_spec: ReplicaSpec, owner: Owner, world: SimContext) -> None:
        self.replica_spec = replica_spec
        self.id: int = world.servers[-1].logs[-1].replica + 1 if world.servers else 0
        self.logs: list[ReplicaLog] = [ReplicaLog(self.id + rank) for rank in range(replica_spec.lockstep)]
        self.views: list[ReplicaView] = []
        self.state = State.STOPPED
        # What to do once it has drained.
        self.then: Callable[[int], None] | None = None
        # Whether it is draining for a restart.
        self.restarting = False
        world.servers.append(self)
        self._owner = owner
        self._world = world
        self._changes: list[tuple[State, int]] = []
        self._acceptance = Acceptance(replica_spec.drafting, f"drafts {world.seed} {self.id}", world.tally)
        self._open: dict[Attempt, None] = {}
        self._timeline = world.timeline
        self._timeline.bells[self.id] = self._ring
        # The moment of its one alarm: the next at which a request may be admitted, be preempted or end.
        self._alarm = -1
        # For each rank, its scheduler, its view, and its last report: running, waiting, backlog and KV use.
        self._reported: list[list[Any]] = []
        # The time that it has had requests, less the present time if it has any now.
        self._busy_ns = 0
        self._busy = self._heard_of_ends = False

    @property
    def is_up(self) -> bool:
        return self.state in (State.SERVING, State.DRAINING)

    def busy_ns(self, now_ns: int) -> int:
        return self._busy_ns + self._busy * now_ns

    def periods(self, end_ns: int) -> list[Period]:
        ends_ns = [min(end_ns, time_ns) for _, time_ns in self._changes[1:]] + [end_ns]
        return [
            Period(log.replica, state.value, from_ns, to_ns)
            for log in self.logs
            for (state, from_ns), to_ns in zip(self._changes, ends_ns, strict=True)
            if state is not State.STOPPED and from_ns < to_ns
        ]

    def enter(self, state: State, now_ns: int) -> None:
        self.state, self.then = state, None
        self._changes.append((state, now_ns))
        if not self.is_up:
            self._alarm = -1
            self._set_busy(False, now_ns)
        self._owner.regroup(now_ns)

    def start(self, delay_ns: int, now_ns: int) -> None:
        self.enter(State.STARTING, now_ns)
        changes = len(self._changes)
        # Steps that were cut off are in the log, whose times must not go back.
        ready_ns = max(now_ns + delay_ns, self.engine.planned_until_ns if self.views else 0)
        self._timeline.at(ready_ns, lambda at: self.boot(at) if len(self._changes) == changes else None)

    def boot(self, now_ns: int) -> None:
        """Starts serving, with an empty cache."""
        replica_spec, world = self.replica_spec, self._world
        schedulers = [
            Scheduler(
                replica_spec.config, replica_spec.policies(log.replica), tier=replica_spec.tier(), tally=world.tally
            )
            for log in self.logs
        ]
        if self.views:
            for new, old in zip(schedulers, self.engine.schedulers, strict=True):
                new.step = old.step
        kind = Lockstep if replica_spec.lockstep > 1 else partial(SingleRankEngine, skip=world.skip)
        self.engine = kind(schedulers, self.logs, replica_spec.cost, self._finished, self._acceptance)
        self.views = [ReplicaView(log.replica, replica_spec.config, replica_spec.device) for log in self.logs]
        self._reported = [[*each, 0, 0, 0, 0.0] for each in zip(schedulers, self.views, strict=True)]
        self.enter(State.SERVING, now_ns)

    def drain(self, then: Callable[[int], None], now_ns: int) -> None:
        """Takes no more requests, and calls `then` when it has none."""
        self.enter(State.DRAINING, now_ns)
        self.then = then
        self._report(now_ns)

    def crash(self, restart_ns: int, now_ns: int) -> None:
        self.engine.advance(now_ns)
        lost, self._open, then = self._open, {}, self.then
        for attempt in lost:
            if not attempt.finish_reason:
                self.engine.schedulers[attempt.rank].abort(attempt, now_ns)
            attempt.server = None
        if then:
            then(now_ns)
        else:
            self.start(restart_ns, now_ns)
        for attempt in lost:
            self._owner.on_crash(self.logs[attempt.rank], attempt, now_ns)

    def add(self, rank: int, attempt: Attempt, now_ns: int) -> None:
        self.engine.advance(now_ns)
        attempt.server, attempt.rank = self, rank
        if self._world.elastic:
            self._open[attempt] = None
        self.engine.add(rank, attempt, now_ns)
        self._disturbed(now_ns)

    def abort(self, attempt: Attempt, now_ns: int) -> None:
        self.engine.advance(now_ns)
        if not attempt.finish_reason:
            self.engine.abort(attempt.rank, attempt, now_ns)
            self._disturbed(now_ns)

    def free_held_blocks(self, leg: Attempt, now_ns: int) -> None:
        self.engine.advance(now_ns)
        self.engine.free_held_blocks(leg.rank, leg, now_ns)
        self._forget(leg)
        # Its KV use has fallen although no count has changed, so the last report must not stand.
        self._reported[leg.rank][2] = -1
        self._disturbed(now_ns)

    def receive_kv(self, attempt: Attempt, now_ns: int) -> None:
        self.engine.advance(now_ns)
        if not attempt.finish_reason:
            self.engine.receive_kv(attempt.rank, attempt, now_ns)
            self._disturbed(now_ns)

    def _finished(self, rank: int, request: Request) -> None:
        attempt, self._heard_of_ends = cast(Attempt, request), True
        if not (attempt.keeps_blocks and attempt in self.engine.schedulers[rank].held):
            self._forget(attempt)
        self._owner.on_finish(self.logs[rank], attempt)

    def _forget(self, attempt: Attempt) -> None:
        attempt.server = None
        if self._open:
            del self._open[attempt]

    def _disturbed(self, now_ns: int) -> None:
        if self._world.watched:
            if self.engine.turn_ns is not None:
                self._set_alarm((now_ns << TIME_SHIFT) + PLAN + self.id)
            elif (change_ns := self.engine.next_change_ns()) is not None:
                self._set_alarm((change_ns << TIME_SHIFT) + COMPLETE + self.id)
            self._report(now_ns)

    def _set_alarm(self, moment: int) -> None:
        if moment != self._alarm:
            self._alarm = moment
            heapq.heappush(self._timeline.alarms, moment)

    def _ring(self, moment: int) -> None:
        if moment != self._alarm:
            return
        engine, timeline, now_ns = self.engine, self._timeline, moment >> TIME_SHIFT
        if not moment & PLAN:
            engine.advance(now_ns)
            if self._heard_of_ends:
                self._report(now_ns)
                if moment != self._alarm:
                    return
            moment += PLAN
            if timeline.next_event < moment or (timeline.alarms and timeline.alarms[0] < moment):
                self._set_alarm(moment)
                return
        if (change_ns := engine.next_change_ns()) is None:
            self._alarm = -1
        else:
            self._alarm = (change_ns << TIME_SHIFT) + COMPLETE + self.id
            heapq.heappush(timeline.alarms, self._alarm)
        if on_admit := self._owner.on_admit:
            for chunk in (c for scheduler in engine.schedulers for plan in scheduler.in_flight for c in plan.admitted):
                on_admit(cast(Attempt, chunk.request), now_ns)
        if on_pull := self._owner.on_pull:
            for scheduler in engine.schedulers:
                for request, cached_tokens in scheduler.take_pulls():
                    on_pull(cast(Attempt, request), cached_tokens, now_ns)
        self._report(now_ns)

    def _report(self, now_ns: int) -> None:
        self._heard_of_ends = False
        for last in self._reported:
            scheduler, view, running, waiting, backlog, kv_usage = last
            if waiting != scheduler.num_waiting or running != len(scheduler.running):
                running, waiting, kv_usage = len(scheduler.running), scheduler.num_waiting, scheduler.kv_usage
                backlog = scheduler.backlog if self._owner.reads_backlog else 0
                last[2:] = running, waiting, backlog, kv_usage
                self._owner.report(view, running, waiting, kv_usage, backlog, now_ns)
                if self._busy != (running + waiting > 0):
                    self._set_busy(not self._busy, now_ns)
            elif backlog and backlog != (left := scheduler.backlog):
                last[4] = left
                self._owner.report(view, running, waiting, kv_usage, left, now_ns)
        if self.then and not self._open:
            self.then(now_ns)

    def _set_busy(self, busy: bool, now_ns: int) -> None:
        self._busy_ns += (self._busy - busy) * now_ns
        self._busy = busy
