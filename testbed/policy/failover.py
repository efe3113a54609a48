"""What becomes of a request whose replica has crashed, in the simulated and the real fleet."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Failover:
    """Decides whether the fleet sends such a request to another replica, where it starts again, or fails it.

    The client sees nothing of a resend but the delay. Its own `--retries` apply only once the request has failed.
    """

    # A request that kills whatever runs it must not take the whole fleet down.
    max_resends: int = 1

    def should_resend(self, resends: int, *, other_replica_serves: bool, stream_has_begun: bool) -> bool:
        """Returns whether to resend a request that has been resent `resends` times so far.

        Tokens that have reached the client cannot be taken back, so a stream that has begun fails.
        """
        return other_replica_serves and not stream_has_begun and resends < self.max_resends
