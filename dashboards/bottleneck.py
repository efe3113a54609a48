"""Names what limits a run: the resource of which more would make its requests faster."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from testbed.config.units import NS_PER_MS
from testbed.dashboards.focus import Focus, focus_of
from testbed.dashboards.records import RunRecords
from testbed.dashboards.waits import BATCH_LIMITS, RUNNING_STEP, Cause, Resource, admission_limits, elapsed_ns, waits_ns
from testbed.results.metrics.holding import MAX_LOST_SHARE
from testbed.results.report.text import percent

# Waiting is named once it takes this share of the time.
_WAITING = 0.1
# A limit on the batch is named only if a larger batch would share this much of the steps' time. Doubling it then
# gets about a sixth more done. Below that the device is saturated, and the queue would only move.
_MIN_SHARED_TIME = 0.28
# A replica that works for this share of the time has none to spare.
_BUSY = 0.8
# With this share of requests preempted, the p99 is one of them.
_MIN_PREEMPTED = 0.01
# For each pool's index, how much each row of its steps counts.
Weights = Mapping[int, NDArray[Any]]


class Bottleneck(NamedTuple):
    resource: Resource
    sentence: str


def what_limits(records: RunRecords) -> str:
    return find_limit(records).sentence


def find_limit(records: RunRecords) -> Bottleneck:
    """Looks at lost requests first, then at what requests wait for longest, and then at the steps."""
    summary = records.run.summary
    if (lost := np.isnan(records.requests["ttft_ms"]).mean()) >= MAX_LOST_SHARE:
        reason = next((own for own in summary["warnings"] if "were rejected: " in own or " failed: " in own), ": lost.")
        return Bottleneck("other", f"{percent(lost)} of requests get no answer: {reason.partition(': ')[2]}")
    if records.run.is_remote:
        return Bottleneck("other", _from_outside(records))
    focus = focus_of(records)
    waits = waits_ns(records, focus)
    waited_ns = sum(waits.values())
    share = min(1, waited_ns / max(1, focus.total_ns(focus.start_column, focus.end_column)))
    is_decisive = _misses_only_by_waiting(focus, waited_ns)
    if share > _WAITING or is_decisive:
        # A larger batch makes steps longer, which takes back much of a short wait.
        min_shared = _MIN_SHARED_TIME if is_decisive else max(_MIN_SHARED_TIME, _WAITING / share)
        cause = _root_cause(records, focus, waits, min_shared)
        return Bottleneck(cause.resource, f"{focus.opening.format(percent(share))} waiting, mostly {cause.phrase}.")
    sat_through = _steps_sat_through(records, focus)
    resource, steps = _step_limit(records, sat_through)
    if summary["steady"] is False:
        opening = "The engine falls behind, and ever more requests run at once"
    elif focus.slo:
        opening = f"{focus.title} misses its limit because steps are too long"
    elif _is_saturated(records, sat_through):
        opening = f"The {_device(records)} is saturated, and requests share long steps"
    else:
        opening = "Requests hardly wait, so the length of steps sets their latency"
    preempted = (records.requests["preemptions"] > 0).mean()
    if preempted >= _MIN_PREEMPTED and summary["steady"] is not False and not focus.slo:
        steps += f". The tail also suffers from a full KV cache, which preempts {percent(preempted)} of requests"
    return Bottleneck(resource, f"{opening}: {steps}.")


def _from_outside(records: RunRecords) -> str:
    requests = {name: column[~np.isnan(records.requests["ttft_ms"])] for name, column in records.requests.items()}
    held, unanswered, whole = (
        float((requests[name] - requests["due_ns"]).sum(dtype=float))
        for name in ("sent_ns", "first_token_ns", "finish_ns")
    )
    start = "The backlog keeps growing, and requests" if records.run.summary["steady"] is False else "Requests"
    in_client = f", and {percent(held / whole)} before they even leave the client" * (held > _WAITING * whole)
    return f"{start} spend {percent(unanswered / whole)} of their time before the first token{in_client}."


def _misses_only_by_waiting(focus: Focus, waited_ns: float) -> bool:
    if focus.slo is None or not waited_ns:
        return False
    if focus.metric == "itl":
        stalled_ns = focus.requests["max_gap_ns"][focus.requests["preemptions"] > 0]
        return focus.slo.quantile == 1 and bool((stalled_ns > focus.slo.limit_ns).any())
    latency_ns = float(np.nansum(focus.requests[f"{focus.metric}_ms"])) * NS_PER_MS
    whole_ns = focus.total_ns(focus.start_column, focus.end_column)
    return latency_ns * (1 - waited_ns / whole_ns) <= focus.slo.limit_ns * focus.count


def _root_cause(records: RunRecords, focus: Focus, waits: Mapping[Cause, float], min_shared: float) -> Cause:
    """Follows the longest wait to the resource behind it. A queue forms at a limit whatever it is that is slow."""
    cause = max(waits, key=waits.__getitem__)
    if cause.resource == "client":
        cause = _behind_the_client(records, cause)
    if records.prefill_replicas:
        cause = _behind_the_hand_over(records, focus, waits, cause)
    if cause == RUNNING_STEP:
        resource, steps = _step_limit(records, _steps_waited_for(records, focus, "sent_ns", "admitted_ns"))
        return Cause(resource, f"{cause.phrase}: {steps}")
    if cause.resource not in (*BATCH_LIMITS, "client"):
        return cause
    congested = _congested_steps(records, focus, cause)
    shared = _saved_by_a_larger_batch(records, cause, congested)
    if shared >= min_shared:
        return cause
    resource, steps = _step_limit(records, congested)
    if shared >= _MIN_SHARED_TIME or resource == "overhead":
        return Cause(resource, f"behind slow steps: {steps}")
    return Cause(resource, f"because the {_device(records)} is saturated: {steps}")


def _behind_the_client(records: RunRecords, client: Cause) -> Cause:
    """More clients would gain nothing while the engine has no room for their requests."""
    for index, (_, steps, _) in enumerate(records.by_pool):
        elapsed = elapsed_ns(records, index)
        for cause, rows in admission_limits(records, index):
            if cause.resource == "other":
                rows = rows & (steps["waiting"] > 0)
            if elapsed[rows].sum() <= elapsed.sum() / 2:
                continue
            if elapsed[rows & (steps["waiting"] > 0)].sum() > elapsed.sum() / 2:
                return cause
            return client._replace(phrase=f"{client.phrase}, and more would wait {cause.phrase}")
    return client


def _behind_the_hand_over(records: RunRecords, focus: Focus, waits: Mapping[Cause, float], cause: Cause) -> Cause:
    """A request keeps its prefill replica's blocks, and its client, while it waits for the link or a decode replica."""
    downstream = [
        other for other in waits if other.resource == "kv_link" or records.pools[other.pool]["role"] == "decode"
    ]
    if cause in downstream or not (cause == RUNNING_STEP or cause.resource in ("kv_cache", "client")):
        return cause
    held_ns = focus.total_ns("admitted_ns", "finish_ns" if cause.resource == "client" else "first_token_ns")
    if sum(waits[other] for other in downstream) > held_ns / 2:
        return max(downstream, key=waits.__getitem__)
    return cause


