"""Round-robin over many replicas loses more than half of the prefix hits."""

from experiments.claims.common import SEEDS, Estimate, curves, only_simulated, per_seed, report, run

only_simulated()
Y = "Hits lost, %"
rows = []
for workload in ("chat", "agents"):
    for replicas in (2, 8, 32):
        load = {"workload": workload, "replicas": replicas, "request_rate": 3 * replicas, "num_prompts": 2000}
        for seed in SEEDS:
            sticky, rotating = (
                result.summary["cached_tokens"] for result in run(router=["session", "round-robin"], seed=seed, **load)
            )
            rows.append({"seed": seed, "Workload": workload, "Replicas": replicas, Y: 100 * (1 - rotating / sticky)})


def lost(workload: str, replicas: int) -> Estimate:
    return per_seed(rows, lambda table: table.set_index(["Workload", "Replicas"])[Y][workload, replicas])


report(
    curves(rows, "Replicas", Y, "Workload", log_x=True),
    *(
        (f"Lost over {n} replicas, `{load_name}`, %", "Over 50", lost(load_name, n))
        for load_name in ("chat", "agents")
        for n in (8, 32)
    ),
)
