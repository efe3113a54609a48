"""The core's process: it reads its orders between steps, and reports each step's tokens. It never sees text."""

import gc
import heapq
import multiprocessing
import signal
import socket
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any, Protocol, cast

import msgspec
import zmq

from testbed.config.units import NS_PER_MS
from testbed.errors import InputError, PolicyError
from testbed.policy.plan import Plan
from testbed.policy.request import Request
from testbed.policy.scheduler import Scheduler
from testbed.serving.answers import Family, requests_for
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
    Refused,
    Reply,
    Report,
    ToCore,
    draft_totals,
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

    @property
    def tally(self) -> Counter[str]:
        """Has the running totals of `draft_totals`. It may be replaced while there is no work."""

    def front_end_ns(self, prompt_tokens: int) -> int:
        """How long after its arrival an order is to reach the scheduler, at the soonest."""

    def add(self, family: Family, params: SamplingParams, now_ns: int) -> Sequence[Answer]: ...

    def abort(self, request: Request, now_ns: int) -> None: ...

    def step(self) -> tuple[Plan, int, Iterable[Request]]:
        """Returns once a step has ended: its plan, its end, and at least the requests that got tokens from it."""

    def reset_prefix_cache(self) -> None: ...

    def sleep(self) -> None: ...

    def wake_up(self) -> None: ...


class WeightedEngine(ServedEngine, Protocol):
    """One that computes. The front end sends no other a grammar, or an order that pools."""

    def compile(self, grammar: str) -> Future[Any]:
        """Returns at once. The future's error is an `InputError`."""

    def add(
        self, family: Family, params: SamplingParams, now_ns: int, grammar: Any = None, pools: bool = False
    ) -> Sequence[Answer]:
        """`grammar` is what `compile` gave."""

    def fault(self, answer: Any) -> str | None:
        """Why an answer could not keep to its grammar, if it could not."""

    def embedding(self, answer: Any) -> bytes:
        """In float32, of an answer that pools and has ended."""


@dataclass(slots=True)
class _Open:
    answer: Answer
    order: int
    index: int
    # How many of its tokens the front end has.
    known: int
    constrained: bool
    pools: bool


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
        self._weighted = cast(WeightedEngine, engine)
        self._decode = msgspec.msgpack.Decoder(ToCore).decode
        self._ids = count()
        self._open: dict[Request, _Open] = {}
        self._families: dict[int, list[Request]] = {}
        # Orders that are not yet due at the scheduler, and when they are.
        self._held: dict[int, Order] = {}
        self._due: list[tuple[int, int]] = []
        # Those of them that wait for a grammar. Whichever thread has compiled one rings the bell.
        self._compiling: dict[int, Future[Any]] = {}
        self._bell, self._ringer = socket.socketpair()
        for end in (self._bell, self._ringer):
            end.setblocking(False)
        self._command: CommandName | None = None
        self._draft_totals = draft_totals(engine.ready.config)
        # The tally that was last reported, and what it then held.
        self._tally, self._reported = engine.tally, engine.tally.copy()

    def run(self) -> None:
        parent, poller = multiprocessing.parent_process(), zmq.Poller()
        assert parent
        poller.register(self._orders, zmq.POLLIN)
        poller.register(parent.sentinel, zmq.POLLIN)
        poller.register(self._bell.fileno(), zmq.POLLIN)
        # A full collection over all that is imported would stall a step.
        gc.freeze()
        self._send(self._engine.ready)
        while parent.sentinel not in (ready := dict(poller.poll(self._patience_ms()))):
            self._read()
            if self._compiling or self._bell.fileno() in ready:
                self._add_compiled()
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
            if (order := self._held.get(number)) and order.grammar:
                self._compiling[number] = self._weighted.compile(order.grammar)
                self._compiling[number].add_done_callback(self._ring)
            elif order:
                self._add(self._held.pop(number), due_ns)

    def _ring(self, _: object) -> None:
        with suppress(BlockingIOError):
            self._ringer.send(b".")

    def _add_compiled(self) -> None:
        with suppress(BlockingIOError):
            self._bell.recv(4096)
        for number in [number for number, future in self._compiling.items() if future.done()]:
            order, future = self._held.pop(number), self._compiling.pop(number)
            if isinstance(error := future.exception(), InputError):
                self._send(Refused(number, str(error)))
            else:
                self._add(order, time.monotonic_ns(), future.result())

    def _add(self, order: Order, due_ns: int, grammar: Any = None) -> None:
        params, config = SamplingParams(**order.params), self._engine.ready.config
        family = requests_for(
            order.token_ids, params, order.cache_salt, order.priority, config, self._ids, order.adapter
        )
        for request, _ in family:
            request.tenant = order.tenant
        self._families[order.id] = [request for request, _ in family]
        if order.grammar or order.pools:
            answers = self._weighted.add(family, params, due_ns, grammar, order.pools)
        else:
            answers = self._engine.add(family, params, due_ns)
        for index, answer in enumerate(answers):
            self._open[answer.request] = _Open(
                answer, order.id, index, len(order.token_ids), bool(order.grammar), order.pools
            )

    def _cancel(self, cancel: Cancel) -> None:
        self._held.pop(cancel.order, None)
        self._compiling.pop(cancel.order, None)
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
            if own.constrained and (fault := self._weighted.fault(answer)):
                self._cancel(Cancel(own.order, None))
                self._send(Refused(own.order, fault))
                continue
            own.known += len(new)
            logprobs = [[(token, one.logprob, one.rank) for token, one in each.items()] for each in answer.logprobs]
            answer.logprobs.clear()
            stop_token = answer.stop_reason if isinstance(answer.stop_reason, int) else None
            history = request.first_admitted_ns, request.cached_tokens, request.preemptions
            pieces.append(Piece(own.order, own.index, new, logprobs, reason, stop_token, *history))
            if own.pools:
                pieces[-1].token_ids, pieces[-1].embedding = [], self._weighted.embedding(answer)
            if reason:
                self._close(request)
        return pieces

    def _report(self, pieces: list[Piece], time_ns: int, tokens: int, preempted: int) -> None:
        scheduler = self._engine.scheduler
        load = len(scheduler.running), scheduler.num_waiting, scheduler.kv_usage
        self._send(Report(pieces, time_ns, tokens, preempted, *load, self._new_drafts() if self._draft_totals else []))

    def _new_drafts(self) -> list[int]:
        tally = self._engine.tally
        new = tally - self._reported if tally is self._tally else tally
        self._tally, self._reported = tally, tally.copy()
        return [new[name] for name in self._draft_totals]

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
