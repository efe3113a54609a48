"""Request-level batching, as servers did it before continuous batching."""

from testbed.policy.request import Request
from testbed.policy.schedulers.prefill_first import PrefillFirst
from testbed.policy.view import SchedulerView


class StaticBatching(PrefillFirst):
    """Forms a batch from the requests waiting when the engine falls idle, and admits no other until it ends.

    Requests that finish early return at once and are not padded, so this is static batching at its best.
    """

    def __init__(self) -> None:
        super().__init__()
        self._places = 0
        self._admitted = 0

    def remove(self, request: Request) -> None:
        super().remove(request)
        self._admitted += not (request.finish_reason or request.passed_over)

    def next(self, view: SchedulerView) -> Request | None:
        if not view.running:
            self._places, self._admitted = view.num_waiting, 0
        # Prompts may take several steps. Once a member has left, its seat and blocks stay unused.
        if len(view.running) == self._admitted < self._places:
            return super().next(view)
        return None
