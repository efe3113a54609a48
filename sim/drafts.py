"""Stands in for speculation's verification, which needs tokens."""

import random
from collections import Counter

from testbed.policy.plan import Outcome, Plan


class Acceptance:
    """Each draft is accepted with one probability, as long as all before it were."""

    def __init__(self, rate: float, seed: str, tally: Counter[str]) -> None:
        self._rate = rate
        self._random = random.Random(seed).random
        self._tally = tally

    def outcome(self, plan: Plan) -> Outcome:
        accepted = {}
        for chunk in plan.chunks:
            if chunk.drafts:
                kept = 0
                while kept < chunk.drafts and self._random() < self._rate:
                    kept += 1
                accepted[chunk.request] = kept
        self._tally["draft_tokens"] += plan.drafts
        self._tally["accepted_tokens"] += sum(accepted.values())
        return Outcome(accepted=accepted)
