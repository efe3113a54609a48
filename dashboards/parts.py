"""What pages are made of. Text goes in as children, so it is never read as markup."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from dash import dcc, html

from testbed.dashboards.figures.plot import Plot
from testbed.dashboards.spreadsheet import sheet_csv
from testbed.dashboards.view import View
from testbed.results.report.text import Sheet

# A Dash component, a text, or None.
Part = Any
# A report leaves out whatever has this class.
INTERACTIVE = "interactive"
_ROWS_A_PAGE = 20
_GRAPH: Any = {
    "displaylogo": False,
    "responsive": True,
    "modeBarButtons": [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
    "toImageButtonOptions": {"format": "svg"},
}


def section(title: str, *content: Part, caption: str | None = None) -> Part:
    return html.Section([html.H2(title), note(caption) if caption else None, *content])


def side_by_side(*parts: Part) -> Part:
    return html.Div([html.Div(part) for part in parts if part is not None], className="columns")


def note(text: str) -> Part:
    return html.P(text, className="note")


def hint(text: str) -> Part:
    """On how to use the page."""
    return html.P(text, className=f"note {INTERACTIVE}")


def finding(text: str) -> Part:
    return html.P(text, className="finding")


def notices(texts: Iterable[str]) -> list[Part]:
    return [html.P(text, className="notice") for text in dict.fromkeys(texts)]


def link(text: str, href: str) -> Part:
    return dcc.Link(text, href=href)


def facts(lines: Iterable[tuple[str, str]]) -> Part:
    return html.Dl([part for title, text in lines for part in (html.Dt(title), html.Dd(text))])


def command(line: str) -> Part:
    copier = dcc.Clipboard(content=line, title="Copy", className=INTERACTIVE)
    return html.Div([html.Code(line), copier], className="command")


def graph(name: str, plot: Plot, leads_to: str = "") -> Part:
    """A click on a point opens the URL `leads_to`, with the point's `customdata`, already quoted, at its end."""
    figure = plot.figure()
    style = {"height": f"{figure['layout']['height']}px"}
    drawn = dcc.Graph({"graph": name, "leads_to": leads_to}, figure=figure, config=_GRAPH, style=style)
    return html.Div(drawn, className=f"figure {name}")


def controls(*fields: Part) -> Part:
    return html.Div(list(fields), className=f"controls {INTERACTIVE}")


def field(title: str, control: Part, classes: str = "", help_text: str | None = None) -> Part:
    return html.Div([html.Label(title), control], className=f"field {classes}", title=help_text)


def dropdown(identity: dict[str, str], options: Mapping[str, str], value: Any, **props: Any) -> Part:
    items: Any = [{"label": label, "value": key} for key, label in options.items()]
    return dcc.Dropdown(items, value, id=identity, searchable=len(items) > 12, **{"clearable": False, **props})


def choice(title: str, param: str, options: Mapping[str, str], value: str | list[str], wide: bool = False) -> Part:
    """Changes one parameter of the URL."""
    several = isinstance(value, list)
    identity = {"param": param, "was": value if isinstance(value, str) else ",".join(value)}
    control = dropdown(identity, options, value, multi=several, debounce=several)
    return field(title, control, f"for-{param}" + " wide" * wide)


def table(name: str, sheet: Sheet, view: View, links: Sequence[str] = ()) -> Part:
    """`links` are where each row's first cell leads. A long table has pages, and the download has all of it."""
    pages = 1 if view.in_report else max(1, -(-len(sheet.rows) // _ROWS_A_PAGE))
    page = int(view.choice(param := f"{name}_page", [str(n + 1) for n in range(pages)], "1"))
    shown = range(len(sheet.rows))[slice((page - 1) * _ROWS_A_PAGE, page * _ROWS_A_PAGE) if pages > 1 else slice(None)]

    def cells(kind: Any, row: Sequence[Part]) -> Part:
        return html.Tr(
            [kind(cell, className="text" if at < sheet.text_columns else None) for at, cell in enumerate(row)]
        )

    head = cells(html.Th, [" ".join(header.split()) for header in sheet.headers])
    rows = [list[Part](map(str, sheet.rows[at])) for at in shown]
    for row, at in zip(rows, shown, strict=True) if links else ():
        row[0] = link(row[0], links[at])
    data = "data:text/csv;charset=utf-8," + quote(sheet_csv(sheet), errors="replace")
    foot: list[Part] = [html.A("Download CSV", href=data, download=f"{name}.csv")]
    if pages > 1:
        turns = {"Previous": page - 1, "Next": page + 1}
        # A link would scroll to the top.
        foot += [
            html.Button(word, id={"turn_to": view.replace(**{param: to})}, className="turn")
            for word, to in turns.items()
            if 0 < to <= pages
        ]
        foot.append(html.Span(f"Page {page} of {pages}"))
    body = html.Table([html.Thead(head), html.Tbody([cells(html.Td, row) for row in rows])])
    return html.Div([html.Div(body, className="scrolls"), html.Nav(foot)], className=f"sheet {name}")


def progress(text: str, done: int, total: int) -> Part:
    return html.Div([html.Progress(value=str(done), max=str(max(total, 1))), html.Span(text)], className="progress")


def button(text: str, action: str) -> Part:
    return html.Button(text, id={"action": action}, className=f"{action} {INTERACTIVE}")
