"""The core's process: it reads its orders between steps, and reports each step's tokens. It never sees text."""

import gc
import heapq
import pickle
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any, cast

import msgspec
import zmq

from testbed.config.units import NS_PER_MS
from testbed.errors import EngineError, InputError, PolicyError
from testbed.policy.request import Request
from testbed.results.steps import step_figures
from testbed.serving.answers import SiblingRequests, requests_for
from testbed.serving.params import SamplingParams
from testbed.serving.server.engine.interface import OutputSequence, ServedEngine, WeightedEngine
from testbed.serving.server.engine.messages import (
    Cancel,
    Command,
    EngineCoreFailed,
    EngineCoreOutput,
    EngineCoreOutputs,
    EngineCoreRequest,
    FromCore,
    NewRun,
    Refused,
    Reply,
    ToCore,
    draft_totals,
)

_LAST_WORD_MS = 2000


@dataclass(slots=True)
class _Open:
    answer: OutputSequence
    order: int
    index: int
    # How many of its tokens the front end has.
    known: int
    constrained: bool
    pools: bool


@dataclass(slots=True)
class _Preparing:
    family: SiblingRequests
    grammar: Future[Any] | None
    kv: Future[Any] | None


def run_core(orders_address: str, reports_address: str) -> None:
    """A signal to the whole process group must not end it while the front end drains.

    Its input is a pipe from its parent, which gives the function that makes the engine. It ends when that closes.
    """
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    with zmq.Context() as context, context.socket(zmq.PULL) as orders, context.socket(zmq.PUSH) as reports:
        reports.sndhwm, reports.linger = 0, _LAST_WORD_MS
        orders.connect(orders_address)
        reports.connect(reports_address)
        encode = msgspec.msgpack.Encoder().encode
        try:
            EngineCoreProc(pickle.load(sys.stdin.buffer)(), orders, lambda message: reports.send(encode(message))).run()
        except (InputError, PolicyError) as error:
            reports.send(encode(EngineCoreFailed(str(error), "input" if isinstance(error, InputError) else "policy")))
        except EngineError as error:
            reports.send(encode(EngineCoreFailed(str(error))))
        except Exception as error:
            traceback.print_exc()
            reports.send(encode(EngineCoreFailed(repr(error))))


