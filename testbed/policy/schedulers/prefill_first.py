"""vLLM V0's default."""

from testbed.policy.schedulers.fcfs import FirstComeFirstServed
from testbed.policy.view import SchedulerView


class PrefillFirst(FirstComeFirstServed):
    """vLLM V0: a step holds whole prompts or decodes, never both, and prompts go first."""

    default_chunked_prefill = False

    def prefills_first(self, view: SchedulerView) -> bool:
        return True
