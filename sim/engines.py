"""What every simulated engine has: ranks with their schedulers and logs, and a pipeline of stages."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence

from testbed.cost.step_cost import StepCost
from testbed.policy.core.output import ModelRunnerOutput, SchedulerOutput
from testbed.policy.core.scheduler import Scheduler
from testbed.policy.request import Request
from testbed.results.records import ReplicaLog
from testbed.sim.drafts import Acceptance

_NO_SURPRISES = ModelRunnerOutput()


class Pipeline:
    def __init__(self, cost: StepCost, stages: int) -> None:
        self._cost = cost
        self._free_ns = [0] * stages

    def enter(self, plans: Sequence[SchedulerOutput], now_ns: int) -> tuple[int, int]:
        """When a step enters the first stage and leaves the last. A stage that has to wait is a bubble."""
        free_ns = self._free_ns
        start_ns = end_ns = max(now_ns, free_ns[0])
        for stage, duration_ns in enumerate(self._cost.stages_ns(plans, len(free_ns))):
            end_ns = free_ns[stage] = max(end_ns, free_ns[stage]) + duration_ns
        return start_ns, end_ns


class SimulatedEngine(ABC):
    """Takes the turns that a real engine's loop takes, with the cost model saying how long each step lasts.

    It moves only when `advance` is called, so anything that reads or changes it must call that first.
    """

    def __init__(
        self,
        schedulers: Sequence[Scheduler],
        logs: Sequence[ReplicaLog],
        cost: StepCost,
        on_finish: Callable[[int, Request], None],
        acceptance: Acceptance,
    ) -> None:
        """`on_finish` gets the rank and the request."""
        self.schedulers = schedulers
        self._logs = logs
        self._acceptance = acceptance
        # When the open turn began. In an open turn a step has ended, and the next is not planned yet.
        self.turn_ns: int | None = None
        self._cost = cost
        self._on_finish = on_finish
        # When each step in flight ends.
        self._ends_ns: deque[int] = deque()
        self._pipeline = Pipeline(cost, schedulers[0].config.pipeline_parallel_size)
        self._aborts: list[tuple[int, Request]] = []

    @property
    def planned_until_ns(self) -> int:
        return self._ends_ns[-1] if self._ends_ns else 0

    @abstractmethod
    def advance(self, until_ns: int) -> None:
        """Completes every step that ends by `until_ns`. A turn that opens just then waits for arrivals."""

    @abstractmethod
    def next_change_ns(self) -> int | None:
        """No request ends before this, unless one is added or aborted. Call it after this instant's arrivals."""

    def add(self, rank: int, request: Request, now_ns: int) -> None:
        if not self.schedulers[rank].add(request, now_ns):
            self._on_finish(rank, request)
        elif not self._ends_ns:
            self.turn_ns = now_ns

    def free_held_blocks(self, rank: int, request: Request, now_ns: int) -> None:
        self.schedulers[rank].free_held_blocks(request)
        if not self._ends_ns:
            self.turn_ns = now_ns

    def receive_kv(self, rank: int, request: Request, now_ns: int) -> None:
        self.schedulers[rank].receive_kv(request)
        if not self._ends_ns:
            self.turn_ns = now_ns

    def abort(self, rank: int, request: Request, now_ns: int) -> None:
        """An engine reads its input between steps, so the request ends when the present step does."""
        self._aborts.append((rank, request))
        if self.turn_ns == now_ns or not self._ends_ns:
            self.turn_ns = now_ns
            self._apply_aborts(now_ns)

    def _complete(self, rank: int, now_ns: int) -> None:
        scheduler = self.schedulers[rank]
        plan = scheduler.in_flight[0]
        for request in scheduler.update_from_output(
            plan, self._acceptance.outcome(plan) if scheduler.config.draft_tokens else _NO_SURPRISES, now_ns
        ):
            self._on_finish(rank, request)

    def _apply_aborts(self, now_ns: int) -> None:
        for rank, request in self._aborts:
            if not request.finish_reason:
                self.schedulers[rank].abort(request, now_ns)
                self._on_finish(rank, request)
        self._aborts.clear()
