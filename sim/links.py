"""The links that carry prompts' KV from prefill replicas to decode replicas."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from testbed.sim.timeline import Timeline
from testbed.sim.wiring import Wiring

_SHARED = -1


@dataclass(slots=True)
class Transfer:
    tokens: int
    # When the decode replica asked for it, and how long its prompt took to compute.
    asked_ns: int
    prefill_ns: int
    is_wanted: Callable[[], bool]
    on_arrival: Callable[[int], None]
    links_left: int = 0
    arrival_ns: int = 0


class Link:
    """Carries one transfer at a time, in the order in which they were asked for."""

    def __init__(self) -> None:
        self.queue: deque[tuple[Transfer, int]] = deque()
        self.free_ns = 0
        self.busy_ns = 0


class Links:
    """A transfer has arrived when it has crossed the links at both of its ends, which work at the same time."""

    def __init__(self, wiring: Wiring, timeline: Timeline) -> None:
        self.wiring = wiring
        self._timeline = timeline
        # By replica id.
        self._links: defaultdict[int, Link] = defaultdict(Link)
        self._transfers = 0
        self._delays_ns = 0

    @property
    def mean_transfer_ns(self) -> float | None:
        """From when KV was asked for until it arrived. None if none was."""
        if not self.wiring.takes_time:
            return 0.0
        return self._delays_ns / self._transfers if self._transfers else None

    def utilization(self, end_ns: int) -> float:
        """The share of a run for which the busiest link carried KV."""
        return max((link.busy_ns / max(1, end_ns, link.free_ns) for link in self._links.values()), default=0.0)

    def send(self, transfer: Transfer, prefill_replica: int, decode_replica: int) -> None:
        wiring = self.wiring
        ends = (prefill_replica, wiring.prefill_ns), (decode_replica, wiring.decode_ns), (_SHARED, wiring.shared_ns)
        path = [(self._links[name], time_ns(transfer.tokens)) for name, time_ns in ends if time_ns]
        transfer.links_left = len(path)
        for link, duration_ns in path:
            link.queue.append((transfer, duration_ns))
            if len(link.queue) == 1:
                self._serve(link, transfer.asked_ns)

    def _serve(self, link: Link, now_ns: int) -> None:
        """A transfer starts only when the link is free, so that one whose request has ended by then takes no time."""
        while link.queue and link.free_ns <= now_ns:
            transfer, duration_ns = link.queue.popleft()
            if transfer.is_wanted():
                self._carry(link, transfer, duration_ns, now_ns)
        if link.queue:
            self._timeline.at(link.free_ns, partial(self._serve, link))

    def _carry(self, link: Link, transfer: Transfer, duration_ns: int, now_ns: int) -> None:
        pieces = self.wiring.pieces
        head_start_ns = transfer.prefill_ns - transfer.prefill_ns // pieces
        link.free_ns = max(link.free_ns, transfer.asked_ns - head_start_ns) + duration_ns
        link.busy_ns += duration_ns
        last_piece_ns = transfer.asked_ns + duration_ns // pieces
        # The decode replica has planned its step for this instant already.
        transfer.arrival_ns = max(transfer.arrival_ns, link.free_ns, last_piece_ns, now_ns + 1)
        transfer.links_left -= 1
        if not transfer.links_left:
            self._transfers += 1
            self._delays_ns += transfer.arrival_ns - transfer.asked_ns
            self._timeline.at(transfer.arrival_ns, transfer.on_arrival)
