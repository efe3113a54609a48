"""`--max-queue`, for the simulated and the real fleet."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class QueueLimit:
    """Rejects a request if `max_queue` wait at the replica that the router chose. With None there is no limit.

    Under disaggregation it applies on both sides. A request that is resent after a crash is let in regardless.
    """

    max_queue: int | None = None

    def is_full(self, num_waiting: int) -> bool:
        """Returns whether a queue of this length takes no further request."""
        return self.max_queue is not None and num_waiting >= self.max_queue

    def overflows(self, num_seqs: int, max_running_seqs: int, num_replicas: int) -> bool:
        """Returns whether `num_seqs` open sequences would overfill the queues even if they were spread evenly.

        A real core's count of its queue is a step old, so a burst could pass `is_full` unseen. This bounds it.
        `max_running_seqs` is the sum of `--max-num-seqs` over the replicas.
        """
        return self.max_queue is not None and num_seqs - max_running_seqs > self.max_queue * num_replicas


NO_QUEUE_LIMIT = QueueLimit()
