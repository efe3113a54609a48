"""Stands between a user's policy and the scheduler, and stops the run at the policy's first fault."""

from collections.abc import Callable, Sequence, Set
from dataclasses import fields, is_dataclass
from functools import partial
from numbers import Integral, Number
from operator import attrgetter
from typing import Any, NoReturn

from testbed.errors import PolicyError
from testbed.policy.eviction.base import CachedRun, RankedEviction
from testbed.policy.plugins.loading import describe
from testbed.policy.request import Request
from testbed.policy.routers.base import ReplicaView
from testbed.policy.schedulers.base import RankedScheduler
from testbed.policy.view import SchedulerView

_request_state = attrgetter(*(own.name for own in fields(Request) if own.name not in ("tables", "token_steps")))
_run_state = attrgetter("key", "start", "end", "holders", "hits")
_replica_state = attrgetter("id", "running", "waiting", "kv_usage", "load", "backlog")
_scheduler_state = attrgetter("config", "step", "now_ns", "budget", "num_waiting")


class Guard:
    """Has the methods of its protocol. What the policy lacks comes from the protocol's defaults."""

    # Whether to look at every running request after every call, which is too slow outside a check.
    thorough = False

    def __init__(self, label: str, policy: Any, protocol: type[Any]) -> None:
        self.label = label
        # Set by whoever calls the policy.
        self.where: Callable[[], str] = lambda: "the start"
        # What it may choose from: the waiting requests, or the released runs.
        self._offered: set[object] = set()
        for name, default in vars(protocol).items():
            if not name.startswith("_"):
                own = getattr(policy, name, partial(default, policy) if callable(default) else default)
                check = getattr(self, f"_check_{name}", None)
                setattr(self, name, partial(self._call, name, own, check) if callable(default) else own)
        self._last_rank: Any = None
        if isinstance(policy, RankedScheduler | RankedEviction):
            # The base class calls `rank` itself, so its answers never pass through `_call`.
            vars(policy)["rank"] = partial(self._rank, policy.rank)

    def _rank(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        rank = method(*arguments, **keywords)
        if rank is None or not _has_order(rank):
            self._fail(f"rank() returned {_short(rank)}, which has no order")
        previous = rank if self._last_rank is None else self._last_rank
        try:
            bool(rank < previous)
        except (TypeError, ValueError):
            self._fail(f"rank() returned {_short(rank)}, which cannot be compared with {_short(previous)}")
        self._last_rank = rank
        return rank

    def _call(self, name: str, method: Callable[..., Any], check: Callable[..., Any] | None, *arguments: Any) -> Any:
        before = [_state(each, self.thorough) for each in arguments]
        try:
            # A list is the caller's own, and a policy may well sort it.
            result = method(*(list(each) if isinstance(each, list) else each for each in arguments))
        except PolicyError:
            raise
        except (Exception, SystemExit) as error:
            raise PolicyError(f"{self.label}, at {self.where()}: {name}() raised {describe(error)}.") from error
        if [_state(each, self.thorough) for each in arguments] != before:
            self._fail(f"{name}() changed what it was given, which a policy may only read")
        return check(result, *arguments) if check else result

    def _fail(self, fault: str) -> NoReturn:
        raise PolicyError(f"{self.label}, at {self.where()}: {fault}.")

    def _check_add(self, result: Any, subject: object) -> None:
        self._offered.add(subject)

    def _check_remove(self, result: Any, subject: object) -> None:
        self._offered.discard(subject)

    _check_released = _check_add
    _check_reused = _check_evicted = _check_remove

    def _check_next(self, request: Any, view: object) -> Any:
        if request is not None and not (isinstance(request, Request) and request in self._offered):
            self._fail(f"next() returned {_short(request)}, which is not a waiting request")
        return request

    def _check_reserved_tokens(self, tokens: Any, request: Request) -> int:
        return self._whole("reserved_tokens", tokens, 0, None)

    def _check_prefills_first(self, answer: Any, view: object) -> bool:
        # `None`, a count or a collection is true or false as its author meant. Text, NaN or a function is just true.
        has_truth = hasattr(answer, "__bool__") or hasattr(answer, "__len__")
        if not has_truth or isinstance(answer, str) or _is_nan(answer):
            self._fail(f"prefills_first() returned {_short(answer)}, and must return True or False")
        return bool(answer)

    def _check_chunk(self, tokens: Any, request: Request, remaining: int, view: object) -> int:
        return self._whole("chunk", tokens, 0, remaining)

    def _check_portion(self, blocks: Any, run: CachedRun) -> int:
        return self._whole("portion", blocks, 1, run.end - run.start)

    def _check_victim(self, victim: Any, running: Sequence[Request] | None = None) -> Any:
        if running is None:
            if not (isinstance(victim, CachedRun) and victim in self._offered):
                self._fail(f"victim() returned {_short(victim)}, which is not a released run")
            return victim
        if not any(victim is request for request in running):
            self._fail(f"victim() returned {_short(victim)}, which is not a running request")
        return victim

    def _check_route(self, choice: Any, request: Request, replicas: Sequence[ReplicaView]) -> Any:
        if not (isinstance(choice, ReplicaView) and choice in replicas):
            self._fail(f"route() returned {_short(choice)}, and must return one of the replicas that it is given")
        return choice

    def _whole(self, name: str, value: Any, low: int, high: int | None) -> int:
        is_whole = isinstance(value, Integral) and value is not True
        if not is_whole or int(value) < low or (high is not None and int(value) > high):
            limits = f"of at least {low}" if high is None else f"from {low} to {high}"
            self._fail(f"{name}() returned {_short(value)}, and must return a whole number {limits}")
        return int(value)


def left_idle(scheduler: object, chunking: object, step: int) -> PolicyError:
    culprits = f"{label_of(scheduler)} or {label_of(chunking)}"
    return PolicyError(f"{culprits}, at step {step}: the engine is left idle although requests wait.")


def label_of(policy: object) -> str:
    return policy.label if isinstance(policy, Guard) else type(policy).__name__


def _is_nan(value: object) -> bool:
    return isinstance(value, Number) and value != value


def _has_order(rank: Any) -> bool:
    """False for NaN and sets, at any depth: comparing them raises nothing, and sorts nothing."""
    if isinstance(rank, tuple | list):
        return all(map(_has_order, rank))
    if is_dataclass(rank) and not isinstance(rank, Request | CachedRun):
        return all(_has_order(getattr(rank, field.name)) for field in fields(rank) if field.compare)
    return not (_is_nan(rank) or isinstance(rank, Set))


def _state(subject: object, thorough: bool) -> object:
    if isinstance(subject, Request):
        return _request_state(subject)
    if isinstance(subject, SchedulerView):
        return _scheduler_state(subject), list(map(_request_state, subject.running)) if thorough else len(
            subject.running
        )
    if isinstance(subject, list):
        return [_state(each, thorough) for each in subject]
    if isinstance(subject, ReplicaView):
        return _replica_state(subject)
    return _run_state(subject) if isinstance(subject, CachedRun) else None


def _short(value: object) -> str:
    return f"request {value.id}" if isinstance(value, Request) else repr(value)[:60]
