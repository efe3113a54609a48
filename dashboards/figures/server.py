"""What can be seen of a server from outside over a run: the requests in flight, and its `/metrics`."""

from typing import NamedTuple

import numpy as np

from testbed.config.units import NS_PER_S
from testbed.dashboards.figures import over_time
from testbed.dashboards.figures.plot import BLUE, Plot
from testbed.dashboards.run_records import RunRecords
from testbed.results.storage.outline import BINS
from testbed.results.storage.store import read_columns
from testbed.results.storage.tables import SAMPLES

_METRIC_TITLES = {
    "waiting": over_time.WAITING_TITLE,
    "running": over_time.RUNNING_TITLE,
    "kv_usage": over_time.KV_USAGE_TITLE,
    "total_preemptions": over_time.PREEMPTIONS_TITLE,
}


class _Series(NamedTuple):
    title: str
    times_ns: over_time.Array
    values: over_time.Array


def server_plot(records: RunRecords) -> Plot:
    all_series = [_in_flight(records), *_server_metrics(records)]
    plot = over_time.stacked_plot(len(all_series))
    for index, (title, times_ns, values) in enumerate(all_series):
        panel = over_time.stacked_panel(plot, title, values, index, len(all_series))
        panel.add(
            x=(times_ns / NS_PER_S).tolist(),
            y=values.tolist(),
            mode="lines",
            line={"color": BLUE, "width": 1.3},
            hovertemplate="%{y:,.3~r}<extra></extra>",
            meta=title,
        )
    return plot


def _in_flight(records: RunRecords) -> _Series:
    """Returns the most requests in flight in each bin of time, as the client counts them."""
    sent_ns = records.requests["sent_ns"]
    times_ns = np.concatenate([sent_ns, records.requests["finish_ns"]])
    by_time = np.argsort(times_ns, kind="stable")
    times_ns = times_ns[by_time]
    changes = np.where(by_time < len(sent_ns), 1, -1)
    # Each count lasts from one event to the next.
    counts = np.cumsum(changes)[:-1]
    (grid,) = over_time.peaks((times_ns[:-1], times_ns[1:]), np.zeros_like(counts), [counts], records.end_ns, BINS)
    middles_ns = (np.arange(BINS) + 0.5) * records.end_ns / BINS
    return _Series("In flight<br>(requests)", middles_ns, grid[0])


def _server_metrics(records: RunRecords) -> list[_Series]:
    """Returns those of the metrics that the server reported."""
    samples = read_columns(records.run, SAMPLES, "time_ns", *_METRIC_TITLES)
    samples["kv_usage"] = 100 * samples["kv_usage"]
    # The server has been counting since before the run.
    samples["total_preemptions"] = samples["total_preemptions"] - samples["total_preemptions"][:1]
    return [
        _Series(title, samples["time_ns"], samples[name])
        for name, title in _METRIC_TITLES.items()
        if not np.isnan(samples[name]).all()
    ]
