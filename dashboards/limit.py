"""One sentence on what limits a run."""

import numpy as np
from numpy.typing import NDArray

from testbed.dashboards.curves import LOST_SHARE
from testbed.dashboards.records import RunRecords
from testbed.results.text import number, percent
from testbed.results.window import Table

# Waiting is named once it takes this share of the time.
_WAITING = 0.1


def what_limits(records: RunRecords) -> str:
    """Lost requests come first, then whatever requests wait for longest, and then the steps."""
    summary, requests = records.run.summary, records.requests
    if (lost := np.isnan(requests["ttft_ms"]).mean()) >= LOST_SHARE:
        reason = next((own for own in summary["warnings"] if "were rejected: " in own or " failed: " in own), ": lost.")
        return f"{percent(lost)} of requests get no answer: {reason.partition(': ')[2]}"
    if records.run.is_remote:
        return _from_outside(records)
    rows, end, who = _in_question(records)
    are_some = len(rows) < len(requests["id"])
    own = {name: column[rows] for name, column in requests.items()} if are_some else requests
    causes = _queued_ns(records, own, are_some)
    # Even the luckiest request takes this long to reach a scheduler.
    front_end_ns = np.nanmin(requests["admitted_ns"] - requests["sent_ns"])
    unexplained_ns = float((own["admitted_ns"] - own["sent_ns"] - front_end_ns).sum()) - sum(causes.values())
    causes[_outside_queues(records)] = max(0, unexplained_ns)
    held = f"because --max-concurrency {records.run.config['max_concurrency']} holds them in the client"
    causes[held] = float((own["sent_ns"] - own["due_ns"]).sum(dtype=float))
    if link_ms := summary.get("mean_kv_transfer_ms"):
        causes[f"for the KV link, which is {percent(summary['kv_link_utilization'])} busy"] = 1e6 * link_ms * len(rows)
    share = min(1, sum(causes.values()) / float((own[end] - own["due_ns"]).sum(dtype=float)))
    if share > _WAITING:
        return f"{who.format(percent(share))} waiting, mostly {max(causes, key=causes.__getitem__)}."
    start = (
        "The engine falls behind, and ever more requests run at once"
        if summary["steady"] is False
        else "Requests hardly wait, so the length of steps sets their latency"
    )
    return f"{start}: {_step_speed(records)}."


def _from_outside(records: RunRecords) -> str:
    requests = {name: column[~np.isnan(records.requests["ttft_ms"])] for name, column in records.requests.items()}
    held, unanswered, whole = (
        float((requests[name] - requests["due_ns"]).sum(dtype=float))
        for name in ("sent_ns", "first_token_ns", "finish_ns")
    )
    start = "The backlog keeps growing, and requests" if records.run.summary["steady"] is False else "Requests"
    in_client = f", and {percent(held / whole)} before they even leave the client" * (held > _WAITING * whole)
    return f"{start} spend {percent(unanswered / whole)} of their time before the first token{in_client}."


def _in_question(records: RunRecords) -> tuple[NDArray[np.intp], str, str]:
    """The requests that show what is wrong, the column at which their time ends, and how a sentence on them starts."""
    summary, requests = records.run.summary, records.requests
    rows = np.flatnonzero(~np.isnan(requests["ttft_ms"]))
    if summary["steady"] is False:
        last = rows[np.argsort(requests["due_ns"][rows])[-len(rows) // 10 :]]
        return last, "finish_ns", "The backlog keeps growing: the last tenth of requests spend {} of their time"
    if any("_ttft<" in verdict["slo"] and not verdict["met"] for verdict in summary["slos"]):
        slowest = rows[np.argsort(requests["ttft_ms"][rows])[-len(rows) // 100 :]]
        return slowest, "first_token_ns", "TTFT misses its limit: the slowest 1% of requests spend {} of it"
    return rows, "finish_ns", "Requests spend {} of their time"


def _outside_queues(records: RunRecords) -> str:
    config, summary = records.run.config, records.run.summary
    if config.get("autoscale", "none") != "none" or summary.get("replica_failures"):
        return "for a replica that is up"
    return (
        "to try again after they were turned away or timed out" if summary["retries"] else "for a running step to end"
    )


def _queued_ns(records: RunRecords, requests: Table, are_some: bool) -> dict[str, float]:
    """The time that the requests spent in queues, by what kept the scheduler from admitting them."""
    causes: dict[str, float] = {}
    # A queue tends to stand behind a long prompt.
    prompt = np.quantile(records.requests["input_tokens"], 0.9)
    for pool, steps, busy_ns in records.by_pool:
        engine, rows = pool["engine"], steps["waiting"] > 0
        budget, blocks, seqs = engine["max_num_batched_tokens"], engine["num_blocks"], engine["max_num_seqs"]
        tokens, waiting = steps["prefill_tokens"][rows] + steps["decode_tokens"][rows], steps["waiting"][rows]
        if are_some:
            came, left = (
                np.sort(requests[name]).searchsorted(steps["start_ns"][rows]) for name in ("sent_ns", "admitted_ns")
            )
            waiting = np.minimum(waiting, came - left)
        full = tokens >= budget if engine["enable_chunked_prefill"] else tokens + prompt > budget
        whose = "" if pool["role"] == "combined" else f" on {pool['role']} replicas"
        step_ms = number(float(steps["duration_ns"][rows][full].mean()) / 1e6 if full.any() else None)
        tests = {
            f"because --max-num-seqs {seqs:,} are running{whose}": steps["running"][rows] >= seqs,
            f"because the KV cache of {blocks:,} blocks is full{whose}": (
                steps["used_blocks"][rows] + max(prompt / engine["block_size"], 0.02 * blocks) >= blocks
            ),
            f"because steps{whose} are full at --max-num-batched-tokens {budget:,}, and take {step_ms} ms each": full,
            f"because the policies{whose} hold them back although there is room": True,
        }
        # The steps of a pipeline overlap.
        rest_ns = waiting * steps["weight"][rows] * (busy_ns[rows] / engine["pipeline_parallel_size"])
        for cause, holds in tests.items():
            causes[cause] = causes.get(cause, 0) + float((rest_ns * holds).sum())
            rest_ns = rest_ns * np.logical_not(holds)
    return causes


def _step_speed(records: RunRecords) -> str:
    """Steps are weighed by how many requests sat through them."""
    in_prompts = on_memory = total = 0.0
    known = True
    for (_, steps, busy_ns), worked in zip(records.by_pool, records.worked, strict=True):
        weights = busy_ns * steps["weight"] * steps["running"]
        total += weights.sum()
        in_prompts += weights[steps["prefill_tokens"] > 0].sum()
        if worked and (flops := worked[0].peak_flops_per_s) and (moved := worked[0].peak_bytes_per_s):
            on_memory += weights[worked[2] / moved > worked[1] / flops].sum()
        else:
            known = False
    share = in_prompts / total
    kind = "steps that compute prompts" if share > 0.5 else "steps that only decode"
    bound = ""
    if known:
        limit = "memory bandwidth" if on_memory > total / 2 else "arithmetic"
        bound = (
            f", and {percent(max(on_memory, total - on_memory) / total)} to steps in which {limit} is the GPU's limit"
        )
    return f"{percent(max(share, 1 - share))} of their time in the engine goes to {kind}{bound}"
