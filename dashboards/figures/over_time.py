"""Each replica's queue, batch, KV use, hits and preemptions over a run."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from testbed.config.units import NS_PER_S
from testbed.dashboards.figures.plot import BLUE, COLOURS, GREY, Panel, Plot, axis, nth_colour
from testbed.dashboards.run_records import RunRecords
from testbed.results.storage.outline import BINS, bins_of

WAITING_TITLE = "Waiting<br>(requests)"
RUNNING_TITLE = "Batch<br>(requests)"
KV_USAGE_TITLE = "KV in use<br>(% of blocks)"
PREEMPTIONS_TITLE = "Preemptions<br>(count so far)"
_HIT_RATE_TITLE = "Prefix hits<br>(% of tokens)"
# A hit rate needs several requests to a bin, so it is taken over this many bins.
_BINS_PER_HIT_RATE = 10
Array = NDArray[Any]


def peaks(spans_ns: tuple[Array, Array], replicas: Array, columns: list[Array], end_ns: int, bins: int) -> list[Array]:
    """Returns for each column an array by replica and bin of time, of the largest value of the rows that overlap it.

    `spans_ns` are the rows' first and last times. A bin that no row overlaps has 0.
    """
    first_bins, last_bins = (bins_of(times_ns, end_ns, bins) for times_ns in spans_ns)
    first_cells = replicas * bins + first_bins
    # A row that reaches into later bins is repeated once for each of them.
    long_rows = np.flatnonzero(last_bins > first_bins)
    extra_bins = (last_bins - first_bins)[long_rows]
    repeated_rows = np.repeat(long_rows, extra_bins)
    offsets = np.arange(1, len(repeated_rows) + 1) - np.repeat(np.cumsum(extra_bins) - extra_bins, extra_bins)
    later_cells = first_cells[repeated_rows] + offsets
    grids = []
    for column in columns:
        grid = np.zeros((int(replicas.max(initial=0)) + 1) * bins, dtype=column.dtype)
        np.maximum.at(grid, first_cells, column)
        np.maximum.at(grid, later_cells, column[repeated_rows])
        grids.append(grid.reshape(-1, bins))
    return grids


def stacked_plot(panels: int) -> Plot:
    """Makes a plot for panels that lie one above the other."""
    plot = Plot(60 + 112 * panels, rows=panels, hovermode="x")
    plot.layout["grid"]["ygap"] = 0.16
    return plot


def stacked_panel(plot: Plot, title: str, values: Array, index: int, panels: int) -> Panel:
    """Adds the next panel of a `stacked_plot`. All share one axis of time, which only the last one labels."""
    is_last = index == panels - 1
    time_axis = axis("Time (s)" if is_last else "", showticklabels=is_last)
    if index > 0:
        time_axis["matches"] = "x"
    top = 1.08 * float(np.nanmax(values, initial=0)) or 1
    return plot.panel(time_axis, axis(title, range=[-0.02 * top, top], nticks=4, fixedrange=True))


def over_time_plot(records: RunRecords, chosen_replica: int) -> Plot:
    """Plots each replica's load. With more replicas than colours, it shows the chosen one and the highest of all."""
    series = _series(records)
    edges_s = (np.arange(BINS + 1) * records.end_ns / BINS / NS_PER_S).tolist()
    replicas = [replica for replica in sorted(records.pool_of) if replica < len(series[WAITING_TITLE])]
    plot = stacked_plot(len(series))

    def add_line(panel: Panel, title: str, name: str, values: Array, colour: str) -> None:
        panel.add(
            x=edges_s,
            y=[*values.tolist(), float(values[-1])],
            customdata=edges_s,
            mode="lines",
            line={"color": colour, "width": 1.3, "shape": "hv"},
            hovertemplate="%{y:,.3~r}",
            name=name,
            meta=title,
        )

    for index, (title, grid) in enumerate(series.items()):
        panel = stacked_panel(plot, title, grid, index, len(series))
        if len(replicas) <= len(COLOURS):
            for position, replica in enumerate(replicas):
                add_line(panel, title, records.replica_title(replica), grid[replica], nth_colour(position))
        else:
            add_line(panel, title, "Highest of all replicas", np.fmax.reduce(grid), GREY)
            if chosen_replica in replicas:
                add_line(panel, title, records.replica_title(chosen_replica), grid[chosen_replica], BLUE)
    return plot


