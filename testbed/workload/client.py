"""Decides when each request is sent. It has no clock, so both back ends use it."""

from array import array
from collections import deque

from testbed.workload.workload import Workload


class Client:
    """Sends requests in order, at their times or as soon after as `max_concurrency` allows.

    If all arrive at once and concurrency is limited, the loop is closed: a request is then due when its
    slot frees. Otherwise it is due at its arrival time, however late it leaves.
    """

    def __init__(self, workload: Workload, max_concurrency: int | None = None) -> None:
        self.workload = workload
        self.limited = max_concurrency is not None and max_concurrency < len(workload)
        self.closed_loop = self.limited and workload.rate is None
        self.sent_ns = array("q")
        self._count = len(workload)
        # When each unused slot became free.
        self._slots = deque([0] * (max_concurrency or 0) if self.limited else ())

    def next_send_ns(self) -> int | None:
        """None if every request has been sent, or no slot is free."""
        index = len(self.sent_ns)
        if index == self._count:
            return None
        arrival_ns = self.workload.arrival_ns.item(index)
        if not self.limited:
            return arrival_ns
        return max(arrival_ns, self._slots[0]) if self._slots else None

    def send(self, now_ns: int) -> int:
        """Returns the index of the request that leaves."""
        if self.limited:
            self._slots.popleft()
        self.sent_ns.append(now_ns)
        return len(self.sent_ns) - 1

    def finished(self, now_ns: int) -> None:
        if self.limited:
            self._slots.append(now_ns)
