"""Which released run continues which, so that none is left cached behind an evicted parent."""

from testbed.policy.eviction.base import CachedRun


class Lineage:
    """A forest of runs. Only released runs have a parent, since whoever holds a run holds the prefix before it."""

    def __init__(self) -> None:
        self._parents: dict[CachedRun, CachedRun] = {}
        self._children: dict[CachedRun, dict[CachedRun, None]] = {}

    def link(self, run: CachedRun, parent: CachedRun) -> None:
        self._parents[run] = parent
        self._children.setdefault(parent, {})[run] = None

    def unlink(self, run: CachedRun) -> CachedRun | None:
        """Detaches a run from its parent, and returns that."""
        if parent := self._parents.pop(run, None):
            del self._children[parent][run]
            if not self._children[parent]:
                del self._children[parent]
        return parent

    def split(self, head: CachedRun, tail: CachedRun) -> None:
        """Puts the front that was cut off a run between the rest and its parent."""
        if parent := self.unlink(tail):
            self.link(head, parent)
        self.link(tail, head)

    def leaf(self, run: CachedRun) -> CachedRun:
        """Returns the end of the oldest branch that continues a run, or else the run itself."""
        while children := self._children.get(run):
            run = next(iter(children))
        return run
