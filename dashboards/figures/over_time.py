"""Each replica's queue, batch, KV use, hits and preemptions over a run."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from testbed.config.units import NS_PER_S
from testbed.dashboards.figures.plot import BLUE, COLOURS, GREY, Panel, Plot, axis, colour
from testbed.dashboards.records import RunRecords
from testbed.results.storage.outline import BINS, bins_of

# A share of hits needs several requests to a bin.
_BINS_A_SHARE = 10
Grid = NDArray[Any]


def peaks(spans_ns: tuple[Grid, Grid], lanes: Grid, columns: list[Grid], end_ns: int, bins: int) -> list[Grid]:
    """For each column, lane and bin of time: the largest value of the rows that overlap it, or 0 if none does."""
    first, last = (bins_of(edge, end_ns, bins) for edge in spans_ns)
    long = np.flatnonzero(last > first)
    rows = np.repeat(long, more := (last - first)[long])
    cells = lanes * bins + first
    later = cells[rows] + np.arange(1, len(rows) + 1) - np.repeat(np.cumsum(more) - more, more)
    grids = []
    for column in columns:
        grid = np.zeros((int(lanes.max(initial=0)) + 1) * bins, dtype=column.dtype)
        np.maximum.at(grid, cells, column)
        np.maximum.at(grid, later, column[rows])
        grids.append(grid.reshape(-1, bins))
    return grids


def stacked_plot(panels: int) -> Plot:
    plot = Plot(60 + 112 * panels, rows=panels, hovermode="x")
    plot.layout["grid"]["ygap"] = 0.16
    return plot


def stacked_panel(plot: Plot, title: str, values: Grid, index: int, panels: int) -> Panel:
    """They share the last one's axis of time."""
    last = index == panels - 1
    time = axis("Time (s)" * last, showticklabels=last, **({"matches": "x"} if index else {}))
    top = 1.08 * float(np.nanmax(values, initial=0)) or 1
    return plot.panel(time, axis(title, range=[-0.02 * top, top], nticks=4, fixedrange=True))


def over_time_plot(records: RunRecords, chosen: int) -> Plot:
    """With more replicas than colours, it shows the chosen one and the highest of all."""
    series = _series(records)
    edges_s = (np.arange(BINS + 1) * records.end_ns / BINS / NS_PER_S).tolist()
    replicas = [own for own in sorted(records.pool_of) if own < len(series["Waiting<br>(requests)"])]
    plot = stacked_plot(len(series))
    for index, (title, grid) in enumerate(series.items()):
        panel = stacked_panel(plot, title, grid, index, len(series))
        lines = {records.replica_title(own): (grid[own], colour(at)) for at, own in enumerate(replicas)}
        if len(replicas) > len(COLOURS):
            own = {records.replica_title(chosen): (grid[chosen], BLUE)} if chosen in replicas else {}
            lines = {"Highest of all replicas": (np.fmax.reduce(grid), GREY)} | own
        for name, (values, shade) in lines.items():
            panel.add(
                x=edges_s,
                y=[*values.tolist(), float(values[-1])],
                customdata=edges_s,
                mode="lines",
                line={"color": shade, "width": 1.3, "shape": "hv"},
                hovertemplate="%{y:,.3~r}",
                name=name,
                meta=title,
            )
    return plot


def _series(records: RunRecords) -> dict[str, Grid]:
    steps, requests = records.steps, records.requests
    replica, total = steps["replica"], steps["total_preemptions"]
    # A replica counts from zero again after a restart.
    new = np.diff(total, prepend=0)
    new = np.where((new < 0) | (np.diff(replica, prepend=-1) != 0), total, new)
    spans_ns = steps["start_ns"], steps["start_ns"] + records.busy_ns - 1
    columns = [steps[name] for name in ("waiting", "running", "used_blocks")]
    waiting, running, used = peaks(spans_ns, replica, columns, records.end_ns, BINS)
    lanes = len(used)

    def sums(lane: Grid, times_ns: Grid, values: Grid, bins: int) -> Grid:
        cells = lane * bins + bins_of(times_ns, records.end_ns, bins)
        return np.bincount(cells, values, lanes * bins).reshape(lanes, bins)

    rows = ~np.isnan(requests["admitted_ns"]) & (requests["replica"] >= 0) & (requests["replica"] < lanes)
    hit, asked = (
        sums(requests["replica"][rows], requests["admitted_ns"][rows], requests[name][rows], BINS // _BINS_A_SHARE)
        for name in ("cached_tokens", "input_tokens")
    )
    if prefilling := records.prefill_replicas:
        # A request's record names the replica that decoded it, so hits are known only for the prefill pool as a whole.
        is_prefill = np.isin(np.arange(lanes), prefilling)[:, None]
        hit, asked = is_prefill * hit.sum(axis=0), is_prefill * asked.sum(axis=0)
    blocks = [records.pool_of[own]["engine"]["num_blocks"] if own in records.pool_of else 1 for own in range(lanes)]
    preempting = np.flatnonzero(new)
    preemptions = sums(replica[preempting], steps["start_ns"][preempting], new[preempting], BINS)
    return {
        "Waiting<br>(requests)": waiting,
        "Batch<br>(requests)": running,
        "KV in use<br>(% of blocks)": 100 * used / np.array(blocks)[:, None],
        "Prefix hits<br>(% of tokens)": np.repeat(100 * hit / np.where(asked, asked, np.nan), _BINS_A_SHARE, axis=1),
        "Preemptions<br>(count so far)": preemptions.cumsum(axis=1),
    }
