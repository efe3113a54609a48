"""A client, a router and replicas on one timeline."""

import gc
from collections.abc import Callable, Sequence
from functools import partial

from testbed.config.units import MAX_NS
from testbed.cost.step_cost import StepCost
from testbed.errors import InputError, PolicyError
from testbed.policy.keys import PrefixKeys
from testbed.policy.request import Request
from testbed.policy.routing import Router
from testbed.policy.scheduler import Scheduler
from testbed.results.records import ReplicaLog
from testbed.sim.engines import SimulatedEngine
from testbed.sim.lockstep import Lockstep
from testbed.sim.replica import Replica
from testbed.sim.timeline import Phase, Timeline
from testbed.workload.client import Client

_REQUESTS_PER_PROGRESS_REPORT = 1024


class Cluster:
    def __init__(
        self,
        client: Client,
        schedulers: Sequence[Scheduler],
        router: Router,
        cost: StepCost,
        *,
        lockstep: int = 1,
        skip: bool = True,
        progress: Callable[[int], None] | None = None,
    ) -> None:
        """Each `lockstep` replicas in a row step together. `progress` hears how many requests have been sent.

        `skip=False` takes every step singly, for the same result.
        """
        self._client = client
        self._schedulers = schedulers
        self._router = router
        self._cost = cost
        self._progress = progress
        self._timeline = Timeline()
        on_finish = self._on_finish if client.limited else None
        self._lockstep = lockstep
        self._engines = [
            Lockstep(schedulers[first : first + lockstep], cost, on_finish)
            if lockstep > 1
            else Replica(schedulers[first], cost, on_finish, skip)
            for first in range(0, len(schedulers), lockstep)
        ]
        self._alarms: dict[SimulatedEngine, tuple[int, Phase]] = {}
        self._sending = False

    def run(self) -> list[ReplicaLog]:
        # Nothing here makes reference cycles, and looking for them in a long queue costs more than the queue.
        collecting = gc.isenabled()
        gc.disable()
        try:
            self._await_send()
            self._timeline.run()
            for engine in self._engines:
                engine.advance(MAX_NS + MAX_NS // 4)
        finally:
            if collecting:
                gc.enable()
        if any(scheduler.has_work for scheduler in self._schedulers):
            raise InputError("The run would last over a century. Lower --step-time or --num-prompts.")
        return [log for engine in self._engines for log in engine.logs]

    def _await_send(self) -> None:
        send_ns = self._client.next_send_ns()
        self._sending = send_ns is not None
        if send_ns is not None:
            self._timeline.at(send_ns, Phase.ARRIVE, partial(self._send, send_ns))

    def _send(self, now_ns: int) -> None:
        index = self._client.send(now_ns)
        workload = self._client.workload
        request = workload.request(index, PrefixKeys(workload.prefix(index)))
        if delay_ns := self._cost.front_end_ns(request.prompt_tokens):
            self._timeline.at(now_ns + delay_ns, Phase.ARRIVE, partial(self._arrive, request, now_ns + delay_ns))
        else:
            self._arrive(request, now_ns)
        if self._progress and index % _REQUESTS_PER_PROGRESS_REPORT == 0:
            self._progress(index)
        self._await_send()
        # An engine needs events of its own only while the client waits for an answer, which it must then
        # hear of on time. Otherwise the engine catches up whenever it is next read.
        if self._client.blocked:
            for engine in self._engines:
                engine.advance(now_ns)
                self._watch(engine)

    def _arrive(self, request: Request, now_ns: int) -> None:
        for engine in self._engines:
            engine.advance(now_ns)
        choice = self._router.route(request, self._schedulers) if len(self._schedulers) > 1 else 0
        if choice not in range(len(self._schedulers)):
            raise PolicyError(f"{type(self._router).__name__} chose replica {choice!r}, which does not exist")
        group, rank = divmod(choice, self._lockstep)
        engine = self._engines[group]
        engine.add(rank, request, now_ns)
        if self._client.blocked:
            self._watch(engine)
        if (delay_ns := self._client.workload.abort_delay_ns(request.id)) >= 0:
            abort_ns = now_ns + delay_ns
            self._timeline.at(abort_ns, Phase.ARRIVE, partial(self._abort, engine, rank, request, abort_ns))

    def _abort(self, engine: SimulatedEngine, rank: int, request: Request, now_ns: int) -> None:
        engine.advance(now_ns)
        if not request.finish_reason:
            engine.abort(rank, request, now_ns)
            if self._client.blocked:
                self._watch(engine)

    def _on_finish(self, request: Request) -> None:
        self._client.finished(request.finish_ns)
        if not self._sending:
            self._await_send()

    def _watch(self, engine: SimulatedEngine, arrivals_are_in: bool = False) -> None:
        """Sets an alarm for the next moment at which one of an engine's requests may end."""
        if engine.turn_ns is not None and not arrivals_are_in:
            alarm = (engine.turn_ns, Phase.PLAN)
        elif (change_ns := engine.next_change_ns()) is not None:
            alarm = (change_ns, Phase.COMPLETE)
        else:
            return
        if self._alarms.get(engine) != alarm:
            self._alarms[engine] = alarm
            self._timeline.at(*alarm, partial(self._ring, engine, alarm))

    def _ring(self, engine: SimulatedEngine, alarm: tuple[int, Phase]) -> None:
        if self._alarms.get(engine) is alarm:
            del self._alarms[engine]
            engine.advance(alarm[0])
            if self._client.blocked:
                self._watch(engine, arrivals_are_in=alarm[1] is Phase.PLAN)
