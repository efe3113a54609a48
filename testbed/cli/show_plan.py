"""Prints the cheapest fleets."""

from testbed.cli.show_tuning import show_ending
from testbed.cli.terminal import say, show_table
from testbed.studies.answer import Answer
from testbed.studies.planning import account


def show_plan(plan: Answer) -> None:
    answer, grounds = account.opening(plan.summary)
    say(answer, "bold" if plan.feasible else "bold red")
    say(grounds)
    if plan.feasible:
        show_table(*account.fleet_sheet(plan.summary))
        for line in account.remarks(plan.summary):
            say(line)
    show_ending(plan.summary)
