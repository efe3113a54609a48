"""Queue depth and KV use are better signals for autoscaling than GPU utilisation."""

import pandas as pd
import plotly.express as px

from experiments.claims.common import SEEDS, estimate, only_simulated, report, run

only_simulated()
LOAD = {"input_len": "2000-6000", "output_len": "100-300", "request_rate": 3, "rate_shape": "daily", "peak_factor": 5}
FLEET = {"duration": "15min", "max_replicas": 16, "cold_start": "30s", "slo": "p90_ttft<2s"}
TARGETS = {"queue": (0.25, 1, 4), "kv": (0.05, 0.1, 0.3), "utilization": (0.5, 0.8, 0.98)}
X = "GPU-hours"
Y = "Requests within 2 s of TTFT, %"
rows = []
findings = []
for signal, targets in TARGETS.items():
    for target in targets:
        runs = run(autoscale=signal, autoscale_target=target, seed=list(SEEDS[:3]), **LOAD, **FLEET)
        hours, good = (
            estimate(scale * result.summary[key] for result in runs)
            for key, scale in (("gpu_hours", 1), ("good_share", 100))
        )
        rows.append({"Signal": signal, "Target": target, X: hours.mean, Y: good.mean})
        findings.append((f"`{signal}` at {target}: GPU-hours, and % within 2 s", "", f"{hours}, {good}"))

report(
    px.line(pd.DataFrame(rows), X, Y, color="Signal", text="Target", markers=True).update_traces(
        textposition="top center"
    ),
    *findings,
)
