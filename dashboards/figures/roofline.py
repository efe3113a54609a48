"""A run's steps under their GPU's peak arithmetic and bandwidth."""

import numpy as np
from numpy.typing import NDArray

from testbed.dashboards.figures.plot import BLUE, DASHES, GREY, ORANGE, Json, Plot, log_axis, plain
from testbed.dashboards.records import RunRecords

# Of the steps that fall in one cell of a grid this fine, one is drawn. So an odd one is never dropped.
_CELLS = 100


def roofline_plot(records: RunRecords) -> Plot | None:
    """None if the run has no steps whose work is known."""
    points: list[Json] = []
    roofs: dict[tuple[float, float], str] = {}
    for (pool, steps, busy_ns), worked in zip(records.by_pool, records.worked, strict=True):
        if not (worked and len(busy_ns)):
            continue
        work, flops, moved = worked
        intensity, tflops = flops / moved, flops * steps["steps"] / busy_ns / 1e3
        prompts = steps["prefill_tokens"] > 0
        kept = _thinned(intensity, tflops, prompts)
        for name, rows, shade in (
            ("Only decodes", kept[~prompts[kept]], BLUE),
            ("With prompts", kept[prompts[kept]], ORANGE),
        ):
            tokens = steps["prefill_tokens"][rows] + steps["decode_tokens"][rows]
            marker = {"color": shade, "size": 5, "opacity": 0.7, "symbol": "circle" if shade == BLUE else "diamond"}
            points.append(
                {
                    "x": intensity[rows].tolist(),
                    "y": tflops[rows].tolist(),
                    "text": tokens.tolist(),
                    "name": name,
                    "marker": marker,
                }
            )
        if work.peak_flops_per_s and work.peak_bytes_per_s:
            roofs[work.peak_flops_per_s / 1e12, work.peak_bytes_per_s / 1e12] = pool["device"]
    if not points:
        return None
    xs = [x for own in points for x in own["x"]] + [2 * peak / bandwidth for peak, bandwidth in roofs]
    ys = [y for own in points for y in own["y"]] + [peak for peak, _ in roofs]
    plot = Plot(320)
    panel = plot.panel(log_axis("Arithmetic intensity (FLOP/byte)", xs), log_axis("Arithmetic (TFLOP/s a device)", ys))
    for own in (own for own in points if own["x"]):
        panel.add(
            mode="markers", hovertemplate="%{text:,} tokens: %{y:,.3~r} TFLOP/s<extra></extra>", meta="steps", **own
        )
    for index, ((peak, bandwidth), device) in enumerate(roofs.items()):
        across = [min(xs) / 4, peak / bandwidth, 4 * max(xs)]
        line = {"color": GREY, "width": 2, "dash": DASHES[(index + 1) % len(DASHES)]}
        name = plain(f"Peak of {device}", 40)
        panel.add(
            x=across, y=[min(peak, x * bandwidth) for x in across], mode="lines", line=line, name=name, meta="roof"
        )
    return plot


def _thinned(xs: NDArray[np.float64], ys: NDArray[np.float64], kinds: NDArray[np.bool_]) -> NDArray[np.intp]:
    cells = kinds.astype(np.int32)
    for values in (xs, ys):
        logs = np.log(values, dtype=np.float32)
        cells = cells * _CELLS + ((logs - logs.min()) * ((_CELLS - 1) / (np.ptp(logs) or 1))).astype(np.int32)
    chosen = np.full(2 * _CELLS**2, -1)
    chosen[cells] = np.arange(len(cells))
    return chosen[chosen >= 0]
