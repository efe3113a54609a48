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
        self._batch_size = 0
        self._num_admitted = 0

    def remove(self, request: Request) -> None:
        super().remove(request)
        if not (request.finish_reason or request.passed_over):
            self._num_admitted += 1

    def next(self, view: SchedulerView) -> Request | None:
        if not view.running:
            self._batch_size = view.num_waiting
            self._num_admitted = 0
        # Prompts may take several steps. Once a member has left, its place and blocks stay unused.
        nobody_has_left = len(view.running) == self._num_admitted
        if nobody_has_left and self._num_admitted < self._batch_size:
            return super().next(view)
        return None
