"""Orca (Yu et al., OSDI 2022): continuous batching, before paging and chunking."""

from testbed.policy.request import Request
from testbed.policy.schedulers.fcfs import FirstComeFirstServed


class Orca(FirstComeFirstServed):
    """Whole prompts share a step with decodes, and a request reserves its prompt and `max_tokens` at admission."""

    default_chunked_prefill = False

    def reserved_tokens(self, request: Request) -> int:
        return request.final_length
