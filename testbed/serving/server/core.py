"""The core's process: it reads its orders between steps, and reports each step's tokens. It never sees text."""

import gc
import heapq
import multiprocessing
import signal
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Protocol

import msgspec
import zmq

from testbed.config.units import NS_PER_MS
from testbed.errors import InputError, PolicyError
from testbed.policy.plan import Plan
from testbed.policy.request import Request
from testbed.policy.scheduler import Scheduler
from testbed.serving.answers import requests_for
from testbed.serving.outputs import Logprob
from testbed.serving.params import SamplingParams
from testbed.serving.server.messages import (
    Cancel,
    CommandName,
    Failed,
    FromCore,
    Order,
    Piece,
    Ready,
    Reply,
    Report,
    ToCore,
)

_LAST_WORD_MS = 2000


class Answer(Protocol):
    request: Request
    # The prompt, and then the output.
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]]
    stop_reason: int | str | None


class ServedEngine(Protocol):
    """The real engine or a simulated one. The commands come only while it has no work."""

    ready: Ready

    @property
    def scheduler(self) -> Scheduler: ...

    def front_end_ns(self, prompt_tokens: int) -> int:
        """How long after its arrival an order is to reach the scheduler, at the soonest."""

    def add(self, family: Sequence[tuple[Request, list[int]]], params: SamplingParams, now_ns: int) -> Sequence[Answer]:
        """Takes what `requests_for` gave."""

    def abort(self, request: Request, now_ns: int) -> None: ...

    def step(self) -> tuple[Plan, int, Iterable[Request]]:
        """Returns once a step has ended: its plan, its end, and at least the requests that got tokens from it."""

    def reset_prefix_cache(self) -> None: ...

    def sleep(self) -> None: ...

    def wake_up(self) -> None: ...


@dataclass(slots=True)
class _Open:
    answer: Answer
    order: int
    index: int
    # How many of its tokens the front end has.
    known: int


def run_core(make_engine: Callable[[], ServedEngine], orders_address: str, reports_address: str) -> None:
    """A signal to the whole process group must not end it while the front end drains. It ends with its parent."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    with zmq.Context() as context, context.socket(zmq.PULL) as orders, context.socket(zmq.PUSH) as reports:
        reports.sndhwm, reports.linger = 0, _LAST_WORD_MS
        orders.connect(orders_address)
        reports.connect(reports_address)
        encode = msgspec.msgpack.Encoder().encode
        try:
            Core(make_engine(), orders, lambda message: reports.send(encode(message))).run()
        except (InputError, PolicyError) as error:
            reports.send(encode(Failed(str(error), isinstance(error, InputError))))
        except Exception as error:
            traceback.print_exc()
            reports.send(encode(Failed(repr(error), False)))


class Core:
    def __init__(self, engine: ServedEngine, orders: zmq.Socket[bytes], send: Callable[[FromCore], object]) -> None:
        self._engine, self._orders, self._send = engine, orders, send
        self._decode = msgspec.msgpack.Decoder(ToCore).decode
        self._ids = count()
        self._open: dict[Request, _Open] = {}
        self._families: dict[int, list[Request]] = {}
        # Orders that are not yet due at the scheduler, and when they are.
        self._held: dict[int, Order] = {}
        self._due: list[tuple[int, int]] = []
        self._command: CommandName | None = None

    def run(self) -> None:
        parent, poller = multiprocessing.parent_process(), zmq.Poller()
        assert parent
        poller.register(self._orders, zmq.POLLIN)
        poller.register(parent.sentinel, zmq.POLLIN)
        # A full collection over all that is imported would stall a step.
        gc.freeze()
        self._send(self._engine.ready)
        while parent.sentinel not in dict(poller.poll(self._patience_ms())):
            self._read()
            if self._engine.scheduler.has_work:
                plan, end_ns, receivers = self._engine.step()
                self._report(self._pieces(receivers), end_ns, plan.tokens, len(plan.preempted))
            else:
                self._report([], time.monotonic_ns(), 0, 0)
            if self._command:
                self._obey(self._command)

    def _patience_ms(self) -> int | None:
        if self._engine.scheduler.has_work:
            return 0
        return max(0, (self._due[0][0] - time.monotonic_ns()) // NS_PER_MS + 1) if self._due else None

    def _read(self) -> None:
        while self._orders.get(zmq.EVENTS) == zmq.POLLIN:
            message = self._decode(self._orders.recv())
            if isinstance(message, Order):
                self._held[message.id] = message
                due_ns = message.arrival_ns + self._engine.front_end_ns(len(message.token_ids))
                heapq.heappush(self._due, (due_ns, message.id))
            elif isinstance(message, Cancel):
                self._cancel(message)
            else:
                self._command = message.name
        now_ns = time.monotonic_ns()
        while self._due and self._due[0][0] <= now_ns:
            due_ns, number = heapq.heappop(self._due)
            if order := self._held.pop(number, None):
                self._add(order, due_ns)

    def _add(self, order: Order, due_ns: int) -> None:
        params, config = SamplingParams(**order.params), self._engine.ready.config
        family = requests_for(order.token_ids, params, order.cache_salt, order.priority, config, self._ids)
        for request, _ in family:
            request.tenant = order.tenant
        self._families[order.id] = [request for request, _ in family]
        for index, answer in enumerate(self._engine.add(family, params, due_ns)):
            self._open[answer.request] = _Open(answer, order.id, index, len(order.token_ids))

    def _cancel(self, cancel: Cancel) -> None:
        self._held.pop(cancel.order, None)
        for index, request in enumerate(self._families.get(cancel.order, ())):
            if cancel.index in (None, index) and request in self._open:
                if not request.finish_reason:
                    self._engine.abort(request, time.monotonic_ns())
                self._close(request)

    def _close(self, request: Request) -> None:
        order = self._open.pop(request).order
        if not any(own in self._open for own in self._families[order]):
            del self._families[order]

    def _pieces(self, receivers: Iterable[Request]) -> list[Piece]:
        pieces = []
        for request in receivers:
            if not (own := self._open.get(request)) or not (new := own.answer.token_ids[own.known :]):
                continue
            answer, reason = own.answer, request.finish_reason
            own.known += len(new)
            logprobs = [[(token, one.logprob, one.rank) for token, one in each.items()] for each in answer.logprobs]
            answer.logprobs.clear()
            stop_token = answer.stop_reason if isinstance(answer.stop_reason, int) else None
            history = request.first_admitted_ns, request.cached_tokens, request.preemptions
            pieces.append(Piece(own.order, own.index, new, logprobs, reason, stop_token, *history))
            if reason:
                self._close(request)
        return pieces

    def _report(self, pieces: list[Piece], time_ns: int, tokens: int, preempted: int) -> None:
        scheduler = self._engine.scheduler
        load = len(scheduler.running), scheduler.num_waiting, scheduler.kv_usage
        self._send(Report(pieces, time_ns, tokens, preempted, *load))

    def _obey(self, name: CommandName) -> None:
        """Sleep waits for the open requests, since the front end takes no more."""
        refusal = None
        if name == "reset_prefix_cache" and (self._open or self._held):
            refusal = "Requests are open, and they hold blocks. Try again when they have ended."
        elif self._engine.scheduler.has_work or self._held:
            return
        else:
            gc.unfreeze()
            try:
                getattr(self._engine, name)()
            except InputError as error:
                refusal = str(error)
            gc.freeze()
        self._command = None
        self._send(Reply(refusal))
