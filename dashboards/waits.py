"""Works out what requests waited for."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from testbed.config.units import NS_PER_MS
from testbed.dashboards.focus import Focus
from testbed.dashboards.records import RunRecords
from testbed.results.report.text import percent
from testbed.results.table import Table

Resource = Literal[
    "kv_cache", "max_num_seqs", "token_budget", "client", "kv_link", "compute", "bandwidth", "overhead", "other"
]
# A scheduler admits a request only while all of these have room.
BATCH_LIMITS = ("kv_cache", "max_num_seqs", "token_budget")


class Cause(NamedTuple):
    resource: Resource
    # It follows "waiting, mostly".
    phrase: str
    # The index of the pool of replicas that it is about.
    pool: int = 0


RUNNING_STEP = Cause("other", "for a running step to end")


def waits_ns(records: RunRecords, focus: Focus) -> dict[Cause, float]:
    """Adds up the time that the requests in focus waited, by its immediate cause."""
    waits: defaultdict[Cause, float] = defaultdict(float)
    if focus.end_column == "finish_ns":
        # A preempted request's longest gap is the time until it was admitted again.
        stalled_ns = np.nansum(focus.requests["max_gap_ns"][focus.requests["preemptions"] > 0], dtype=float)
        decoding = max(index for index, pool in enumerate(records.pools) if pool["role"] != "prefill")
        waits[_kv_cache_full(records.pools[decoding], decoding)] += float(stalled_ns)
    if not focus.includes_queue:
        return waits
    requests, summary = records.requests, records.run.summary
    # Even the luckiest request takes this long to reach a scheduler.
    front_end_ns = np.nanmin(requests["admitted_ns"] - requests["sent_ns"])
    unexplained_ns = focus.total_ns("sent_ns", "admitted_ns") - front_end_ns * focus.count
    for index, (pool, steps, _) in enumerate(records.by_pool):
        # The stored admission is the first one, so a decode replica's queue comes after it.
        span = ("admitted_ns", "first_token_ns") if pool["role"] == "decode" else ("sent_ns", "admitted_ns")
        queued = np.minimum(steps["waiting"], focus.count_between(*span, steps["start_ns"]))
        queued_ns = queued * elapsed_ns(records, index)
        for cause, rows in admission_limits(records, index):
            waits[cause] += float(queued_ns[rows].sum())
        if pool["role"] != "decode":
            unexplained_ns -= float(queued_ns.sum())
    waits[_outside_queues(records)] += max(0, unexplained_ns)
    held = Cause(
        "client", f"because --max-concurrency {records.run.config['max_concurrency']} holds them in the client"
    )
    waits[held] += focus.total_ns("due_ns", "sent_ns")
    if link_ms := summary.get("mean_kv_transfer_ms"):
        link = Cause("kv_link", f"for the KV link, which is {percent(summary['kv_link_utilization'])} busy")
        # Only the mean is stored. A request's part of it is taken to grow with its time from admission to first token.
        mean_hand_over_ns = np.nanmean(requests["first_token_ns"] - requests["admitted_ns"])
        waits[link] += NS_PER_MS * link_ms * focus.total_ns("admitted_ns", "first_token_ns") / mean_hand_over_ns
    return waits


def elapsed_ns(records: RunRecords, index: int) -> NDArray[np.float64]:
    """The time that each row of a pool's steps stands for. The steps of a pipeline overlap."""
    pool, steps, busy_ns = records.by_pool[index]
    return np.asarray(steps["weight"] * busy_ns / pool["engine"]["pipeline_parallel_size"])


def admission_limits(records: RunRecords, index: int) -> Iterator[tuple[Cause, NDArray[np.bool_]]]:
    """Puts each of a pool's steps down to the first limit that had no room for another request."""
    pool, steps, _ = records.by_pool[index]
    engine, where = pool["engine"], _where(pool)
    budget, max_seqs = engine["max_num_batched_tokens"], engine["max_num_seqs"]
    # A queue tends to stand behind a long prompt.
    long_prompt, longest_prompt = records.long_prompts
    tokens = steps["prefill_tokens"] + steps["decode_tokens"] * (1 + engine["draft_tokens"])
    budget_is_full = tokens >= budget if engine["enable_chunked_prefill"] else tokens + long_prompt > budget
    holders = f"--max-loras {engine['max_loras']} or the policies" if engine["max_loras"] else "the policies"
    batch_cause = Cause("max_num_seqs", f"because --max-num-seqs {max_seqs:,} are running{where}", index)
    budget_cause = Cause("token_budget", f"because steps{where} are full at --max-num-batched-tokens {budget:,}", index)
    policy_cause = Cause("other", f"because {holders}{where} hold them back although there is room", index)
    tests = [
        (batch_cause, steps["running"] >= max_seqs),
        (_kv_cache_full(pool, index), _has_no_room(engine, steps, long_prompt)),
        (budget_cause, budget_is_full),
        (_kv_cache_full(pool, index), _has_no_room(engine, steps, longest_prompt)),
        (policy_cause, True),
    ]
    unexplained = np.ones(len(tokens), dtype=bool)
    for cause, applies in tests:
        yield cause, unexplained & applies
        unexplained = unexplained & np.logical_not(applies)


def _has_no_room(engine: dict[str, Any], steps: Table, prompt_tokens: float) -> NDArray[np.bool_]:
    groups = engine["kv_groups"]["full"] + engine["kv_groups"]["windowed"]
    needed = max(groups * np.ceil(prompt_tokens / engine["block_size"]), 0.02 * engine["num_blocks"])
    # A step that preempts admits nobody, whatever room that has made.
    preempts = np.diff(steps["total_preemptions"], prepend=0) > 0
    return np.asarray(preempts | (steps["used_blocks"] + needed > engine["num_blocks"]))


def _kv_cache_full(pool: dict[str, Any], index: int) -> Cause:
    return Cause(
        "kv_cache", f"because the KV cache of {pool['engine']['num_blocks']:,} blocks is full{_where(pool)}", index
    )


def _where(pool: dict[str, Any]) -> str:
    return "" if pool["role"] == "combined" else f" on {pool['role']} replicas"


def _outside_queues(records: RunRecords) -> Cause:
    config, summary = records.run.config, records.run.summary
    if config.get("autoscale", "none") != "none" or summary.get("replica_failures"):
        return Cause("other", "for a replica that is up")
    if summary["retries"]:
        return Cause("other", "to try again after they were turned away or timed out")
    return RUNNING_STEP
