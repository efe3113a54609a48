"""A run's requests, as columns."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from testbed.policy.keys import BlockKeys
from testbed.policy.request import Request

Column = NDArray[np.int64]
# `(end_token, identity)` pairs, as `PrefixKeys` takes them.
Prefix = Sequence[tuple[int, Hashable]]


@dataclass(frozen=True)
class Workload:
    """Row i is request i. Arrivals never go back in time."""

    arrival_ns: Column
    input_tokens: Column
    output_tokens: Column
    # A request whose `max_tokens` is above its `output_tokens` stops early. By default they are equal.
    max_tokens: Column | None = None
    priority: Column | None = None
    # How long after it reaches the engine a request is cancelled, or -1.
    abort_after_ns: Column | None = None
    prefixes: Sequence[Prefix] | None = None
    # Of the file that it was read from.
    sha256: str | None = None

    def __len__(self) -> int:
        return len(self.arrival_ns)

    @property
    def rate(self) -> float | None:
        """Mean arrivals per second, or None if they all come at once."""
        span_ns = int(self.arrival_ns[-1] - self.arrival_ns[0])
        return (len(self) - 1) * 1e9 / span_ns if span_ns else None

    def first(self, count: int) -> "Workload":
        columns: dict[str, Any] = {
            name: value[:count] for name, value in vars(self).items() if isinstance(value, np.ndarray | list)
        }
        return replace(self, **columns)

    def prefix(self, index: int) -> Prefix:
        return self.prefixes[index] if self.prefixes else ()

    def request(self, index: int, keys: BlockKeys) -> Request:
        request = Request(index, self.input_tokens.item(index), self.output_tokens.item(index), keys)
        if self.max_tokens is not None and self.max_tokens[index] > request.max_tokens:
            request.stop_length = request.prompt_tokens + request.max_tokens
            request.max_tokens = self.max_tokens.item(index)
        if self.priority is not None:
            request.priority = self.priority.item(index)
        return request

    def abort_delay_ns(self, index: int) -> int:
        return -1 if self.abort_after_ns is None else self.abort_after_ns.item(index)
