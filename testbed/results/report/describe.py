"""A run's set-up in words, for the terminal and the dashboard."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from testbed.results.run import Run


def describe_deployment(run: Run) -> str:
    config, hardware = run.config, run.info["hardware"]
    pools = run.info.get("pools") or [hardware | {"replicas": 1, "role": "combined"}]
    where = " and ".join(map(_describe_pool, pools))
    if config.get("step_time"):
        return f"Simulated: steps of {config['step_time']}, and the memory of {config['model']} on {where}"
    return f"{'Simulated' if run.backend == 'sim' else 'Measured'}: {config['model']} on {where}"


def _describe_pool(pool: dict[str, Any]) -> str:
    count = f"{pool['count']} x " if pool["count"] > 1 else ""
    role, replicas = "" if pool["role"] == "combined" else f"{pool['role']} ", pool["replicas"]
    return f"{count}{pool['device']}" + f" as {replicas} {role}replica{'s' * (replicas > 1)}" * bool(
        role or replicas > 1
    )


def describe_engine(run: Run) -> str:
    engine = run.info["engine"]
    if run.is_remote:
        pool = (
            f", with {engine['num_blocks']:,} KV blocks of {engine['block_size']}"
            if "block_size" in engine and "num_blocks" in engine
            else ""
        )
        return f"Seen from outside, over HTTP{pool}"
    return (
        f"{run.config['scheduler']} scheduler, {engine['max_num_batched_tokens']:,} tokens and "
        f"{engine['max_num_seqs']:,} sequences a step, {engine['num_blocks']:,} KV blocks of {engine['block_size']}"
    )


def requests_sent(summary: Mapping[str, Any]) -> int:
    return int(summary["completed"] + summary["rejected"] + summary["failed"])


def describe_load(run: Run) -> str:
    config, summary = run.config, run.summary
    sent = requests_sent(summary)
    parts = [f"{sent:,} request{'s' * (sent > 1)}"]
    if config["trace"]:
        parts[0] += f" from {PurePath(config['trace']).name}"
        parts += [f"part {config['trace_part']}"] if config.get("trace_part") else []
    else:
        parts += _content(config)
        if summary["request_rate"] is not None:
            shape = config["burstiness"]
            parts.append({1: "Poisson", "inf": "evenly spaced"}.get(shape, f"Gamma({shape})") + " arrivals")
    if config["rate_shape"] != "flat":
        parts.append(
            f"a {config['rate_shape'].replace('daily', 'daily cycle')} to {config['peak_factor']:g} times the rate"
        )
    if config.get("in_batches"):
        parts.append(f"in batches of {config['max_concurrency']:,}")
    elif config["max_concurrency"]:
        parts.append(f"at most {config['max_concurrency']:,} in flight")
    elif summary["request_rate"] is None:
        parts.append("all at once")
    return ", ".join(parts + ["interrupted"] * summary["partial"])


def _content(config: dict[str, Any]) -> list[str]:
    if config["tenant"]:
        return [f"{len(config['tenant'])} tenant{'s' * (len(config['tenant']) > 1)}"]
    prompt, answer = (f"{n:,}" if isinstance(n, int) else n for n in (config["input_len"], config["output_len"]))
    parts = [f"the {config['workload']} preset"] if config["workload"] else []
    parts.append(f"{prompt} tokens in and {answer} out")
    if config["shared_prefix_len"]:
        parts.append(f"the first {config['shared_prefix_len']:,} shared")
    return parts + ([f"{config['turns']} turns a conversation"] if config["turns"] not in (None, 1) else [])
