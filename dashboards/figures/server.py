"""What can be seen of a server from outside over a run: the requests in flight, and its own gauges."""

import numpy as np

from testbed.config.units import NS_PER_S
from testbed.dashboards.figures.over_time import peaks, stacked_panel, stacked_plot
from testbed.dashboards.figures.plot import BLUE, Plot
from testbed.dashboards.records import RunRecords
from testbed.results.storage.outline import BINS
from testbed.results.storage.store import read_columns
from testbed.results.storage.tables import SAMPLES

_GAUGES = {
    "waiting": "Waiting<br>(requests)",
    "running": "Batch<br>(requests)",
    "kv_usage": "KV in use<br>(% of blocks)",
    "total_preemptions": "Preemptions<br>(count so far)",
}


def server_plot(records: RunRecords) -> Plot:
    sent_ns, ended_ns = records.requests["sent_ns"], records.requests["finish_ns"]
    order = np.argsort(times_ns := np.concatenate([sent_ns, ended_ns]), kind="stable")
    in_flight, times_ns = np.cumsum(np.where(order < len(sent_ns), 1, -1))[:-1], times_ns[order]
    (most,) = peaks((times_ns[:-1], times_ns[1:]), np.zeros_like(in_flight), [in_flight], records.end_ns, BINS)
    series = {"In flight<br>(requests)": ((np.arange(BINS) + 0.5) * records.end_ns / BINS, most[0])}
    samples = read_columns(records.run, SAMPLES, "time_ns", *_GAUGES)
    samples["kv_usage"] = 100 * samples["kv_usage"]
    samples["total_preemptions"] = samples["total_preemptions"] - samples["total_preemptions"][:1]
    series |= {
        title: (samples["time_ns"], samples[name])
        for name, title in _GAUGES.items()
        if not np.isnan(samples[name]).all()
    }
    plot = stacked_plot(len(series))
    for index, (title, (at_ns, values)) in enumerate(series.items()):
        stacked_panel(plot, title, values, index, len(series)).add(
            x=(at_ns / NS_PER_S).tolist(),
            y=values.tolist(),
            mode="lines",
            line={"color": BLUE, "width": 1.3},
            hovertemplate="%{y:,.3~r}<extra></extra>",
            meta=title,
        )
    return plot
