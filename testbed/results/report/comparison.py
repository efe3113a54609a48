"""A comparison of two runs as tables, for the terminal and the dashboard."""

from testbed.results.metrics.comparison import FIGURE_TITLES, RunComparison
from testbed.results.report.text import Sheet, number, percent, setting_text


def setting_sheet(comparison: RunComparison, names: tuple[str, str] = ("A", "B")) -> Sheet:
    """Lists the settings that differ."""
    rows = [[name, *map(setting_text, values)] for name, values in comparison["settings"].items()]
    return Sheet(["Setting", *names], rows)


def figure_sheet(
    comparison: RunComparison, names: tuple[str, str] = ("A", "B"), change_title: str = "B against A"
) -> Sheet:
    """Lists the figures, except for those that are zero or undefined in both runs."""
    rows = [
        [FIGURE_TITLES[key], number(figure["a"]), number(figure["b"]), percent(figure["change"], signed=True)]
        for key, figure in comparison["figures"].items()
        if figure["a"] or figure["b"]
    ]
    return Sheet(["Figure", *names, change_title], rows)
