"""The components that pages are made of. Text goes in as children, so it is never read as markup."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from dash import dcc, html

from testbed.dashboards.figures.plot import Plot
from testbed.dashboards.spreadsheet import sheet_csv
from testbed.dashboards.view import View
from testbed.results.report.text import Sheet

# A Dash component, a text, or None.
Component = Any
# A report leaves out whatever has this CSS class.
INTERACTIVE = "interactive"
_ROWS_PER_PAGE = 20
_GRAPH_CONFIG: Any = {
    "displaylogo": False,
    "responsive": True,
    "modeBarButtons": [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
    "toImageButtonOptions": {"format": "svg"},
}


def section(title: str, *content: Component, caption: str | None = None) -> Component:
    return html.Section([html.H2(title), note(caption) if caption else None, *content])


def side_by_side(*columns: Component) -> Component:
    return html.Div([html.Div(column) for column in columns if column is not None], className="columns")


def note(text: str) -> Component:
    return html.P(text, className="note")


def hint(text: str) -> Component:
    """Makes a note on how to use the page, which a report leaves out."""
    return html.P(text, className=f"note {INTERACTIVE}")


def finding(text: str) -> Component:
    """Makes the highlighted paragraph that gives a page's conclusion."""
    return html.P(text, className="finding")


def notices(texts: Iterable[str]) -> list[Component]:
    """Makes a warning box for each distinct text."""
    return [html.P(text, className="notice") for text in dict.fromkeys(texts)]


def link(text: str, href: str) -> Component:
    return dcc.Link(text, href=href)


def labelled(lines: Iterable[tuple[str, str]]) -> Component:
    """Makes a list of labels, each with its text."""
    items: list[Component] = []
    for label, text in lines:
        items += [html.Dt(label), html.Dd(text)]
    return html.Dl(items)


def command(line: str) -> Component:
    """Shows a command line, with a button that copies it."""
    copy_button = dcc.Clipboard(content=line, title="Copy", className=INTERACTIVE)
    return html.Div([html.Code(line), copy_button], className="command")


def graph(name: str, plot: Plot, leads_to: str = "") -> Component:
    """Shows a plot. A click on a point opens the URL `leads_to` plus the point's `customdata`, which must be quoted."""
    figure = plot.figure()
    style = {"height": f"{figure['layout']['height']}px"}
    drawn = dcc.Graph({"graph": name, "leads_to": leads_to}, figure=figure, config=_GRAPH_CONFIG, style=style)
    return html.Div(drawn, className=f"figure {name}")


def controls(*fields: Component) -> Component:
    return html.Div(list(fields), className=f"controls {INTERACTIVE}")


def field(title: str, control: Component, classes: str = "", help_text: str | None = None) -> Component:
    return html.Div([html.Label(title), control], className=f"field {classes}", title=help_text)


def dropdown(component_id: dict[str, str], options: Mapping[str, str], value: Any, **props: Any) -> Component:
    items: Any = [{"label": label, "value": key} for key, label in options.items()]
    props.setdefault("clearable", False)
    return dcc.Dropdown(items, value, id=component_id, searchable=len(items) > 12, **props)


def choice(title: str, param: str, options: Mapping[str, str], value: str | list[str], wide: bool = False) -> Component:
    """Makes a dropdown that changes one parameter of the URL. With a list as its `value`, it takes several."""
    is_multiple = isinstance(value, list)
    url_value = value if isinstance(value, str) else ",".join(value)
    control = dropdown({"param": param, "was": url_value}, options, value, multi=is_multiple, debounce=is_multiple)
    classes = f"for-{param}"
    if wide:
        classes += " wide"
    return field(title, control, classes)


def table(name: str, sheet: Sheet, view: View, links: Sequence[str] = ()) -> Component:
    """Shows a table. A long one has pages, and its download has all of it. Each row's first cell leads to its link."""
    csv_url = "data:text/csv;charset=utf-8," + quote(sheet_csv(sheet), errors="replace")
    footer: list[Component] = [html.A("Download CSV", href=csv_url, download=f"{name}.csv")]
    shown = range(len(sheet.rows))
    pages = math.ceil(len(sheet.rows) / _ROWS_PER_PAGE)
    if pages > 1 and not view.in_report:
        param = f"{name}_page"
        page = int(view.choice(param, [str(number) for number in range(1, pages + 1)], "1"))
        shown = shown[(page - 1) * _ROWS_PER_PAGE : page * _ROWS_PER_PAGE]
        footer += _page_buttons(view, param, page, pages)

    rows = []
    for index in shown:
        cells: list[Component] = [str(cell) for cell in sheet.rows[index]]
        if links:
            cells[0] = link(cells[0], links[index])
        rows.append(_table_row(html.Td, cells, sheet.text_columns))
    head = _table_row(html.Th, [" ".join(header.split()) for header in sheet.headers], sheet.text_columns)
    body = html.Table([html.Thead(head), html.Tbody(rows)])
    return html.Div([html.Div(body, className="scrolls"), html.Nav(footer)], className=f"sheet {name}")


def progress(text: str, done: int, total: int) -> Component:
    return html.Div([html.Progress(value=str(done), max=str(max(total, 1))), html.Span(text)], className="progress")


def button(text: str, action: str) -> Component:
    return html.Button(text, id={"action": action}, className=f"{action} {INTERACTIVE}")


def _table_row(cell_type: Any, cells: Sequence[Component], text_columns: int) -> Component:
    text_cells = [cell_type(cell, className="text") for cell in cells[:text_columns]]
    number_cells = [cell_type(cell, className=None) for cell in cells[text_columns:]]
    return html.Tr(text_cells + number_cells)


def _page_buttons(view: View, param: str, page: int, pages: int) -> list[Component]:
    # They are buttons because a link would scroll to the top.
    buttons = [
        html.Button(label, id={"turn_to": view.url_with(**{param: target})}, className="turn")
        for label, target in (("Previous", page - 1), ("Next", page + 1))
        if 1 <= target <= pages
    ]
    return [*buttons, html.Span(f"Page {page} of {pages}")]