class EngineCoreProc:
    def __init__(self, engine: ServedEngine, orders: zmq.Socket[bytes], send: Callable[[FromCore], object]) -> None:
        self._engine, self._orders, self._send = engine, orders, send
        self._weighted = cast(WeightedEngine, engine)
        self._decode = msgspec.msgpack.Decoder(ToCore).decode
        self._ids = count()
        self._open: dict[Request, _Open] = {}
        self._families: dict[int, list[Request]] = {}
        # Orders that are not yet due at the scheduler, and when they are.
        self._held: dict[int, EngineCoreRequest] = {}
        self._due: list[tuple[int, int]] = []
        self._orders_read = 0
        self._last_params: tuple[dict[str, Any], SamplingParams] = {}, SamplingParams()
        # Those of them that wait for a grammar or for KV. Whichever thread has got one rings the bell.
        self._preparing: dict[int, _Preparing] = {}
        # By order: requests that have ended, and keep their blocks for another replica.
        self._keepers: dict[int, Request] = {}
        self._is_stalled = self._records_steps = False
        self._bell, self._ringer = socket.socketpair()
        for end in (self._bell, self._ringer):
            end.setblocking(False)
        self._command: Command | NewRun | None = None
        self._draft_totals = draft_totals(engine.ready.config)
        # The tally that was last reported, and what it then held.
        self._tally, self._reported = engine.tally, engine.tally.copy()

    def run(self) -> None:
        parent, poller, alarms = sys.stdin.fileno(), zmq.Poller(), self._engine.alarms
        for source in (self._orders, parent, self._bell.fileno(), *alarms):
            poller.register(source, zmq.POLLIN)
        # A full collection over all that is imported would stall a step.
        gc.freeze()
        self._send(self._engine.ready)
        while parent not in (ready := dict(poller.poll(self._patience_ms()))):
            if not ready.keys().isdisjoint(alarms):
                self._weighted.check()
            self._read()
            if self._preparing or self._bell.fileno() in ready:
                self._add_prepared()
            if self._engine.scheduler.has_work:
                self._step()
            else:
                self._report([], time.monotonic_ns(), 0, 0, [])
            if self._command:
                self._obey(self._command)

    def _step(self) -> None:
        began_ns = time.monotonic_ns()
        plan, end_ns, receivers = self._engine.step()
        self._is_stalled = not plan.tokens
        figures = [began_ns, *step_figures(plan)] if self._records_steps and plan.tokens else []
        self._report(self._pieces(receivers), end_ns, plan.tokens, len(plan.preempted), figures)

    def _patience_ms(self) -> int | None:
        if self._engine.scheduler.has_work and not self._is_stalled:
            return 0
        return max(0, (self._due[0][0] - time.monotonic_ns()) // NS_PER_MS + 1) if self._due else None

    def _read(self) -> None:
        while self._orders.get(zmq.EVENTS) == zmq.POLLIN:
            message = self._decode(self._orders.recv())
            if isinstance(message, EngineCoreRequest):
                self._held[message.id] = message
                self._orders_read += 1
                due_ns = message.arrival_ns + self._engine.front_end_ns(len(message.token_ids))
                heapq.heappush(self._due, (due_ns, message.id))
            elif isinstance(message, Cancel):
                self._cancel(message)
            else:
                self._command = message
        now_ns = time.monotonic_ns()
        while self._due and self._due[0][0] <= now_ns:
            due_ns, number = heapq.heappop(self._due)
            if (order := self._held.get(number)) and (order.grammar or order.kv_from):
                self._prepare(order)
            elif order:
                self._add(self._held.pop(number), self._family(order), due_ns)

    def _params(self, order: EngineCoreRequest) -> SamplingParams:
        """The prompts of one request have the same settings, whose long lists are slow to check."""
        if order.params != self._last_params[0]:
            self._last_params = order.params, SamplingParams(**order.params)
        return self._last_params[1]

    def _family(self, order: EngineCoreRequest) -> SiblingRequests:
        params, ready = self._params(order), self._engine.ready
        family = requests_for(
            order.token_ids, params, order.cache_salt, order.priority, ready.config, self._ids, order.adapter
        )
        for request, _ in family:
            order.describe(request)
            request.keeps_blocks = order.hands_over and bool(ready.kv_address)
        return family

    def _prepare(self, order: EngineCoreRequest) -> None:
        family = self._family(order)
        grammar = self._weighted.compile(order.grammar) if order.grammar else None
        kv = self._weighted.pull(family[0][0], order.kv_from) if order.kv_from else None
        self._preparing[order.id] = _Preparing(family, grammar, kv)
        for future in filter(None, (grammar, kv)):
            future.add_done_callback(self._ring)

    def _ring(self, _: object) -> None:
        with suppress(BlockingIOError):
            self._ringer.send(b".")

    def _add_prepared(self) -> None:
        with suppress(BlockingIOError):
            self._bell.recv(4096)
        for number, own in list(self._preparing.items()):
            if all(future.done() for future in (own.grammar, own.kv) if future):
                del self._preparing[number]
                order = self._held.pop(number)
                if own.grammar and isinstance(error := own.grammar.exception(), InputError):
                    self._send(Refused(number, str(error)))
                else:
                    results = (future.result() if future else None for future in (own.grammar, own.kv))
                    self._add(order, own.family, time.monotonic_ns(), *results)

    def _add(
        self, order: EngineCoreRequest, family: SiblingRequests, due_ns: int, grammar: Any = None, kv: Any = None
    ) -> None:
        params = self._params(order)
        self._families[order.id] = [request for request, _ in family]
        if order.grammar or order.pools or kv:
            answers = self._weighted.add(family, params, due_ns, grammar, order.pools, kv)
        else:
            answers = self._engine.add(family, params, due_ns)
        for index, answer in enumerate(answers):
            self._open[answer.request] = _Open(
                answer, order.id, index, len(order.token_ids), bool(order.grammar), order.pools
            )

    def _cancel(self, cancel: Cancel) -> None:
        self._held.pop(cancel.order, None)
        self._preparing.pop(cancel.order, None)
        if keeper := self._keepers.pop(cancel.order, None):
            self._weighted.free_held_blocks(keeper)
        for index, request in enumerate(self._families.get(cancel.order, ())):
            if cancel.index in (None, index) and request in self._open:
                if not request.finish_reason:
                    self._engine.abort(request, time.monotonic_ns())
                self._close(request)

    def _close(self, request: Request) -> None:
        order = self._open.pop(request).order
        if not any(own in self._open for own in self._families[order]):
            del self._families[order]

    def _pieces(self, receivers: Iterable[Request]) -> list[EngineCoreOutput]:
        pieces = []
        for request in receivers:
            if not (own := self._open.get(request)) or not (new := own.answer.token_ids[own.known :]):
                continue
            answer, reason = own.answer, request.finish_reason
            if own.constrained and (fault := self._weighted.error(answer)):
                self._cancel(Cancel(own.order, None))
                self._send(Refused(own.order, fault))
                continue
            own.known += len(new)
            logprobs = [[(token, one.logprob, one.rank) for token, one in each.items()] for each in answer.logprobs]
            answer.logprobs.clear()
            stop_token = answer.stop_reason if isinstance(answer.stop_reason, int) else None
            history = request.first_admitted_ns, request.cached_tokens, request.preemptions
            pieces.append(EngineCoreOutput(own.order, own.index, new, logprobs, reason, stop_token, *history))
            if own.pools:
                pieces[-1].token_ids, pieces[-1].embedding = [], self._weighted.embedding(answer)
            if reason:
                if request.keeps_blocks:
                    self._keepers[own.order] = request
                self._close(request)
        return pieces

    def _report(
        self, pieces: list[EngineCoreOutput], time_ns: int, tokens: int, preempted: int, step: list[int]
    ) -> None:
        scheduler = self._engine.scheduler
        load = len(scheduler.running), scheduler.num_waiting, scheduler.kv_usage
        drafts, orders = self._new_drafts() if self._draft_totals else [], self._orders_read - len(self._held)
        self._send(
            EngineCoreOutputs(pieces, time_ns, tokens, preempted, *load, drafts, orders, step, scheduler.backlog)
        )

    def _new_drafts(self) -> list[int]:
        tally = self._engine.tally
        new = tally - self._reported if tally is self._tally else tally
        self._tally, self._reported = tally, tally.copy()
        return [new[name] for name in self._draft_totals]

    def _obey(self, command: Command | NewRun) -> None:
        """All but a reset wait for the open requests, since the front end takes no more."""
        reply, is_busy = Reply(None), self._held or self._keepers
        if command == Command("reset_prefix_cache") and (self._open or is_busy):
            reply.refusal = "Requests are open, and they hold blocks. Try again when they have ended."
        elif self._engine.scheduler.has_work or is_busy:
            return
        elif isinstance(command, NewRun):
            reply.tally, self._records_steps = dict(self._engine.tally), True
            self._weighted.new_run(command.seed, command.limits)
            self._weighted.page_in(command.lengths)
        else:
            gc.unfreeze()
            try:
                getattr(self._engine, command.name)()
            except InputError as error:
                reply.refusal = str(error)
            gc.freeze()
        self._command = None
        self._send(reply)


if __name__ == "__main__":
    run_core(*sys.argv[1:])
