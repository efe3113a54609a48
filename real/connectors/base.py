"""What the scheduler's side of an exchange asks of a connector. The worker's side makes and reads the entries."""

from collections.abc import Callable, Sequence
from typing import Protocol

from testbed.policy.request import Request

# Gives the entries at some positions of a request's blocks.
Save = Callable[[Sequence[int]], list[bytes]]


class Connector(Protocol):
    """It never fails a request: what it cannot give or keep is computed again."""

    def find(self, request: Request, name: bytes) -> bytes | None:
        """An entry that a waiting request could use. It has yet to be checked."""

    def discard(self, name: bytes) -> None:
        """The entry that `find` gave failed its check."""

    def offer(self, request: Request, names: Sequence[bytes], save: Save) -> None:
        """A request has ended. `save` works during this call, or while the request keeps its blocks."""

    def forget(self, request: Request) -> None:
        """It needs no more entries, and its blocks are about to go."""

    def clear(self) -> None:
        """Forgets all that is this engine's alone."""
