"""Decides when each request is sent. It has no clock, so both back ends use it."""

from array import array
from collections import deque

from testbed.policy.request import NEVER
from testbed.workload.workload import Workload


class Client:
    """Sends requests in order, at their times or as soon after as `max_concurrency` allows.

    If all arrive at once and concurrency is limited, the loop is closed: a request is then due when its
    slot frees. Otherwise it is due at its arrival time, however late it leaves.
    """

    def __init__(self, workload: Workload, max_concurrency: int | None = None, stop_ns: int | None = None) -> None:
        """Nothing is sent after `stop_ns`."""
        self.workload = workload
        self.limited = max_concurrency is not None and max_concurrency < len(workload)
        self.closed_loop = self.limited and workload.rate is None
        self.sent_ns = array("q")
        self._stop_ns = stop_ns or NEVER
        self._count = len(workload)
        # When each unused slot became free.
        self._slots = deque([0] * (max_concurrency or 0) if self.limited else ())

    @property
    def blocked(self) -> bool:
        """Whether the next request has to wait for an answer."""
        return self.limited and not self._slots and len(self.sent_ns) < self._count

    def next_send_ns(self) -> int | None:
        """None if no request is left to send, or no slot is free."""
        index = len(self.sent_ns)
        if index == self._count or (self.limited and not self._slots):
            return None
        send_ns = self.workload.arrival_ns.item(index)
        if self.limited:
            send_ns = max(send_ns, self._slots[0])
        return send_ns if send_ns <= self._stop_ns else None

    def send(self, now_ns: int) -> int:
        """Returns the index of the request that leaves."""
        if self.limited:
            self._slots.popleft()
        self.sent_ns.append(now_ns)
        return len(self.sent_ns) - 1

    def finished(self, now_ns: int) -> None:
        if self.limited:
            self._slots.append(now_ns)
