import csv
from pathlib import Path

import numpy as np

SCRIPT = "<script>window.hacked=1<script><img src=x onerror=window.hacked=1>"


def drawn(page, figure):
    """The traces and the layout that Plotly has drawn."""
    plot = page.locator(f".figure.{figure} .js-plotly-plot").first
    plot.locator(".cartesianlayer .trace").first.wait_for(state="attached", timeout=120_000)
    return plot.evaluate("plot => JSON.parse(JSON.stringify({data: plot.data, layout: plot.layout}))")


def traces(page, figure, **wanted):
    data = drawn(page, figure)["data"]
    return [trace for trace in data if all(trace.get(key) == value for key, value in wanted.items())]


def choose(page, name, label):
    page.locator(f".for-{name} .dash-dropdown").click()
    page.get_by_role("option", name=label).first.click()


def downloaded(page, link):
    with page.expect_download() as download:
        link.click()
    with Path(download.value.path()).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def close(actual, expected):
    return np.shape(actual) == np.shape(expected) and np.allclose(actual, expected, rtol=1e-9)
