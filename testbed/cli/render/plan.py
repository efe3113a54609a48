"""Prints the cheapest fleets."""

from testbed.cli.render.terminal import say, show_table
from testbed.cli.render.tuning import show_ending
from testbed.studies.planning import report
from testbed.studies.search.answer import Answer


def show_plan(plan: Answer) -> None:
    answer, grounds = report.opening(plan.summary)
    say(answer, "bold" if plan.feasible else "bold red")
    say(grounds)
    if plan.feasible:
        show_table(*report.fleet_sheet(plan.summary))
        for line in report.remarks(plan.summary):
            say(line)
    show_ending(plan.summary)
