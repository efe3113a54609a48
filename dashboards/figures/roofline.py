"""A run's steps under their GPU's peak arithmetic and bandwidth."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from testbed.dashboards.figures.plot import BLUE, DASHES, GREY, ORANGE, Panel, Plot, log_axis, safe_label
from testbed.dashboards.run_records import PoolSteps, RunRecords, StepWork
from testbed.json_types import Json

# Of the steps that fall in one cell of a grid this fine, one is drawn. So an outlier is never dropped.
_CELLS = 100


class _Roof(NamedTuple):
    peak_tflops: float
    peak_tb_per_s: float

    @property
    def ridge(self) -> float:
        """The FLOPs per byte from which compute is the bound."""
        return self.peak_tflops / self.peak_tb_per_s


def roofline_plot(records: RunRecords) -> Plot | None:
    """Plots the steps' TFLOP/s against their arithmetic intensity. Returns None if no step's work is known."""
    traces: list[Json] = []
    devices: dict[_Roof, str] = {}
    for pool_steps, step_work in zip(records.by_pool, records.step_work, strict=True):
        if step_work is None or not len(pool_steps.busy_ns):
            continue
        traces += _step_traces(pool_steps, step_work)
        work = step_work.work
        if work.peak_flops_per_s and work.peak_bytes_per_s:
            devices[_Roof(work.peak_flops_per_s / 1e12, work.peak_bytes_per_s / 1e12)] = pool_steps.pool["device"]
    if not traces:
        return None
    xs = [x for trace in traces for x in trace["x"]] + [2 * roof.ridge for roof in devices]
    ys = [y for trace in traces for y in trace["y"]] + [roof.peak_tflops for roof in devices]
    plot = Plot(320)
    panel = plot.panel(log_axis("Arithmetic intensity (FLOP/byte)", xs), log_axis("Compute (TFLOP/s per device)", ys))
    for trace in traces:
        panel.add(**trace)
    for index, (roof, device) in enumerate(devices.items(), 1):
        _add_roof(panel, roof, device, [min(xs) / 4, roof.ridge, 4 * max(xs)], DASHES[index % len(DASHES)])
    return plot


def _step_traces(pool_steps: PoolSteps, step_work: StepWork) -> list[Json]:
    """Returns a trace of a pool's steps that only decode and one of its others, each if there are any."""
    steps = pool_steps.steps
    intensity = step_work.flops / step_work.moved_bytes
    tflops = step_work.flops * steps["steps"] / pool_steps.busy_ns / 1e3
    has_prefill = steps["prefill_tokens"] > 0
    kept = _one_row_per_cell(intensity, tflops, has_prefill)
    return [
        {
            "x": intensity[rows].tolist(),
            "y": tflops[rows].tolist(),
            "text": (steps["prefill_tokens"][rows] + steps["decode_tokens"][rows]).tolist(),
            "name": name,
            "mode": "markers",
            "marker": {"color": colour, "size": 5, "opacity": 0.7, "symbol": symbol},
            "hovertemplate": "%{text:,} tokens: %{y:,.3~r} TFLOP/s<extra></extra>",
            "meta": "steps",
        }
        for name, rows, colour, symbol in (
            ("Decode only", kept[~has_prefill[kept]], BLUE, "circle"),
            ("With prefill", kept[has_prefill[kept]], ORANGE, "diamond"),
        )
        if len(rows)
    ]


def _add_roof(panel: Panel, roof: _Roof, device: str, xs: list[float], dash: str) -> None:
    panel.add(
        x=xs,
        y=[min(roof.peak_tflops, x * roof.peak_tb_per_s) for x in xs],
        mode="lines",
        line={"color": GREY, "width": 2, "dash": dash},
        name=safe_label(f"Peak of {device}", 40),
        meta="roof",
    )


def _one_row_per_cell(xs: NDArray[np.float64], ys: NDArray[np.float64], kinds: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Picks one point of each kind from every cell of a logarithmic grid."""
    cells = kinds.astype(np.int32)
    for values in (xs, ys):
        logs = np.log(values, dtype=np.float32)
        cells_per_log = (_CELLS - 1) / (np.ptp(logs) or 1)
        cells = cells * _CELLS + ((logs - logs.min()) * cells_per_log).astype(np.int32)
    row_in_cell = np.full(2 * _CELLS**2, -1)
    row_in_cell[cells] = np.arange(len(cells))
    return row_in_cell[row_in_cell >= 0]
