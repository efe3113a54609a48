"""Prints two runs side by side."""

from testbed.cli.render.terminal import say, show_table
from testbed.results.metrics.comparison import compare
from testbed.results.report.comparison import figure_sheet, setting_sheet
from testbed.results.report.describe import describe_deployment, describe_load
from testbed.results.run import Run


def show_comparison(a: Run, b: Run) -> None:
    for name, run in (("A", a), ("B", b)):
        say(f"{name}  {describe_deployment(run)}", "bold")
        say(f"   {describe_load(run)}")
    comparison = compare(a, b)
    if comparison["settings"]:
        show_table(*setting_sheet(comparison))
    else:
        say("No setting differs.")
    show_table(*figure_sheet(comparison))
