"""Decides when each request is sent. It has no clock, so both back ends use it."""

import heapq
from array import array
from collections import deque
from collections.abc import Callable

import numpy as np

from testbed.policy.request import NEVER, Request
from testbed.workload.dependencies import Dependencies
from testbed.workload.workload import Column, Workload


class Client:
    """Sends requests as they fall due, or as soon after as `max_concurrency` allows.

    If all arrive at once and concurrency is limited, the loop is closed: a program is then due when a slot frees,
    and all its calls share the slot to its end. Otherwise a request is due at its time, however late it leaves.
    """

    def __init__(
        self,
        workload: Workload,
        max_concurrency: int | None = None,
        stop_ns: int | None = None,
        should_stop: Callable[[Request], bool] | None = None,
        in_batches: bool = False,
    ) -> None:
        """Nothing is sent after `stop_ns`, and no program begins once `should_stop` is true of an answer.

        With `in_batches`, a slot is used again only when all are free.
        """
        self.workload = workload
        # How many requests it sends in all.
        self.count = len(workload)
        self.sent = 0
        self._should_stop = should_stop
        self._stop_ns = stop_ns or NEVER
        self._is_limited = max_concurrency is not None and max_concurrency < self.count
        self._dependencies = Dependencies(workload) if workload.has_waits else None
        if should_stop and workload.is_interleaved:
            # The requests that are sent must be the first rows.
            self._should_stop = None
        self.closed_loop = self._is_limited and workload.rate is None
        # Whether anything that it sends waits for an answer.
        self.listens = self._is_limited or workload.has_waits
        self._due_ns = array("q", [-1]) * self.count
        self._sent_ns = array("q", [-1]) * self.count
        # When each unused slot became free.
        self._free_slots_ns: deque[int] = deque()
        if max_concurrency and self._is_limited:
            self._free_slots_ns += [0] * max_concurrency
        self._batch_size = 1
        if max_concurrency and in_batches:
            self._batch_size = max_concurrency
        self._num_slots_freed = 0
        # The next row that waits for no other.
        self._next_first_turn = 0
        # A heap of the later turns that wait for no more answers, as `(due_ns, index)`.
        self._later_turns: list[tuple[int, int]] = []
        # By row, for each of those and each open request: the set of all such rows of its program.
        self._open_calls: dict[int, set[int]] = {}
        self._upcoming = self._find_upcoming()

    def next_send_ns(self) -> int | None:
        """Returns when the next request leaves, or None if that waits for an answer or nothing is left."""
        send_ns = self._upcoming[0]
        if send_ns < NEVER and send_ns <= self._stop_ns:
            return send_ns
        return None

    def send(self, now_ns: int) -> int:
        """Returns the index of the request that leaves."""
        _, due_ns, index = self._upcoming
        is_first_turn = index == self._next_first_turn
        if is_first_turn:
            self._next_first_turn += 1
            if dependencies := self._dependencies:
                while dependencies.is_later_call(self._next_first_turn):
                    self._next_first_turn += 1
                self._open_calls[index] = {index}
                for row in dependencies.freed_by_start(index):
                    self._make_due(row, self._open_calls[index], now_ns)
        else:
            heapq.heappop(self._later_turns)
        if self._is_limited and (is_first_turn or not self.closed_loop):
            self._free_slots_ns.popleft()
        self._due_ns[index] = now_ns if self.closed_loop else due_ns
        self._sent_ns[index] = now_ns
        self.sent += 1
        self._upcoming = self._find_upcoming()
        return index

    def finished(self, request: Request, now_ns: int) -> None:
        """Frees the request's slot, and makes due the calls that waited for it, however this one ended."""
        if self._should_stop and self._should_stop(request):
            self.count = self._next_first_turn
            self._should_stop = None
            self._upcoming = self._find_upcoming()
        if not self.listens:
            return
        keeps_slot = False
        if self._dependencies:
            open_calls = self._open_calls.pop(request.id)
            open_calls.remove(request.id)
            for row, last_end_ns in self._dependencies.freed_by_end(request.id, now_ns):
                self._make_due(row, open_calls, last_end_ns)
            keeps_slot = self.closed_loop and bool(open_calls)
        if self._is_limited and not keeps_slot:
            self._num_slots_freed += 1
            if self._num_slots_freed % self._batch_size == 0:
                self._free_slots_ns += [now_ns] * self._batch_size
        self._upcoming = self._find_upcoming()

    def times_ns(self) -> tuple[Column, Column]:
        """Returns when each row was due, and when it left, or -1."""
        return np.frombuffer(self._due_ns, dtype=np.int64), np.frombuffer(self._sent_ns, dtype=np.int64)

    def _make_due(self, row: int, open_calls: set[int], from_ns: int) -> None:
        """Starts the pause of a call that waits for no more answers. `open_calls` is its program's."""
        workload = self.workload
        pause_ns = 0 if workload.pause_ns is None else max(0, workload.pause_ns.item(row))
        heapq.heappush(self._later_turns, (max(from_ns + pause_ns, workload.arrival_ns.item(row)), row))
        open_calls.add(row)
        self._open_calls[row] = open_calls

    def _find_upcoming(self) -> tuple[int, int, int]:
        """Returns `(send_ns, due_ns, index)` of the next request. A plain tuple, since every request makes two."""
        index = self._next_first_turn
        due_ns = self.workload.arrival_ns.item(index) if index < self.count else NEVER
        if not self.listens:
            return due_ns, due_ns, index
        slot_free_ns = 0
        if self._is_limited:
            slot_free_ns = self._free_slots_ns[0] if self._free_slots_ns else NEVER
        first_turn = (max(due_ns, slot_free_ns), due_ns, index)
        if not self._later_turns:
            return first_turn
        due_ns, index = self._later_turns[0]
        # In a closed loop, a program has kept its slot.
        send_ns = due_ns if self.closed_loop else max(due_ns, slot_free_ns)
        return min(first_turn, (send_ns, due_ns, index))
