"""The acceptance rates of speculative decoding."""

from collections import Counter

from testbed.results.run_summary import DraftFigures


def draft_figures(tally: Counter[str], max_draft_tokens: int) -> DraftFigures:
    """Turns what `count_drafts` counted into a summary's figures. The three rates are defined as vLLM's are."""

    def share(part: str, whole: str) -> float | None:
        if not tally[whole]:
            return None
        return tally[part] / tally[whole]

    totals: DraftFigures = {"draft_tokens": tally["draft_tokens"], "accepted_tokens": tally["accepted_tokens"]}
    if not max_draft_tokens:
        return totals
    accepted_per_step = share("accepted_tokens", "drafted_at_0")
    positions = range(max_draft_tokens)
    return {
        **totals,
        "acceptance_rate": share("accepted_tokens", "draft_tokens"),
        "mean_accepted_length": None if accepted_per_step is None else 1 + accepted_per_step,
        "acceptance_by_position": [share(f"accepted_at_{position}", "drafted_at_0") for position in positions],
        "draft_odds": {
            "found": [share(f"found_at_{position}", "draft_chances") for position in positions],
            "accepted": [share(f"accepted_at_{position}", f"judged_at_{position}") for position in positions],
        },
    }
