"""Round-robin over many replicas loses more than half of the prefix hits."""

from experiments.claims.common import SEEDS, Estimate, curves, only_simulated, per_seed, report, run

only_simulated()
Y, rows = "Hits lost, %", []
for workload in ("chat", "agents"):
    for replicas in (2, 8, 32):
        load = {"workload": workload, "replicas": replicas, "request_rate": 3 * replicas, "num_prompts": 2000}
        for seed in SEEDS:
            sticky, rotating = (
                own.summary["cached_tokens"] for own in run(router=["session", "round-robin"], seed=seed, **load)
            )
            rows.append({"seed": seed, "Workload": workload, "Replicas": replicas, Y: 100 * (1 - rotating / sticky)})


def lost(workload: str, replicas: int) -> Estimate:
    return per_seed(rows, lambda own: own.set_index(["Workload", "Replicas"])[Y][workload, replicas])


report(
    curves(rows, "Replicas", Y, "Workload", log_x=True),
    *((f"Lost over {n} replicas, `{own}`, %", "Over 50", lost(own, n)) for own in ("chat", "agents") for n in (8, 32)),
)
