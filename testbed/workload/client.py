"""Decides when each request is sent. It has no clock, so both back ends use it."""

import heapq
from array import array
from collections import deque
from collections.abc import Callable

import numpy as np

from testbed.policy.request import NEVER, Request
from testbed.workload.workload import Column, Workload


class Client:
    """Sends requests as they fall due, or as soon after as `max_concurrency` allows.

    If all arrive at once and concurrency is limited, the loop is closed: a conversation is then due when a
    slot frees, and keeps the slot to its end. Otherwise a request is due at its time, however late it leaves.
    """

    def __init__(
        self,
        workload: Workload,
        max_concurrency: int | None = None,
        stop_ns: int | None = None,
        hopeless: Callable[[Request], bool] | None = None,
        in_batches: bool = False,
    ) -> None:
        """Nothing is sent after `stop_ns`, and no conversation begins once `hopeless` says so of an answer.

        `in_batches`, a slot is used again only when all are free.
        """
        self._batch = (max_concurrency or 1) if in_batches else 1
        self._freed = 0
        self._hopeless = hopeless
        self.workload = workload
        # How many requests it sends in all.
        self.count = len(workload)
        self._limited = max_concurrency is not None and max_concurrency < self.count
        self._converses = workload.pause_ns is not None
        self.closed_loop = self._limited and workload.rate is None
        self.sent = 0
        self._due_ns, self._sent_ns = array("q", [-1]) * self.count, array("q", [-1]) * self.count
        self._stop_ns = stop_ns or NEVER
        # When each unused slot became free.
        self._slots = deque([0] * (max_concurrency or 0) if self._limited else ())
        # The next row that waits for no other, and the later turns that are due, with their times.
        self._opener = 0
        self._turns: list[tuple[int, int]] = []
        # Whether anything that it sends waits for an answer.
        self.listens = self._limited or self._converses
        self._upcoming = self._next()

    def next_send_ns(self) -> int | None:
        """None if nothing can be sent until an answer comes, or nothing is left."""
        send_ns = self._upcoming[0]
        return send_ns if send_ns < NEVER and send_ns <= self._stop_ns else None

    def send(self, now_ns: int) -> int:
        """Returns the index of the request that leaves."""
        _, due_ns, index = self._upcoming
        opens = index == self._opener
        if opens:
            self._opener += 1
            while self._converses and self.workload.follows(self._opener):
                self._opener += 1
        else:
            heapq.heappop(self._turns)
        if self._limited and (opens or not self.closed_loop):
            self._slots.popleft()
        self._due_ns[index], self._sent_ns[index] = now_ns if self.closed_loop else due_ns, now_ns
        self.sent += 1
        self._upcoming = self._next()
        return index

    def finished(self, request: Request, now_ns: int) -> None:
        """A conversation goes on however its turn ended."""
        if self._hopeless and self._hopeless(request):
            self.count, self._hopeless = self._opener, None
            self._upcoming = self._next()
        if not self.listens:
            return
        index = request.id
        goes_on = self.workload.follows(index + 1)
        if goes_on and self.workload.pause_ns is not None:
            heapq.heappush(self._turns, (now_ns + self.workload.pause_ns.item(index + 1), index + 1))
        if self._limited and not (goes_on and self.closed_loop):
            self._freed += 1
            if not self._freed % self._batch:
                self._slots += [now_ns] * self._batch
        self._upcoming = self._next()

    def times_ns(self) -> tuple[Column, Column]:
        """When each row was due, and when it left, or -1."""
        return np.frombuffer(self._due_ns, dtype=np.int64), np.frombuffer(self._sent_ns, dtype=np.int64)

    def _next(self) -> tuple[int, int, int]:
        """When the next request can leave, when it is due, and its index."""
        index = self._opener
        due_ns = self.workload.arrival_ns.item(index) if index < self.count else NEVER
        if not self.listens:
            return due_ns, due_ns, index
        free_ns = (self._slots[0] if self._slots else NEVER) if self._limited else 0
        best = max(due_ns, free_ns), due_ns, index
        if self._turns:
            due_ns, index = self._turns[0]
            best = min(best, (due_ns if self.closed_loop else max(due_ns, free_ns), due_ns, index))
        return best