def _utilization(records: RunRecords, index: int) -> float:
    return float(elapsed_ns(records, index).sum() / (records.end_ns * len(records.pools[index]["replica_ids"])))


def _is_saturated(records: RunRecords, weights: Weights) -> bool:
    """Says whether some pool is hardly ever idle, and would gain little from larger batches."""
    for index, rows in weights.items():
        _, steps, busy_ns = records.by_pool[index]
        weighed = rows * steps["weight"]
        shares_little = weighed @ records.step_times[index].shared < _MIN_SHARED_TIME * (weighed @ busy_ns)
        if shares_little and _utilization(records, index) > _BUSY:
            return True
    return False


def _congested_steps(records: RunRecords, focus: Focus, cause: Cause) -> Weights:
    """Picks the steps during which the queue in question stood."""
    if cause.resource == "client":
        held = _steps_waited_for(records, focus, "due_ns", "sent_ns")
        busiest = max(held, key=lambda index: _utilization(records, index))
        return {busiest: held[busiest]}
    return {cause.pool: records.by_pool[cause.pool][1]["waiting"] > 0}


def _saved_by_a_larger_batch(records: RunRecords, cause: Cause, congested: Weights) -> float:
    """Returns the share of the steps' time that more requests would share. Twice the batch saves half of it."""
    ((index, weights),) = congested.items()
    pool, steps, busy_ns = records.by_pool[index]
    # More clients would also put idle replicas or stages to work.
    has_lanes = len(records.pool_of) > 1 or pool["engine"]["pipeline_parallel_size"] > 1
    if cause.resource == "client" and has_lanes and _utilization(records, index) < _BUSY:
        return 1.0
    weights = weights * steps["weight"]
    shared_ns = weights @ records.step_times[index].shared
    if cause.resource == "kv_cache":
        # Twice the cache would save all of this, and only half of what is shared.
        shared_ns += 2 * _recomputed_share(records) * (weights @ records.step_times[index].compute)
    total_ns = weights @ busy_ns
    return float(shared_ns / total_ns) if total_ns else 1.0


