"""Disaggregation pays with long prompts, tight SLOs and large fleets, and chunked prefill wins otherwise."""

import math
from itertools import product

import pandas as pd
import plotly.express as px
from common import Estimate, only_simulated, report, run

only_simulated()
OUTPUT, Y = 128, "Capacity disaggregated, over combined"


def capacity(prompt: int, itl_ms: int, **fleet: object) -> Estimate:
    """The estimate and its bounds. Where runs were too short for a bound, none is claimed."""
    load = {"input_len": f"{prompt // 2}-{3 * prompt // 2}", "output_len": OUTPUT, "num_prompts": 250}
    own = run(find_capacity=True, slo=f"p99_ttft<2s,p99_itl<{itl_ms}ms", **load, **fleet).summary["capacity"]
    return Estimate(own["rate"] or 0, own["low"] or 0, own["high"] or math.inf)


def prefill_share(prompt: int) -> float:
    """Of the GPUs' time, from what one replica gets through with answers of one token, and with prompts of one."""
    rates = [
        run(input_len=prompt, output_len=own, num_prompts=300).summary["request_throughput"] for own in (1, OUTPUT)
    ]
    return rates[1] / rates[0]


rows = []
for prompt, itl_ms, gpus in product((256, 4096), (15, 50), (2, 8)):
    # Adaptive chunks are the largest that the limit allows. The split is the best of the two nearest to the work's.
    combined = capacity(prompt, itl_ms, replicas=gpus, chunking="adaptive")
    nearest = max(1, min(gpus - 1, round(gpus * prefill_share(prompt))))
    sides = ({"prefill_replicas": own, "decode_replicas": gpus - own} for own in {nearest, max(1, nearest - 1)})
    split = max(capacity(prompt, itl_ms, kv_link_gb_s=50 * own["prefill_replicas"], **own) for own in sides)
    ratio = Estimate(split.mean / combined.mean, split.low / combined.high, split.high / (combined.low or math.nan))
    rows.append(
        {"Prompt": f"{prompt:,} tokens", "Fleet": f"{gpus} GPUs, ITL {itl_ms} ms", Y: ratio.mean, "ratio": ratio}
    )

table = pd.DataFrame(rows).pivot(index="Fleet", columns="Prompt", values=Y)
report(
    px.imshow(table, text_auto=".2f", color_continuous_scale="RdBu", color_continuous_midpoint=1, labels={"color": Y}),
    *((f"{own['Prompt']}, {own['Fleet']}", "Over 1" if own is rows[5] else "", own["ratio"]) for own in rows),
)
