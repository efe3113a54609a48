"""A run's set-up in words, for the terminal and the dashboard."""

from pathlib import PurePath

from testbed.results.run import Run


def describe_deployment(run: Run) -> str:
    config, hardware = run.config, run.info["hardware"]
    if config.get("step_time"):
        return f"Simulated: steps of {config['step_time']}, and the memory of {config['model']} on {hardware['device']}"
    count = f"{hardware['count']} x " if hardware["count"] > 1 else ""
    replicas = f" as {config['replicas']} replicas" if config.get("replicas", 1) > 1 else ""
    kind = "Simulated" if run.backend == "sim" else "Measured"
    return f"{kind}: {config['model']} on {count}{hardware['device']}{replicas}"


def describe_load(run: Run) -> str:
    config = run.config
    parts = [f"{config['num_prompts']:,} request{'s' * (config['num_prompts'] > 1)}"]
    if config["trace"]:
        parts[0] += f" from {PurePath(config['trace']).name}"
    else:
        parts.append(f"{config['input_len']:,} tokens in and {config['output_len']:,} out")
        if config["shared_prefix_len"]:
            parts.append(f"the first {config['shared_prefix_len']:,} shared")
        if run.summary["request_rate"] is not None:
            shape = config["burstiness"]
            parts.append({1: "Poisson", "inf": "evenly spaced"}.get(shape, f"Gamma({shape})") + " arrivals")
    if config["max_concurrency"]:
        parts.append(f"at most {config['max_concurrency']:,} in flight")
    elif run.summary["request_rate"] is None:
        parts.append("all at once")
    return ", ".join(parts)