def _series(records: RunRecords) -> dict[str, Array]:
    """Returns each panel's values by replica and bin of time, under its title."""
    steps = records.steps
    spans_ns = steps["start_ns"], steps["start_ns"] + records.busy_ns - 1
    columns = [steps["waiting"], steps["running"], steps["used_blocks"]]
    waiting, running, used_blocks = peaks(spans_ns, steps["replica"], columns, records.end_ns, BINS)
    replica_count = len(used_blocks)
    total_blocks = np.ones(replica_count)
    for replica, pool in records.pool_of.items():
        if replica < replica_count:
            total_blocks[replica] = pool["engine"]["num_blocks"]
    return {
        WAITING_TITLE: waiting,
        RUNNING_TITLE: running,
        KV_USAGE_TITLE: 100 * used_blocks / total_blocks[:, None],
        _HIT_RATE_TITLE: _hit_percentages(records, replica_count),
        PREEMPTIONS_TITLE: _preemptions_so_far(records, replica_count),
    }


def _hit_percentages(records: RunRecords, replica_count: int) -> Array:
    """Returns the prefix cache's hit rate, by when requests were admitted. It is NaN where none were."""
    requests = records.requests
    rows = ~np.isnan(requests["admitted_ns"]) & (requests["replica"] >= 0) & (requests["replica"] < replica_count)
    shape = (replica_count, BINS // _BINS_PER_HIT_RATE)
    replicas = requests["replica"][rows]
    admitted_ns = requests["admitted_ns"][rows]
    hit_tokens = _binned_sums(replicas, admitted_ns, requests["cached_tokens"][rows], records.end_ns, shape)
    prompt_tokens = _binned_sums(replicas, admitted_ns, requests["input_tokens"][rows], records.end_ns, shape)
    if records.prefill_replicas:
        # A request's record names the replica that decoded it, so hits are known only for the prefill pool as a whole.
        is_prefill = np.isin(np.arange(replica_count), records.prefill_replicas)[:, None]
        hit_tokens = np.where(is_prefill, hit_tokens.sum(axis=0), 0)
        prompt_tokens = np.where(is_prefill, prompt_tokens.sum(axis=0), 0)
    percentages = 100 * hit_tokens / np.where(prompt_tokens, prompt_tokens, np.nan)
    return np.repeat(percentages, _BINS_PER_HIT_RATE, axis=1)


def _preemptions_so_far(records: RunRecords, replica_count: int) -> Array:
    steps = records.steps
    totals = steps["total_preemptions"]
    increases = np.diff(totals, prepend=0)
    # The count starts from zero for each replica, and again after a restart.
    starts_again = (increases < 0) | (np.diff(steps["replica"], prepend=-1) != 0)
    increases = np.where(starts_again, totals, increases)
    rows = np.flatnonzero(increases)
    shape = (replica_count, BINS)
    per_bin = _binned_sums(steps["replica"][rows], steps["start_ns"][rows], increases[rows], records.end_ns, shape)
    return per_bin.cumsum(axis=1)


def _binned_sums(replicas: Array, times_ns: Array, values: Array, end_ns: int, shape: tuple[int, int]) -> Array:
    """Adds up values in an array of that shape, by replica and bin of time."""
    replica_count, bins = shape
    cells = replicas * bins + bins_of(times_ns, end_ns, bins)
    return np.bincount(cells, values, replica_count * bins).reshape(shape)
