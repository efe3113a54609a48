"""The prompts still to come, which only an oracle may know. A turn is a request's place in the order of arrival."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from testbed.policy.request import NEVER


class NextUse(NamedTuple):
    # The next turn that could hit a prefix as far as was asked, or `NEVER`.
    turn: int
    # How many of its tokens the turns before that one could hit.
    earlier_tokens: int


class OracleTrace:
    """Knows the order in which requests are due, and not where they will be routed. All replicas share it."""

    def __init__(self, prompts: Iterable[tuple[int, int, Sequence[tuple[int, Hashable]]]]) -> None:
        """Each prompt is its request's id, its length, and its prefix as `PrefixKeys` takes it."""
        self._turns: dict[int, int] = {}
        # For each prefix identity, in order: a turn that uses it, and the token up to which that could hit.
        self.uses: dict[Hashable, list[tuple[int, int]]] = {}
        for turn, (request_id, length, prefix) in enumerate(prompts):
            self._turns[request_id] = turn
            for end, identity in prefix:
                self.uses.setdefault(identity, []).append((turn, min(end, length - 1)))
        # The turns that are past, in the order in which they passed.
        self.past: list[int] = []

    def passed(self, request_id: int) -> None:
        """Notes that a request has taken its hits, or has ended without."""
        if request_id in self._turns:
            self.past.append(self._turns.pop(request_id))


class OracleView:
    """One replica's picture of the future. It changes only in `catch_up`, whatever other replicas do meanwhile."""

    def __init__(self, future: OracleTrace) -> None:
        self._future = future
        self._past: set[int] = set()
        # For each identity, how many of its first uses are past.
        self._num_past_uses: dict[Hashable, int] = {}

    def catch_up(self) -> list[int]:
        """Returns the turns that have passed since the last call."""
        turns = self._future.past[len(self._past) :]
        self._past.update(turns)
        return turns

    def next_use(self, identity: Hashable, tokens: int) -> NextUse:
        """Returns when a prefix is next needed as far as `tokens`."""
        uses = self._future.uses.get(identity, ())
        first = self._num_past_uses.get(identity, 0)
        earlier_tokens = 0
        for index in range(first, len(uses)):
            turn, end = uses[index]
            if turn in self._past:
                if index == first:
                    first = self._num_past_uses[identity] = first + 1
            elif end >= tokens:
                return NextUse(turn, earlier_tokens)
            else:
                earlier_tokens = max(earlier_tokens, end)
        return NextUse(NEVER, earlier_tokens)
