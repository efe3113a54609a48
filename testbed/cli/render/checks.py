"""Prints how testbed compares with recordings of vLLM."""

from collections.abc import Sequence

from testbed.cli.render.terminal import say, show_table
from testbed.studies.validation.scheduler_cases import Verdict


def show_verdicts(verdicts: Sequence[Verdict]) -> None:
    recorded = [verdict for verdict in verdicts if verdict.case.steps is not None]
    kinds: dict[str, list[Verdict]] = {}
    for verdict in recorded:
        kinds.setdefault(verdict.case.name.partition("-")[0], []).append(verdict)

    def matching(group: Sequence[Verdict]) -> int:
        return sum(verdict.first_difference is None for verdict in group)

    if recorded:
        rows = [
            [kind, str(len(group)), f"{sum(len(verdict.steps) for verdict in group):,}", str(matching(group))]
            for kind, group in kinds.items()
        ]
        show_table(["Kind", "Cases", "Steps", "Matching cases"], rows)
        for verdict in recorded:
            if (step := verdict.first_difference) is not None:
                say(f"{verdict.case.name} differs at step {step}", "red")
                for who, steps in (("recorded", verdict.case.steps or []), ("ours", verdict.steps)):
                    say(f"  {who + ':':<9} {steps[step] if step < len(steps) else 'no such step'}")
        say(f"{matching(recorded)} of {len(recorded)} cases match at every step.", "bold")
    if len(recorded) < len(verdicts):
        say(f"{len(verdicts) - len(recorded)} cases have no recorded steps to compare with; --json prints ours.")
