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
    console().print(printable(text, keep="\n"), style=style, soft_wrap=True)


def show_table(headers: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> None:
    """A table too wide for the terminal is cut into several, each with the text columns, since no cell may wrap."""
    headers = [printable(header, keep="\n") for header in headers]
    rows = [list(map(printable, row)) for row in rows]
    out, columns = console(), list(zip(headers, *rows, strict=True))
    widths = [2 + max(len(line) for cell in column for line in cell.splitlines() or [""]) for column in columns]
    parts: list[list[int]] = [[]]
    for index in range(text_columns, len(columns)):
        if parts[-1] and sum(widths[:text_columns]) + sum(widths[at] for at in (*parts[-1], index)) > out.width:
            parts.append([])
        parts[-1].append(index)
    for part in parts:
        table, shown = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True), [*range(text_columns), *part]
        for index in shown:
            is_text = index < text_columns
            table.add_column(
                headers[index], justify="left" if is_text else "right", overflow="fold", no_wrap=not is_text
            )
        for row in zip(*(columns[index][1:] for index in shown), strict=True):
            table.add_row(*row)
        out.print(table)


def show_list(rows: Iterable[tuple[str, str]]) -> None:
    """Names, each with a text that wraps beside it."""
    table = Table(box=None, show_header=False, width=min(console().width, 120))
    table.add_column(width=16, no_wrap=True)
    table.add_column(ratio=1)
    for name, text in rows:
        table.add_row(printable(name), printable(text, keep="\n"))
    console().print(table, "")


def show_facts(facts: Mapping[str, str]) -> None:
    for title, text in facts.items():
        say(f" {title:<12} {printable(text)}")


def show_warnings(warnings: Iterable[str]) -> None:
    for warning in dict.fromkeys(warnings):
        say(f"Warning: {printable(warning)}", "yellow")
