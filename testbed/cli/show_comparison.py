"""Prints two runs side by side."""

from testbed.cli.terminal import number, percent, say, setting_text, show_table
from testbed.results.comparison import compare
from testbed.results.describe import describe_deployment, describe_load
from testbed.results.run import Run


def show_comparison(a: Run, b: Run) -> None:
    for name, run in (("A", a), ("B", b)):
        say(f"{name}  {describe_deployment(run)}", "bold")
        say(f"   {describe_load(run)}")
    comparison = compare(a, b)
    if settings := comparison["settings"]:
        show_table(["Setting", "A", "B"], [[name, *map(setting_text, values)] for name, values in settings.items()])
    else:
        say("No setting differs.")
    rows = [
        [key, number(figure["a"]), number(figure["b"]), percent(figure["change"], signed=True)]
        for key, figure in comparison["figures"].items()
        if figure["a"] or figure["b"]
    ]
    show_table(["Figure", "A", "B", "B against A"], rows)
