"""The prompts still to come, which only an oracle may know."""

from collections.abc import Hashable, Iterable, Sequence

from testbed.policy.request import NEVER


class OracleTrace:
    """Shared by all replicas. It knows the order in which requests are due, and not where they will be routed."""

    def __init__(self, prompts: Iterable[tuple[int, int, Sequence[tuple[int, Hashable]]]]) -> None:
        """Each prompt is its request's id, its length, and its prefix as `PrefixKeys` takes it."""
        self._turns: dict[int, int] = {}
        # For each identity, in order: a turn that uses it, and the token up to which that could hit.
        self.uses: dict[Hashable, list[tuple[int, int]]] = {}
        for turn, (request_id, length, prefix) in enumerate(prompts):
            self._turns[request_id] = turn
            for end, identity in prefix:
                self.uses.setdefault(identity, []).append((turn, min(end, length - 1)))
        # The turns that are past, in the order in which they passed.
        self.past: list[int] = []

    def passed(self, request_id: int) -> None:
        """A request has taken its hits, or has ended without."""
        if (turn := self._turns.pop(request_id, None)) is not None:
            self.past.append(turn)


class OracleView:
    """One replica's picture of the future. It changes only when told to, whatever other replicas do meanwhile."""

    def __init__(self, future: OracleTrace) -> None:
        self._future = future
        self._past: set[int] = set()
        # For each identity, how many of its first uses are past.
        self._spent: dict[Hashable, int] = {}

    def catch_up(self) -> list[int]:
        """Returns the turns that have passed since the last call."""
        turns = self._future.past[len(self._past) :]
        self._past.update(turns)
        return turns

    def next_use(self, identity: Hashable, tokens: int) -> tuple[int, int]:
        """The next turn that could hit a prefix as far as `tokens`, or `NEVER`, and how far earlier turns reach."""
        uses, first, reach = self._future.uses.get(identity, ()), self._spent.get(identity, 0), 0
        for index in range(first, len(uses)):
            turn, end = uses[index]
            if turn in self._past:
                if index == first:
                    first = self._spent[identity] = first + 1
            elif end >= tokens:
                return turn, reach
            else:
                reach = max(reach, end)
        return NEVER, reach
