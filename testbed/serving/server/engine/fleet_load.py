"""Sends a workload to a fleet of real engines, on the wall clock, and keeps each one's records."""

import heapq
import time
from collections import Counter
from collections.abc import Callable

from testbed.config.units import NS_PER_MS, NS_PER_S
from testbed.errors import InputError
from testbed.policy.dispatch import seed_for
from testbed.policy.request import FinishReason, Request
from testbed.results.records import CRASHED, ReplicaLog
from testbed.serving.server.engine.fleet import Fleet, Replica
from testbed.serving.server.engine.fleet_client import FleetClient, OutputHandler
from testbed.serving.server.engine.messages import (
    EngineCoreFailed,
    EngineCoreOutputs,
    EngineCoreRequest,
    FromCore,
    NewRun,
    Refused,
    Reply,
    RequestTraits,
)
from testbed.serving.token_prompts import TokenPrompts
from testbed.workload.client import Client

_NOWHERE = -1


class FleetLoad(OutputHandler):
    """A token's time is the end of its step, as with one engine. A request's way to its core counts as waiting."""

    def __init__(self, fleet: Fleet, client: Client, prompts: TokenPrompts, seed: int, grammar: str | None) -> None:
        self._fleet, self._client, self._prompts, self._seed, self._grammar = fleet, client, prompts, seed, grammar
        self._fleet_client = FleetClient(fleet, self)
        self._logs = {number: ReplicaLog(number) for number in (*fleet.replicas, _NOWHERE)}
        self._steps: Counter[int] = Counter()
        # By index: the request, its tokens, and the replica that has given some.
        self._open: dict[int, tuple[Request, list[int]]] = {}
        self._answering: dict[int, int] = {}
        self._aborts: list[tuple[int, int]] = []
        self._asked: set[Replica] = set()
        self._origin_ns = self._done = self.last_ns = 0
        self.tally: Counter[str] = Counter()
        self.warnings: list[str] = []

    def run(self, progress: Callable[[int], None] | None = None) -> list[ReplicaLog]:
        """Raises `EngineError` if a replica cannot start again, and a core's `InputError` or `PolicyError`."""
        self._renew(page_in=True)
        self._fleet.reset_routers(self._seed, self._client.workload.tightest_limits())
        self.tally.clear()
        self._origin_ns = time.monotonic_ns()
        while (next_ns := self._deliver()) is not None or self._open:
            if progress:
                progress(self._done)
            wait_ns = None if next_ns is None else max(0, next_ns - self._now_ns())
            self._fleet.wait(None if wait_ns is None else wait_ns // NS_PER_MS)
            if wait_ns and wait_ns < NS_PER_MS:
                time.sleep(wait_ns / NS_PER_S)
        self._renew(page_in=False)
        return [log for number, log in self._logs.items() if number != _NOWHERE or len(log.column("id"))]

    def on_message(self, replica: Replica, message: FromCore) -> None:
        if isinstance(message, EngineCoreOutputs) and message.step and self._origin_ns:
            self._record(replica.id, message)
        elif isinstance(message, Reply):
            self.tally.update(message.tally)
            self._asked.discard(replica)
        elif isinstance(message, Refused):
            raise InputError(f"--structured-outputs: {message.message}")
        elif isinstance(message, EngineCoreFailed):
            if message.cause != "engine" or replica.state == "dead":
                raise message.error()
            self._asked.discard(replica)
            self.warnings.append(f"Replica {replica.id} died during the run, and was restarted: {message.message}")
        elif not isinstance(message, EngineCoreOutputs):
            self._ask(replica, [])

    def stream_has_begun(self, order: int) -> bool:
        return order in self._answering

    def start_over(self, order: int) -> None:
        """Has nothing to forget, since every request streams."""

    def lose(self, order: int, replica: Replica | None, why: str) -> None:
        self._end(order, self._now_ns(), CRASHED)

    def _now_ns(self) -> int:
        return time.monotonic_ns() - self._origin_ns

    def _ask(self, replica: Replica, lengths: list[int]) -> None:
        self._asked.add(replica)
        replica.link.send(NewRun(seed_for(self._seed, replica.id), self._client.workload.tightest_limits(), lengths))

    def _lengths_to_page_in(self, replica: Replica) -> list[int]:
        """Allows for twice a replica's even share of the load. All of it on each would take too much memory."""
        workload = self._client.workload
        lengths = sorted((workload.input_tokens + workload.output_tokens).tolist(), reverse=True)
        stride = max(1, replica.side.settings.replicas // 2)
        return lengths[::stride]

    def _renew(self, page_in: bool) -> None:
        """Empties every engine, and takes its tally."""
        for replica in self._fleet.serving():
            self._ask(replica, self._lengths_to_page_in(replica) if page_in else [])
        while self._asked or any(own.state == "starting" for own in self._fleet.replicas.values()):
            self._fleet.wait(None)

    def _deliver(self) -> int | None:
        """Sends every request and cancellation up to now. Returns when the next is due."""
        while True:
            while self._aborts and self._aborts[0][1] not in self._open:
                heapq.heappop(self._aborts)
            now_ns, send_ns = self._now_ns(), self._client.next_send_ns()
            abort_ns = self._aborts[0][0] if self._aborts else None
            if send_ns is not None and send_ns <= now_ns:
                self._send(self._client.send(send_ns), send_ns)
            elif abort_ns is not None and abort_ns <= now_ns:
                self._fleet_client.cancel(index := self._aborts[0][1])
                self._end(index, now_ns)
            else:
                return min((own for own in (send_ns, abort_ns) if own is not None), default=None)

    def _send(self, index: int, sent_ns: int) -> None:
        request, token_ids = self._open[index] = self._prompts.request(index)
        if not token_ids:
            request.finish_reason = FinishReason.REJECTED
            self._end(index, sent_ns)
            return
        if (delay_ns := self._client.workload.abort_delay_ns(index)) >= 0:
            heapq.heappush(self._aborts, (sent_ns + delay_ns, index))
        params = {"temperature": 0, "ignore_eos": True, "max_tokens": request.max_tokens}
        terms = self._prompts.salt, request.priority, request.tenant, request.adapter, self._grammar, False
        traits = RequestTraits(request.limits, request.session, request.predicted_tokens, request.stop_length)
        self._fleet_client.place(
            EngineCoreRequest(index, self._origin_ns + sent_ns, token_ids.copy(), params, *terms, traits)
        )

    def _record(self, replica: int, report: EngineCoreOutputs) -> None:
        (began_ns, *figures), step = report.step, self._steps[replica]
        self._logs[replica].steps.add_figures(figures, began_ns - self._origin_ns, report.time_ns - began_ns)
        self._steps[replica] += 1
        for piece in report.pieces:
            (request, token_ids), self._answering[piece.order] = self._open[piece.order], replica
            token_ids += piece.token_ids
            request.receive(step, 1)
            request.length, request.first_admitted_ns = len(token_ids), piece.admitted_ns - self._origin_ns
            request.cached_tokens, request.preemptions = piece.cached_tokens, piece.preemptions
            if piece.finish_reason:
                request.finish_reason = FinishReason(piece.finish_reason)
                self._end(piece.order, report.time_ns - self._origin_ns)

    def _end(self, index: int, now_ns: int, ending: int | None = None) -> None:
        request, _ = self._open.pop(index)
        request.finish_ns = now_ns
        self._logs[self._answering.pop(index, _NOWHERE)].finished(request, ending)
        self._client.finished(request, now_ns)
        self.last_ns = max(self.last_ns, now_ns)
        self._done += 1
