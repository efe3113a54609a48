"""A client, a router and replicas on one timeline."""

from collections.abc import Callable, Sequence
from functools import partial

from testbed.cost.step_cost import StepCost
from testbed.errors import PolicyError
from testbed.policy.keys import PrefixKeys
from testbed.policy.request import Request
from testbed.policy.routing import Router
from testbed.policy.scheduler import Scheduler
from testbed.results.records import ReplicaLog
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
        skip: bool = True,
        progress: Callable[[int], None] | None = None,
    ) -> None:
        """`skip=False` takes every step singly, for the same result. `progress` hears how many have been sent."""
        self._client = client
        self._schedulers = schedulers
        self._router = router
        self._cost = cost
        self._progress = progress
        self._timeline = Timeline()
        # Only a client that waits for answers must hear of them on time. Otherwise a replica needs no
        # events of its own: it catches up whenever it is next read.
        on_finish = self._on_finish if client.limited else None
        self._replicas = [Replica(scheduler, cost, on_finish, skip) for scheduler in schedulers]
        self._alarms: dict[Replica, tuple[int, Phase]] = {}
        self._sending = False

    def run(self) -> list[ReplicaLog]:
        self._await_send()
        self._timeline.run()
        for replica in self._replicas:
            replica.drain()
        return [replica.log for replica in self._replicas]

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

    def _arrive(self, request: Request, now_ns: int) -> None:
        for replica in self._replicas:
            replica.advance(now_ns)
        choice = self._router.route(request, self._schedulers) if len(self._replicas) > 1 else 0
        if choice not in range(len(self._replicas)):
            raise PolicyError(f"{type(self._router).__name__} chose replica {choice!r}, which does not exist")
        replica = self._replicas[choice]
        replica.add(request, now_ns)
        if self._client.limited:
            self._watch(replica)
        if (delay_ns := self._client.workload.abort_delay_ns(request.id)) >= 0:
            abort_ns = now_ns + delay_ns
            self._timeline.at(abort_ns, Phase.ARRIVE, partial(self._abort, replica, request, abort_ns))

    def _abort(self, replica: Replica, request: Request, now_ns: int) -> None:
        replica.advance(now_ns)
        if not request.finish_reason:
            replica.abort(request, now_ns)
            if self._client.limited:
                self._watch(replica)

    def _on_finish(self, request: Request) -> None:
        self._client.finished(request.finish_ns)
        if not self._sending:
            self._await_send()

    def _watch(self, replica: Replica, arrivals_are_in: bool = False) -> None:
        """Sets an alarm for the next moment at which one of a replica's requests may end."""
        if replica.turn_ns is not None and not arrivals_are_in:
            alarm = (replica.turn_ns, Phase.PLAN)
        elif (change_ns := replica.next_change_ns()) is not None:
            alarm = (change_ns, Phase.COMPLETE)
        else:
            return
        if self._alarms.get(replica) != alarm:
            self._alarms[replica] = alarm
            self._timeline.at(*alarm, partial(self._ring, replica, alarm))

    def _ring(self, replica: Replica, alarm: tuple[int, Phase]) -> None:
        if self._alarms.get(replica) is alarm:
            del self._alarms[replica]
            replica.advance(alarm[0])
            self._watch(replica, arrivals_are_in=alarm[1] is Phase.PLAN)
