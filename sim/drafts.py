"""Stands in for speculation's proposer and its verification, which need tokens."""

import random
from collections import Counter
from typing import NamedTuple, Self

from testbed.config.settings import Settings
from testbed.config.speculation import Speculation, speculation_error
from testbed.cost.proposer import NO_PROPOSER, ProposerSpec
from testbed.errors import InputError
from testbed.policy.core.output import ModelRunnerOutput, SchedulerOutput
from testbed.policy.core.speculation import count_drafts
from testbed.results.storage.store import load_run

_DRAFT_COST = 0.1


class Drafting(NamedTuple):
    """The chances go by a draft's position in its step."""

    # That the proposer finds a draft for that position.
    found: tuple[float, ...] = ()
    # That it is accepted, if all before it were.
    accepted: tuple[float, ...] = ()
    cost: float = 0.0
    proposer: ProposerSpec = NO_PROPOSER

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """Raises `InputError`."""
        if not (given := Speculation.simulated(settings)):
            return cls()
        count = given.num_speculative_tokens
        if given.acceptance_rate is None:
            own = cls._measured(given)
        else:
            usual_cost = 0.0 if given.method == "ngram" else _DRAFT_COST
            proposer = ProposerSpec(given.method, count, usual_cost)
            own = cls((1.0,) * count, (given.acceptance_rate,) * count, usual_cost, proposer)
        if given.draft_cost is not None:
            return own._replace(cost=given.draft_cost, proposer=own.proposer._replace(draft_cost=given.draft_cost))
        return own._replace(cost=0.0) if settings.step_time else own

    @classmethod
    def _measured(cls, given: Speculation) -> Self:
        try:
            summary = load_run(given.measured or "").summary
        except InputError as error:
            raise speculation_error(f"measured: {error}") from None
        if "draft_method" not in summary or not summary["draft_tokens"]:
            raise speculation_error(f"{given.measured} is no run of the real engine with drafts. Name one that is.")
        if given.method not in (None, summary["draft_method"]):
            raise speculation_error(f"{given.measured} measured {summary['draft_method']}, not {given.method}.")
        odds, count = summary["draft_odds"], given.num_speculative_tokens
        if count > (most := len(odds["found"])):
            raise speculation_error(
                f"{given.measured} measured only {most} drafts a step. Lower num_speculative_tokens."
            )
        found, accepted = (tuple(own or 0.0 for own in odds[name][:count]) for name in ("found", "accepted"))
        cost = summary["draft_cost"]
        return cls(found, accepted, cost, ProposerSpec(summary["draft_method"], count, cost))


class Acceptance:
    def __init__(self, drafting: Drafting, seed: str, tally: Counter[str]) -> None:
        self._drafting = drafting
        self._random = random.Random(seed).random
        self._tally = tally

    def outcome(self, plan: SchedulerOutput) -> ModelRunnerOutput:
        found, chances = self._drafting.found, self._drafting.accepted
        accepted = {}
        for chunk in plan.chunks:
            if chunk.drafts:
                kept = 0
                while kept < chunk.drafts and self._random() < chances[kept]:
                    kept += 1
                accepted[chunk.request] = kept
        count_drafts(self._tally, plan, accepted, len(found))
        for chunk in plan.chunks if found[-1] < 1 else ():
            if chunk.samples:
                luck = self._random()
                chunk.request.drafts_found = sum(luck < chance for chance in found)
        return ModelRunnerOutput(accepted=accepted)
