"""The scheduler policy protocol, and a base class for policies that only rank the queue."""

from abc import abstractmethod
from typing import Any, ClassVar, Protocol, Self

from testbed.policy.ranking import Ranking
from testbed.policy.request import Request
from testbed.policy.view import SchedulerView


class SchedulerPolicy(Protocol):
    """Owns the waiting queue. Subclass it to inherit vLLM's behaviour for everything but the queue."""

    # Lets the scheduler step decoding requests as one, and the simulator skip repeated steps. Set it only
    # if no answer changes with the clock or with the progress of decoding requests: their `length` and
    # `computed` then lag, and `progressed` is not called.
    skips_steps: ClassVar[bool] = False
    # The settings that apply unless the user gives others.
    default_preemption: ClassVar[str] = "latest"
    default_chunked_prefill: ClassVar[bool] = True

    @abstractmethod
    def add(self, request: Request) -> None:
        """A request arrived, or came back because it was preempted (then `preemptions` > 0) or `passed_over`."""

    @abstractmethod
    def remove(self, request: Request) -> None:
        """A waiting request was admitted, ended, or is `passed_over` for want of a slot for its adapter."""

    @abstractmethod
    def next(self, view: SchedulerView) -> Request | None:
        """The waiting request to admit next. If it is None or does not fit, this step admits no more.

        Called only while some request waits.
        """

    def reserved_tokens(self, request: Request) -> int:
        """How many tokens to set blocks aside for at admission. With 0 they are taken as needed."""
        return 0

    def prefills_first(self, view: SchedulerView) -> bool:
        """Whether decoding requests sit this step out if any prompt can be worked on."""
        return False

    def progressed(self, request: Request, tokens: int) -> None:
        """A step has been planned that computes `tokens` of a request."""
        return


class RankedScheduler(SchedulerPolicy):
    """Admits the request of lowest `rank`, and of equal ones the first to have arrived."""

    _ranking: Ranking[Request]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Here, so that a subclass's constructor need not call ours.
        self = super().__new__(cls)
        self._ranking = Ranking()
        return self

    @abstractmethod
    def rank(self, request: Request) -> Any:
        """Any sortable value. It is asked for each time the request joins the queue."""

    def add(self, request: Request) -> None:
        self._ranking.put(request, (self.rank(request), request.arrival_order))

    def remove(self, request: Request) -> None:
        self._ranking.remove(request)

    def next(self, view: SchedulerView) -> Request | None:
        return self._ranking.first()
