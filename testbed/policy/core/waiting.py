"""The way in and out of a scheduler policy's queue, where the work that waits is counted for the router."""

from collections.abc import Iterable

from testbed.policy.core.adapters import AdapterGate
from testbed.policy.request import Request
from testbed.policy.schedulers.base import SchedulerPolicy
from testbed.policy.view import SchedulerView


class Waiting:
    def __init__(self, policy: SchedulerPolicy, max_loras: int) -> None:
        self.gate = AdapterGate(policy, max_loras) if max_loras else None
        self.queue = self.gate or policy
        # A prompt is looked up in the cache once, at the first report after it joins.
        self._new: dict[Request, None] = {}
        self._uncached: dict[Request, int] = {}
        self._tokens = 0

    def add(self, request: Request) -> None:
        self.queue.add(request)
        self._new[request] = None

    def remove(self, request: Request) -> None:
        self.queue.remove(request)
        if request in self._new:
            del self._new[request]
        else:
            self._tokens -= self._uncached.pop(request)

    def backlog(self, view: SchedulerView, running: Iterable[Request]) -> int:
        """The prompt tokens yet to be computed. `running` may leave out requests that only decode."""
        while self._new:
            request, _ = self._new.popitem()
            known = max(view.cached_tokens(request), request.parked.tokens if request.parked else 0)
            if request.fork_of and not request.preemptions:
                known = request.prompt_tokens
            self._uncached[request] = uncached = max(1, request.length - known)
            self._tokens += uncached
        tokens = self._tokens
        for request in running:
            if (uncomputed := request.uncomputed) > 1:
                tokens += uncomputed
        return tokens
