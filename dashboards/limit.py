"""One sentence on what limits a run."""

import numpy as np

from testbed.dashboards.records import RunRecords
from testbed.results.text import number, percent

# A cause is named once it takes this share of the requests, or of their time.
_LOST, _WAITING = 0.01, 0.1
_LINK_BUSY = 0.9


def what_limits(records: RunRecords) -> str:
    """Lost requests come first, then waiting outside the engines, then in their queues, and then the steps."""
    run, requests = records.run, records.requests
    summary, lost = run.summary, np.isnan(requests["ttft_ms"]).mean()
    if lost >= _LOST:
        reason = next((own for own in summary["warnings"] if "were rejected: " in own or " failed: " in own), ": lost.")
        return f"{percent(lost)} of requests get no answer: {reason.partition(': ')[2]}"
    total_ns = float((requests["finish_ns"] - requests["due_ns"]).sum(dtype=float))

    def spend(time_ns: float) -> str:
        return f"Requests spend {percent(min(1, time_ns / total_ns))} of their time"

    late_ns = float((requests["sent_ns"] - requests["due_ns"]).sum(dtype=float))
    link_ns = 1e6 * (summary.get("mean_kv_transfer_ms") or 0) * len(requests["id"])
    causes = _waiting_ns(records)
    queued_ns = sum(causes.values())
    if late_ns > max(queued_ns, _WAITING * total_ns):
        return f"{spend(late_ns)} in the client, held back by --max-concurrency {run.config['max_concurrency']}."
    if link_ns > max(queued_ns, _WAITING * total_ns) or summary.get("kv_link_utilization", 0) > _LINK_BUSY:
        return f"{spend(link_ns)} on the KV link, which is busy {percent(summary['kv_link_utilization'])} of the time."
    unplaced_ns = float(np.nansum(requests["admitted_ns"] - requests["sent_ns"])) - queued_ns
    elastic = run.config.get("autoscale", "none") != "none" or summary.get("replica_failures")
    if elastic and unplaced_ns > max(queued_ns, 3 * _WAITING * total_ns):
        return f"{spend(unplaced_ns)} waiting for a replica that is up."
    if queued_ns > _WAITING * total_ns:
        return f"{spend(queued_ns)} in a queue, mostly {max(causes, key=causes.__getitem__)}."
    return _step_speed(records)


def _waiting_ns(records: RunRecords) -> dict[str, float]:
    """The time that requests spent in queues, by what kept the scheduler from admitting them."""
    causes: dict[str, float] = {}
    requests = records.requests
    for pool, steps, busy_ns in records.by_pool:
        engine, rows = pool["engine"], steps["waiting"] > 0
        budget, blocks, seqs = engine["max_num_batched_tokens"], engine["num_blocks"], engine["max_num_seqs"]
        # A queue tends to stand behind a long prompt.
        prompt = np.quantile(requests["input_tokens"], 0.9)
        tokens = (steps["prefill_tokens"] + steps["decode_tokens"])[rows]
        full = tokens >= budget if engine["enable_chunked_prefill"] else tokens + prompt > budget
        whose = "" if pool["role"] == "combined" else f" on {pool['role']} replicas"
        tests = {
            f"because --max-num-seqs {seqs:,} are running{whose}": steps["running"][rows] >= seqs,
            f"because the KV cache of {blocks:,} blocks is full{whose}": (
                steps["used_blocks"][rows] + max(prompt / engine["block_size"], 0.02 * blocks) >= blocks
            ),
            f"because steps{whose} are full at --max-num-batched-tokens {budget:,}, and the device takes "
            f"{number(float(steps['duration_ns'][rows][full].mean()) / 1e6 if full.any() else None)} ms for each": full,
            f"because the policies{whose} hold them back although there is room": True,
        }
        # The steps of a pipeline overlap.
        left = steps["waiting"][rows] * (busy_ns[rows] / engine["pipeline_parallel_size"])
        for cause, holds in tests.items():
            causes[cause] = causes.get(cause, 0) + float((left * holds).sum())
            left = left * np.logical_not(holds)
    return causes


def _step_speed(records: RunRecords) -> str:
    """Steps are weighed by how many requests sat through them."""
    in_prompts = on_memory = total = 0.0
    known = True
    for (_, steps, busy_ns), worked in zip(records.by_pool, records.worked, strict=True):
        weights = busy_ns * steps["running"].astype(float)
        total += weights.sum()
        in_prompts += weights[steps["prefill_tokens"] > 0].sum()
        if worked and (flops := worked[0].peak_flops_per_s) and (moved := worked[0].peak_bytes_per_s):
            on_memory += weights[worked[2] / moved > worked[1] / flops].sum()
        else:
            known = False
    if not total:
        return "No request was served."
    share = in_prompts / total
    kind = "steps that compute prompts" if share > 0.5 else "steps that only decode"
    bound = ""
    if known:
        limit = "memory bandwidth" if on_memory > total / 2 else "arithmetic"
        bound = (
            f", and {percent(max(on_memory, total - on_memory) / total)} to steps in which {limit} is the GPU's limit"
        )
    return (
        f"Requests hardly queue, so the length of steps sets their latency: {percent(max(share, 1 - share))} of their "
        f"time in the engine goes to {kind}{bound}."
    )