def _recomputed_share(records: RunRecords) -> float:
    """Returns the share of computed prompt tokens that had been in the cache, and were preempted or evicted."""
    requests, steps = records.requests, records.steps
    computed = float(steps["prefill_tokens"] @ steps["weight"])
    reusable = np.maximum(requests["cached_tokens"], records.history_tokens())
    needed = float((requests["input_tokens"] - reusable).sum())
    return max(0, 1 - needed / max(1, computed))


def _steps_sat_through(records: RunRecords, focus: Focus) -> Weights:
    """Weighs steps by how many of the requests in focus were in them."""
    start = "admitted_ns" if focus.includes_queue else "first_token_ns"
    weights = {}
    for index, (pool, steps, busy_ns) in enumerate(records.by_pool):
        # With disaggregation, one pool decides the TTFT and the other the gaps between tokens.
        if pool["role"] == {"ttft": "decode", "tpot": "prefill", "itl": "prefill"}.get(focus.metric):
            continue
        present = focus.count_between(start, focus.end_column, steps["start_ns"] + busy_ns // 2)
        weights[index] = np.minimum(steps["running"], present)
        if focus.slo and focus.metric == "itl" and focus.slo.quantile:
            weights[index] *= busy_ns > focus.slo.limit_ns * steps["steps"]
    return weights


def _steps_waited_for(records: RunRecords, focus: Focus, start: str, end: str) -> Weights:
    """Weighs steps by how many of the requests in focus were between those two columns as the step ended."""
    return {
        index: focus.count_between(start, end, steps["start_ns"] + busy_ns - 1)
        for index, (pool, steps, busy_ns) in enumerate(records.by_pool)
        if pool["role"] != "decode" or end != "admitted_ns"
    }


def _step_limit(records: RunRecords, weights: Weights) -> tuple[Resource, str]:
    """Names the resource that takes most of the time of the weighed steps, and says so in words."""
    if not any(rows.any() for rows in weights.values()):
        weights = {index: steps["running"] for index, (_, steps, _) in enumerate(records.by_pool)}
    spent_ns: dict[Resource, float] = {"compute": 0, "bandwidth": 0, "overhead": 0}
    in_prompts_ns = 0.0
    for index, rows in weights.items():
        _, steps, busy_ns = records.by_pool[index]
        weighed = rows * steps["weight"]
        in_prompts_ns += (weighed * (steps["prefill_tokens"] > 0)) @ busy_ns
        for resource in spent_ns:
            spent_ns[resource] += weighed @ getattr(records.step_times[index], resource)
    total_ns = max(1, sum(spent_ns.values()))
    if in_prompts_ns > total_ns / 2:
        kind = f"{percent(in_prompts_ns / total_ns)} of the steps' time goes to steps with prompts"
    else:
        kind = f"{percent(1 - in_prompts_ns / total_ns)} of the steps' time goes to steps that only decode"
    if records.run.config.get("step_time"):
        return "other", kind
    resource = max(spent_ns, key=spent_ns.__getitem__)
    names = {
        "compute": f"the {_device(records)}'s compute (arithmetic)",
        "bandwidth": f"the {_device(records)}'s memory bandwidth",
        "overhead": "overhead: the host, kernel launches and any traffic between GPUs",
    }
    return resource, f"{kind}, and the limit for {percent(spent_ns[resource] / total_ns)} of it is {names[resource]}"


def _device(records: RunRecords) -> str:
    return "CPU" if records.pools[0]["device"].endswith("CPU") else "GPU"
