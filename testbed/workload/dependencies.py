"""Follows a run through its programs: which calls may leave, and which answers later prompts repeat."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Generic, TypeVar

from testbed.workload.workload import Workload, shared_tokens

History = TypeVar("History")


class Dependencies:
    """Tells which calls each start and each end lets go."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        # All four stay empty if each call waits only for the row before it.
        self._successors: dict[int, list[int]] = defaultdict(list)
        self._num_awaited: dict[int, int] = {}
        # By row: the latest end among those that it waits for, so far.
        self._latest_end_ns: dict[int, int] = {}
        # By a program's first row: the other calls that wait for no answer.
        self._starting_with: dict[int, list[int]] = defaultdict(list)
        if workload.waits_for is None:
            return
        first_row = 0
        for row, is_opener in enumerate(workload.openers.tolist()):
            predecessors = workload.predecessors(row)
            if is_opener and not predecessors:
                first_row = row
                continue
            self._num_awaited[row] = len(predecessors)
            for earlier in predecessors:
                self._successors[earlier].append(row)
            if not predecessors:
                self._starting_with[first_row].append(row)

    def is_later_call(self, index: int) -> bool:
        """Whether there is such a row, and another call's start or end lets it go."""
        return index in self._num_awaited or self._workload.follows(index)

    def freed_by_start(self, index: int) -> Sequence[int]:
        return self._starting_with.get(index, ())

    def freed_by_end(self, index: int, end_ns: int) -> Sequence[tuple[int, int]]:
        """Notes that a call has ended. Returns each that now waits for no other, and when the last of those ended.

        That may be after `end_ns`, since the answers of several real replicas can be heard of out of order.
        """
        if self._workload.waits_for is None:
            return ((index + 1, end_ns),) if self._workload.follows(index + 1) else ()
        successors = self._successors.pop(index, ())
        for row in successors:
            self._num_awaited[row] -= 1
            self._latest_end_ns[row] = max(end_ns, self._latest_end_ns.get(row, end_ns))
        return [(row, self._latest_end_ns.pop(row)) for row in successors if not self._num_awaited[row]]


class Histories(Generic[History]):
    """Keeps what a call asked and was answered, until every call that repeats it has been sent."""

    def __init__(self, workload: Workload, only_whole: bool = False) -> None:
        """With `only_whole`, a call counts as repeating another only if it has all of that prompt and answer."""
        # By row: the call that it repeats most of, among those that it waits for, and how many tokens of it.
        self._sources: dict[int, tuple[int, int]] = {}
        self._kept: dict[int, History] = {}
        for row in range(len(workload) if workload.has_waits else 0):
            most_tokens = 0
            for earlier in workload.predecessors(row):
                tokens = shared_tokens(workload.prefix(earlier), workload.prefix(row))
                is_whole = tokens >= workload.input_tokens.item(earlier) + workload.output_tokens.item(earlier) - 1
                if tokens > most_tokens and (is_whole or not only_whole):
                    self._sources[row] = (earlier, tokens)
                    most_tokens = tokens
        self._num_heirs = Counter(earlier for earlier, _ in self._sources.values())

    def keep(self, index: int, history: History) -> None:
        """Keeps a call's history, if any call is still to repeat it."""
        if self._num_heirs[index]:
            self._kept[index] = history

    def take(self, index: int) -> tuple[History | None, int]:
        """Returns the history that a call repeats, if one was kept, and how many tokens of it."""
        if index not in self._sources:
            return None, 0
        earlier, tokens = self._sources.pop(index)
        history = self._kept.get(earlier)
        self._num_heirs[earlier] -= 1
        if not self._num_heirs[earlier]:
            self._kept.pop(earlier, None)
        return history, tokens
