"""Disaggregation pays with long prompts, tight SLOs and large fleets, and chunked prefill wins otherwise."""

from concurrent.futures import ProcessPoolExecutor
from itertools import product

import plotly.express as px

from experiments.claims.common import SEEDS, Estimate, Table, estimate, only_simulated, report, run

OUTPUT, Y = 128, "Capacity disaggregated, over combined"
CASES = list(product((512, 4096), (10, 15, 50), (2, 8)))


def most(prompt: int, output: int) -> float:
    """Requests/s of one replica, with no limit on latency."""
    return run(input_len=prompt, output_len=output, num_prompts=600).summary["request_throughput"]


def capacity(ceiling: float, **settings: object) -> float:
    """The same short runs on both sides cost far less than `find_capacity`, and flatter both a little."""
    low, high = ceiling / 8, ceiling
    for _ in range(6):
        rate = (low * high) ** 0.5
        low, high = (rate, high) if run(request_rate=rate, **settings).summary["slo_met"] else (low, rate)
    assert low > ceiling / 8, "The capacity is below the range that was searched."
    return low


def gain(prompt: int, itl_ms: int, gpus: int) -> Estimate:
    """Chunks are the largest that the limit allows. The split is the best on a seed of its own."""
    saturated = gpus * most(prompt, OUTPUT)
    load = {"input_len": f"{prompt // 2}-{3 * prompt // 2}", "output_len": OUTPUT, "num_prompts": 200 * gpus}
    load |= {"slo": f"p99_ttft<{200 + prompt // 5}ms,p99_itl<{itl_ms}ms", "ceiling": 1.2 * saturated}
    splits = [{"prefill_replicas": own, "decode_replicas": gpus - own} for own in range(1, gpus)]
    # A tight limit shrinks the decode batches, so the prefill side needs at most its share of the work.
    splits = splits[: 1 + int(saturated / most(prompt, 1))]
    split, best = splits[0], 0.0
    for own in reversed(splits if gpus > 2 else []):
        if (rate := capacity(seed=99, **load, **own)) < best:
            break
        split, best = own, rate
    combined = {"replicas": gpus, "chunking": "adaptive"}
    return estimate(capacity(seed=own, **load, **split) / capacity(seed=own, **load, **combined) for own in SEEDS[:3])


if __name__ == "__main__":
    only_simulated()
    with ProcessPoolExecutor() as processes:
        gains = list(processes.map(gain, *zip(*CASES, strict=True)))
    names = [(f"{prompt:,} tokens", f"ITL {itl_ms} ms, {gpus} GPUs") for prompt, itl_ms, gpus in CASES]
    table = Table(names, columns=["Prompt", "Fleet"]).assign(gain=[own.mean for own in gains])
    table = table.pivot(index="Fleet", columns="Prompt", values="gain")
    report(
        px.imshow(
            table, text_auto=".2f", color_continuous_scale="RdBu", color_continuous_midpoint=1, labels={"color": Y}
        ),
        *(
            (", ".join(name), "Over 1" * (case == (4096, 10, 8)), own)
            for name, case, own in zip(names, CASES, gains, strict=True)
        ),
    )
