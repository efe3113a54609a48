"""Disaggregation pays with long prompts, tight SLOs and large fleets, and chunked prefill wins otherwise."""

from concurrent.futures import ProcessPoolExecutor
from itertools import product

import plotly.express as px

from experiments.claims.common import SEEDS, Estimate, Table, estimate, only_simulated, report, run

OUTPUT = 128
Y = "Capacity disaggregated, over combined"
CASES = list(product((512, 4096), (10, 15, 50), (2, 8)))


def peak_throughput(prompt: int, output: int) -> float:
    """Returns the requests/s of one replica, with no limit on latency."""
    return run(input_len=prompt, output_len=output, num_prompts=600).summary["request_throughput"]


def capacity(ceiling: float, **settings: object) -> float:
    """Bisects for the highest rate that meets the SLOs. Its short runs flatter both fleets a little."""
    low = ceiling / 8
    high = ceiling
    for _ in range(6):
        rate = (low * high) ** 0.5
        if run(request_rate=rate, **settings).summary["slo_met"]:
            low = rate
        else:
            high = rate
    assert low > ceiling / 8, "The capacity is below the range that was searched."
    return low


def gain(prompt: int, itl_ms: int, gpus: int) -> Estimate:
    """Returns the ratio of capacities, with adaptive chunks, and the split that is best on a separate seed."""
    saturated = gpus * peak_throughput(prompt, OUTPUT)
    load = {"input_len": f"{prompt // 2}-{3 * prompt // 2}", "output_len": OUTPUT, "num_prompts": 200 * gpus}
    load |= {"slo": f"p99_ttft<{200 + prompt // 5}ms,p99_itl<{itl_ms}ms", "ceiling": 1.2 * saturated}
    splits = [{"prefill_replicas": prefills, "decode_replicas": gpus - prefills} for prefills in range(1, gpus)]
    # A tight limit shrinks the decode batches, so the prefill side needs at most its share of the work.
    splits = splits[: 1 + int(saturated / peak_throughput(prompt, 1))]
    split = splits[0]
    best = 0.0
    for candidate in reversed(splits if gpus > 2 else []):
        if (rate := capacity(seed=99, **load, **candidate)) < best:
            break
        split = candidate
        best = rate
    combined = {"replicas": gpus, "chunking": "adaptive"}
    return estimate(
        capacity(seed=seed, **load, **split) / capacity(seed=seed, **load, **combined) for seed in SEEDS[:3]
    )


if __name__ == "__main__":
    only_simulated()
    with ProcessPoolExecutor() as processes:
        gains = list(processes.map(gain, *zip(*CASES, strict=True)))
    names = [(f"{prompt:,} tokens", f"ITL {itl_ms} ms, {gpus} GPUs") for prompt, itl_ms, gpus in CASES]
    table = Table(names, columns=["Prompt", "Fleet"]).assign(gain=[result.mean for result in gains])
    table = table.pivot(index="Fleet", columns="Prompt", values="gain")
    report(
        px.imshow(
            table, text_auto=".2f", color_continuous_scale="RdBu", color_continuous_midpoint=1, labels={"color": Y}
        ),
        *(
            (", ".join(name), "Over 1" if case == (4096, 10, 8) else "", result)
            for name, case, result in zip(names, CASES, gains, strict=True)
        ),
    )
