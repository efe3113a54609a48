"""Prints how testbed compares with recordings of vLLM."""

from collections.abc import Sequence

from testbed.cli.render.terminal import say, show_table
from testbed.studies.validation.scheduler_cases import Verdict


def show_verdicts(verdicts: Sequence[Verdict]) -> None:
    """Prints how many recorded cases the scheduler reproduces, and where each of the others first differs."""
    recorded = [verdict for verdict in verdicts if verdict.case.steps is not None]
    if recorded:
        _show_kinds(recorded)
        for verdict in recorded:
            _show_first_difference(verdict)
        say(f"{_count_matching(recorded)} of {len(recorded)} cases match at every step.", "bold")
    if len(recorded) < len(verdicts):
        say(f"{len(verdicts) - len(recorded)} cases have no recorded steps to compare with; --json prints testbed's.")


def _show_kinds(verdicts: Sequence[Verdict]) -> None:
    """Prints a row for each kind of case. The kind is the first word of a case's name."""
    by_kind: dict[str, list[Verdict]] = {}
    for verdict in verdicts:
        kind, _, _ = verdict.case.name.partition("-")
        by_kind.setdefault(kind, []).append(verdict)
    rows = []
    for kind, group in by_kind.items():
        steps = sum(len(verdict.steps) for verdict in group)
        rows.append([kind, str(len(group)), f"{steps:,}", str(_count_matching(group))])
    show_table(["Kind", "Cases", "Steps", "Matching cases"], rows)


def _show_first_difference(verdict: Verdict) -> None:
    step = verdict.first_difference
    if step is None:
        return
    say(f"{verdict.case.name} differs at step {step}", "red")
    for label, steps in (("recorded:", verdict.case.steps or []), ("ours:", verdict.steps)):
        decision = steps[step] if step < len(steps) else "no such step"
        say(f"  {label:<9} {decision}")


def _count_matching(verdicts: Sequence[Verdict]) -> int:
    return sum(verdict.first_difference is None for verdict in verdicts)
