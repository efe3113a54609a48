"""A run's requests, as columns."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from testbed.policy.kv_cache.keys import BlockKeys
from testbed.policy.oracle import OracleTrace
from testbed.policy.request import NO_LIMITS, Limits, Request

Column = NDArray[np.int64]
# `(end_token, identity)` pairs, as `PrefixKeys` takes them. An end may lie past the prompt, in the answer.
Prefix = Sequence[tuple[int, Hashable]]
AnyRequest = TypeVar("AnyRequest", bound=Request)


@dataclass(frozen=True)
class Workload:
    """Row i is request i. Arrivals never go back in time."""

    arrival_ns: Column
    input_tokens: Column
    output_tokens: Column
    # A request whose `max_tokens` is above its `output_tokens` stops early. By default they are equal.
    max_tokens: Column | None = None
    predicted_tokens: Column | None = None
    priority: Column | None = None
    # How long after it reaches the engine a request is cancelled, or -1.
    abort_after_ns: Column | None = None
    prefixes: Sequence[Prefix] | None = None
    # A row's conversation, or -1.
    session: Column | None = None
    # Unless it is -1, the row is due this long after the row before it ends, and its `arrival_ns` is that row's.
    pause_ns: Column | None = None
    # An index into `tenant_names` and `limits`. Without the column, every row has the first of `limits`.
    tenant: Column | None = None
    tenant_names: tuple[str, ...] = ()
    limits: tuple[Limits, ...] = (NO_LIMITS,)
    # An index into `adapter_names`, where "" is the base model.
    adapter: Column | None = None
    adapter_names: tuple[str, ...] = ()
    # Of the file that it was read from.
    sha256: str | None = None

    def __len__(self) -> int:
        return len(self.arrival_ns)

    @property
    def rate(self) -> float | None:
        """Mean arrivals per second, or None if they all come at once."""
        span_ns = int(self.arrival_ns[-1] - self.arrival_ns[0])
        return (len(self) - 1) * 1e9 / span_ns if span_ns else None

    @property
    def openers(self) -> NDArray[np.bool_]:
        """Which rows wait for no other."""
        return np.ones(len(self), dtype=bool) if self.pause_ns is None else self.pause_ns < 0

    def earliest_ns(self) -> Column:
        """When each row would be due if answers took no time."""
        if self.pause_ns is None:
            return self.arrival_ns
        paused_ns = np.cumsum(np.maximum(self.pause_ns, 0))
        return self.arrival_ns + paused_ns - np.maximum.accumulate(np.where(self.openers, paused_ns, 0))

    def first(self, count: int) -> "Workload":
        return self._rows(slice(count))

    def between(self, start: int, end: int) -> "Workload":
        """The conversations that begin in those rows, with the first at time 0."""
        starts = np.append(np.flatnonzero(self.openers), len(self))
        own = self._rows(slice(*starts[np.searchsorted(starts, [start, end])].tolist()))
        return replace(own, arrival_ns=own.arrival_ns - own.arrival_ns[:1])

    def _rows(self, rows: slice) -> "Workload":
        columns: dict[str, Any] = {
            name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray | list)
        }
        return replace(self, **columns)

    def repeated(self, count: int) -> "Workload":
        """So many rows, going round again as new conversations with new prefixes. All must have time 0."""
        if count <= len(self):
            return self.first(count)
        laps, rows = np.divmod(np.arange(count), len(self))
        columns: dict[str, Any] = {
            name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        if self.session is not None:
            columns["session"] = np.where(
                self.session[rows] < 0, -1, self.session[rows] + laps * (self.session.max() + 1)
            )
        if self.prefixes:
            identities: dict[tuple[int, Hashable], int] = {}
            columns["prefixes"] = [
                [(end, identities.setdefault((lap, name), len(identities))) for end, name in self.prefixes[row]]
                for lap, row in zip(laps.tolist(), rows.tolist(), strict=True)
            ]
        return replace(self, **columns)

    def prefix(self, index: int) -> Prefix:
        return self.prefixes[index] if self.prefixes else ()

    def follows(self, index: int) -> bool:
        """Whether there is such a row, and it is the next turn of the one before it."""
        return self.pause_ns is not None and index < len(self.pause_ns) and self.pause_ns.item(index) >= 0

    def repeated_tokens(self, index: int) -> int:
        """How far a turn is said to agree with the one before it."""
        earlier = {identity: end for end, identity in self.prefix(index - 1)} if self.follows(index) else {}
        return max((min(end, earlier.get(identity, 0)) for end, identity in self.prefix(index)), default=0)

    def adapter_of(self, index: int) -> str:
        return "" if self.adapter is None else self.adapter_names[self.adapter.item(index)]

    def request(self, index: int, keys: BlockKeys, kind: type[AnyRequest]) -> AnyRequest:
        request = kind(index, self.input_tokens.item(index), self.output_tokens.item(index), keys)
        if self.max_tokens is not None and self.max_tokens.item(index) > request.max_tokens:
            request.stop_length = request.prompt_tokens + request.max_tokens
            request.predicted_tokens = request.max_tokens = self.max_tokens.item(index)
        if self.predicted_tokens is not None:
            request.predicted_tokens = self.predicted_tokens.item(index)
        if self.priority is not None:
            request.priority = self.priority.item(index)
        if self.session is not None:
            request.session = self.session.item(index)
        if self.adapter is not None:
            request.adapter = self.adapter_of(index)
        if self.tenant is None:
            request.limits = self.limits[0]
        else:
            tenant = self.tenant.item(index)
            request.tenant, request.limits = self.tenant_names[tenant], self.limits[tenant]
        return request

    def abort_delay_ns(self, index: int) -> int:
        return -1 if self.abort_after_ns is None else self.abort_after_ns.item(index)

    def future(self, closed_loop: bool) -> OracleTrace:
        order = range(len(self)) if closed_loop else np.argsort(self.earliest_ns(), kind="stable").tolist()
        return OracleTrace((index, self.input_tokens.item(index), self.prefix(index)) for index in order)

    def tightest_limits(self) -> Limits:
        return Limits(*(min(filter(None, each), default=None) for each in zip(*self.limits, strict=True)))
