"""How a run's drafts fared."""

from collections import Counter
from typing import Any


def draft_figures(tally: Counter[str], most: int) -> dict[str, Any]:
    """For the summary, from what `count_drafts` counted. The three rates are defined as vLLM's are."""

    def share(part: str, whole: str) -> float | None:
        return tally[part] / tally[whole] if tally[whole] else None

    figures: dict[str, Any] = {name: tally[name] for name in ("draft_tokens", "accepted_tokens")}
    if not most:
        return figures
    each = share("accepted_tokens", "drafted_at_0")
    return figures | {
        "acceptance_rate": share("accepted_tokens", "draft_tokens"),
        "mean_accepted_length": None if each is None else 1 + each,
        "acceptance_by_position": [share(f"accepted_at_{at}", "drafted_at_0") for at in range(most)],
        "draft_odds": {
            "found": [share(f"found_at_{at}", "draft_chances") for at in range(most)],
            "accepted": [share(f"accepted_at_{at}", f"judged_at_{at}") for at in range(most)],
        },
    }
