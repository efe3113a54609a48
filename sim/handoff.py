"""Disaggregation: one replica computes a prompt, a link carries its KV, and another replica decodes."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from testbed.policy.request import FinishReason, Parked
from testbed.results.records import CRASHED, QUEUE_FULL, REJECTED, ReplicaLog
from testbed.sim.attempt import Attempt
from testbed.sim.fleet import Fleet
from testbed.sim.gateway import Gateway
from testbed.sim.timeline import Timeline


@dataclass
class Link:
    """Carries one prompt's KV at a time, in the order in which prefills end."""

    # The time to carry a prompt of so many tokens.
    transfer_ns: Callable[[int], int]
    # How many pieces can be sent as they are computed: 1, or the layers.
    pieces: int = 1
    transfers: int = 0
    busy_ns: int = 0
    # From the ends of prefills to the arrivals of their KV.
    delays_ns: int = 0
    free_ns: int = 0

    def send(self, tokens: int, began_ns: int, ended_ns: int) -> int:
        """When the KV of a prefill between those times has arrived."""
        duration_ns = self.transfer_ns(tokens)
        first_ready_ns = began_ns + (ended_ns - began_ns) // self.pieces
        self.free_ns = max(self.free_ns, first_ready_ns) + duration_ns
        arrival_ns = max(self.free_ns, ended_ns + duration_ns // self.pieces)
        self.transfers += 1
        self.busy_ns += duration_ns
        self.delays_ns += arrival_ns - ended_ns
        return arrival_ns


class Handoff:
    """As in vLLM, the decode replica computes the prompt's last token again, and gives the first of the answer.

    The prefill replica holds the blocks until that one admits the request, so a full decode pool or a slow
    link holds up prefills too.
    """

    def __init__(self, gateway: Gateway, prefill: Fleet, decode: Fleet, link: Link, timeline: Timeline) -> None:
        self._gateway = gateway
        self._prefill = prefill
        self._decode = decode
        self._link = link
        self._timeline = timeline
        self._unsent: deque[Attempt] = deque()
        self._max_queue = decode.settings.max_queue
        gateway.forward, gateway.abandon = self._begin, self._drop_leg
        prefill.on_finish, prefill.on_crash = self._prefilled, self._crashed
        decode.on_admit = self._drop_leg

    def _begin(self, attempt: Attempt, now_ns: int, max_queue: int | None) -> bool:
        leg = attempt.leg = Attempt(
            attempt.id,
            attempt.prompt_tokens,
            1,
            attempt.keys,
            attempt.priority,
            tenant=attempt.tenant,
            session=attempt.session,
            limits=attempt.limits,
            adapter=attempt.adapter,
            keeps_blocks=True,
            parent=attempt,
        )
        leg.arrival_ns = attempt.arrival_ns
        return self._prefill.dispatch(leg, now_ns, max_queue)

    def _prefilled(self, log: ReplicaLog, leg: Attempt) -> None:
        if (attempt := leg.parent) is None:
            self._timeline.at(leg.finish_ns + 1, partial(self._release, leg))
        elif leg.finish_reason is FinishReason.REJECTED:
            self._gateway.end(attempt, REJECTED, leg.finish_ns)
        else:
            attempt.prefilled = leg.first_admitted_ns, leg.cached_tokens, leg.preemptions
            self._unsent.append(leg)
            if len(self._unsent) == 1:
                self._send(leg.finish_ns)

    def _send(self, now_ns: int) -> None:
        """A transfer starts only when the link is free, so that one whose request has ended by then takes no time."""
        link, unsent = self._link, self._unsent
        while unsent and link.free_ns <= now_ns:
            if attempt := (leg := unsent.popleft()).parent:
                arrival_ns = link.send(leg.prompt_tokens, leg.first_admitted_ns, leg.finish_ns)
                self._timeline.at(max(arrival_ns, now_ns), partial(self._arrived, attempt))
        if unsent:
            self._timeline.at(link.free_ns, self._send)

    def _arrived(self, attempt: Attempt, now_ns: int) -> None:
        if not attempt.settled:
            attempt.parked = Parked(attempt.prompt_tokens - 1)
            if not self._decode.dispatch(attempt, now_ns, self._max_queue):
                self._gateway.end(attempt, QUEUE_FULL, now_ns)

    def _crashed(self, log: ReplicaLog, leg: Attempt, now_ns: int) -> None:
        if leg.parent and not leg.parent.parked:
            self._gateway.end(leg.parent, CRASHED, now_ns)

    def _drop_leg(self, attempt: Attempt, now_ns: int) -> None:
        if leg := attempt.leg:
            attempt.leg = leg.parent = None
            self._prefill.unrouted.pop(leg, None)
            # The prefill replica may have planned its step for this instant already.
            self._timeline.at(now_ns + 1, partial(self._release, leg))

    def _release(self, leg: Attempt, now_ns: int) -> None:
        if leg.server:
            (leg.server.let_go if leg.finish_reason else leg.server.abort)(leg, now_ns)
