"""What the studies share: their two flags, intervals over seeds, and the figure and table that each ends with."""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import plotly.express as px
from scipy import stats

import testbed

_parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
_parser.add_argument("--real", action="store_true", help="Measure the real engine, at small scale.")
_parser.add_argument("--out", type=Path, default=Path("figures"), help="Where the figure goes.")
ARGUMENTS = _parser.parse_args()
REAL = ARGUMENTS.real
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEEDS = range(3 if REAL else 5)
Table = pd.DataFrame
_SCRATCH = tempfile.TemporaryDirectory()


class Estimate(NamedTuple):
    """A mean, and its 95% interval over seeds. That leaves out the cost model's error."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return "{:.3g} ({:.3g} to {:.3g})".format(*self)


def estimate(values: Iterable[float]) -> Estimate:
    sample = np.array(list(values), float)
    reach = stats.t.ppf(0.975, len(sample) - 1) * stats.sem(sample)
    return Estimate(sample.mean(), sample.mean() - reach, sample.mean() + reach)


def only_simulated() -> None:
    if REAL:
        _parser.error("this study needs more than one small device, so it has no --real")


def run(**settings: Any) -> Any:
    """Simulates Llama-3.1-8B on an H100, or with --real measures a small model on this machine."""
    if REAL:
        return testbed.benchmark(out=None, **{"model": SMALL_MODEL} | settings)
    return testbed.simulate(out=None, **settings)


def as_trace(rows: list[dict[str, Any]]) -> Path:
    pd.DataFrame(rows).to_json(path := Path(_SCRATCH.name, "trace.jsonl"), orient="records", lines=True)
    return path


def curves(rows: list[dict[str, Any]], x: str, y: str, color: str | None = None, **options: Any) -> Any:
    """Draws a line for each `color`, through the means over seeds, with their intervals."""
    groups = pd.DataFrame(rows).groupby([color, x] if color else [x])[y]
    points = (
        groups.mean()
        .to_frame()
        .assign(reach=groups.agg(lambda values: estimate(values).high - values.mean()))
        .reset_index()
    )
    return px.line(points, x, y, color=color, error_y="reach", markers=True, **options)


def per_seed(rows: list[dict[str, Any]], figure: Callable[[Table], float]) -> Estimate:
    return estimate(figure(table) for _, table in pd.DataFrame(rows).groupby("seed"))


def report(figure: Any, *findings: tuple[str, str, Estimate | str]) -> None:
    """Writes the figure and prints the findings: what was looked at, what is claimed of it, and our result."""
    title = (sys.modules["__main__"].__doc__ or "").splitlines()[0]
    kind = "measured" if REAL else "simulated"
    figure.update_layout(title=f"{title} ({kind.title()})", title_font_size=14, template="simple_white")
    ARGUMENTS.out.mkdir(parents=True, exist_ok=True)
    path = ARGUMENTS.out / f"{Path(sys.argv[0]).stem}-{kind}.html"
    figure.write_html(path, include_plotlyjs="directory")
    lines = [f"\n{title}\n", f"| | Claimed | {kind.title()} |", "| --- | --- | --- |"]
    print("\n".join([*lines, *(f"| {' | '.join(map(str, finding))} |" for finding in findings), f"\nFigure: {path}"]))
