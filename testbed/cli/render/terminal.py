"""The look of tables and messages. Users' text stays text: markup is off, and control characters are spelled out."""

from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from testbed.results.report.text import printable


def console() -> Console:
    plain = Console(markup=False, highlight=False, emoji=False)
    if not plain.is_terminal:
        plain.width = 160
    return plain


def say(text: str = "", style: str | None = None) -> None:
    """Prints a line, and leaves its wrapping to the terminal so that a command can be copied."""
    console().print(printable(text, keep="\n"), style=style, soft_wrap=True)


def show_table(headers: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> None:
    """Prints a table whose first `text_columns` name the row.

    No number may wrap, so a table too wide for the terminal is cut into several, each with the text columns.
    """
    headers = [printable(header, keep="\n") for header in headers]
    rows = [list(map(printable, row)) for row in rows]
    widths = [_column_width(column) for column in zip(headers, *rows, strict=True)]
    output = console()
    for number_columns in _split_to_fit(widths, text_columns, output.width):
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for header in headers[:text_columns]:
            table.add_column(header, justify="left", overflow="fold")
        for index in number_columns:
            table.add_column(headers[index], justify="right", overflow="fold", no_wrap=True)
        for row in rows:
            table.add_row(*row[:text_columns], *(row[index] for index in number_columns))
        output.print(table)


def show_list(rows: Iterable[tuple[str, str]]) -> None:
    """Prints names, each with a text that wraps beside it."""
    table = Table(box=None, show_header=False, width=min(console().width, 120))
    table.add_column(width=16, no_wrap=True)
    table.add_column(ratio=1)
    for name, text in rows:
        table.add_row(printable(name), printable(text, keep="\n"))
    console().print(table, "")


def show_labelled(lines: Mapping[str, str], style: str | None = None) -> None:
    """Prints each line after its label, with the labels in a column."""
    for label, text in lines.items():
        say(f" {label:<12} {printable(text)}", style)


def show_warnings(warnings: Iterable[str]) -> None:
    """Prints each distinct warning once."""
    for warning in dict.fromkeys(warnings):
        say(f"Warning: {printable(warning)}", "yellow")


def _column_width(cells: Sequence[str]) -> int:
    """Returns the width of a column with its padding."""
    return 2 + max((len(line) for cell in cells for line in cell.splitlines()), default=0)


def _split_to_fit(widths: Sequence[int], text_columns: int, max_width: int) -> list[list[int]]:
    """Splits the indices of the other columns into groups that each fit beside the text columns."""
    room = max_width - sum(widths[:text_columns])
    groups: list[list[int]] = [[]]
    used = 0
    for index in range(text_columns, len(widths)):
        if groups[-1] and used + widths[index] > room:
            groups.append([])
            used = 0
        groups[-1].append(index)
        used += widths[index]
    return groups
