"""The scheduler's side of speculative decoding: drafts ride along with a decode, and rejected ones are rolled back."""

from collections import Counter
from collections.abc import Container, Mapping

from testbed.policy.core.output import ModelRunnerOutput, SchedulerOutput
from testbed.policy.request import Request


def draft_count(request: Request, max_drafts: int) -> int:
    """Returns how many drafts to verify for a request with one token to compute. None reaches past its last token."""
    if not request.output_tokens:
        return 0
    return min(max_drafts, request.drafts_found, request.final_length - request.length - 1)


def settle_drafts(plan: SchedulerOutput, output: ModelRunnerOutput, running: Container[Request]) -> None:
    """Adds the accepted drafts to their requests. Each then gets the step's sampled token as usual."""
    for chunk in plan.chunks:
        request = chunk.request
        if chunk.drafts and not request.finish_reason:
            accepted = min(output.accepted.get(request, 0), request.stop_length - request.length - 1)
            request.length += accepted
            if request in running:
                request.computed -= chunk.drafts - accepted


def count_drafts(tally: Counter[str], plan: SchedulerOutput, accepted: Mapping[Request, int], max_drafts: int) -> None:
    """Counts by position what the proposer found, what the step had room for, and what it judged and accepted."""
    # Many requests have the same three counts, so each triple is entered once.
    triples = Counter(
        (min(max_drafts, chunk.request.drafts_found), chunk.drafts, accepted.get(chunk.request, 0))
        for chunk in plan.chunks
        if chunk.samples and chunk.tokens == 1 + chunk.drafts and chunk.request.output_tokens
    )
    for (found, drafted, kept), count in triples.items():
        tally.update(draft_chances=count, draft_tokens=count * drafted, accepted_tokens=count * kept)
        lengths = {"found": found, "drafted": drafted, "judged": min(kept + 1, drafted), "accepted": kept}
        for name, length in lengths.items():
            for position in range(length):
                tally[f"{name}_at_{position}"] += count
