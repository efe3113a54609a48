"""The scheduler's side of speculative decoding: drafts ride along with a decode, and rejected ones are rolled back."""

from collections.abc import Container

from testbed.policy.plan import Outcome, Plan
from testbed.policy.request import Request


def draft_count(request: Request, most: int) -> int:
    """For a request with one token to compute. Drafts never reach past its last token."""
    return min(most, request.final_length - request.length - 1) if request.output_tokens else 0


def settle_drafts(plan: Plan, outcome: Outcome, running: Container[Request]) -> None:
    """Adds the accepted drafts to their requests. Each then gets the step's own token as usual."""
    for chunk in plan.chunks:
        request = chunk.request
        if chunk.drafts and not request.finish_reason:
            accepted = min(outcome.accepted.get(request, 0), request.stop_length - request.length - 1)
            request.length += accepted
            if request in running:
                request.computed -= chunk.drafts - accepted
