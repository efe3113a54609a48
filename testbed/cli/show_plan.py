"""Prints the cheapest fleets."""

from typing import Any

from testbed.cli.show_tuning import show_ending
from testbed.cli.terminal import number, percent, say, show_table
from testbed.studies.answer import Answer

Json = dict[str, Any]


def show_plan(plan: Answer) -> None:
    summary = plan.summary
    if not plan.feasible:
        say(f"No fleet of the {summary['layouts_screened']} kinds considered meets the SLOs.", "bold red")
        say(summary["reason"])
        show_ending(summary, "sim")
        return
    config, spare = summary["config"], summary["spare"]
    say(
        f"Simulated: {config['model']} at {number(summary['request_rate'])} requests/s needs {summary['gpus']} x "
        f"{summary['device']}",
        "bold",
    )
    met = ", ".join(f"{slo} is met at {number(value)} ms" for slo, value in summary["statistics"].items())
    say(f"At {number(summary['checked_rate'])} requests/s{f' and with {spare} lost' * bool(spare)}: {met}")
    headers = [
        "GPU",
        "Weights",
        "GPUs",
        "TP x\nPP",
        "Replicas",
        "Budget /\nseqs / chunk",
        "$ an\nhour",
        "$ a M\ntokens",
        "Head-\nroom",
    ]
    show_table(headers, map(_row, summary["fleets"]), 2)
    say(
        f"These are the cheapest of {summary['layouts_screened']} layouts. A ~ marks one that was sized on short "
        "runs only."
    )
    if fewer := summary["one_fewer"]:
        figures = ", ".join(f"{slo} at {number(value)} ms" for slo, value in fewer["statistics"].items())
        say(f"One replica fewer {'leaves no margin' if fewer['holds'] else 'fails'}: {figures}.")
    if band := summary["error_band"]:
        fast, slow = band["fast"], band["slow"]
        most = f"{slow['gpus']} GPUs" if slow["gpus"] else "no number of them would do"
        say(
            f"Across the cost model's error band: {fast['gpus']} GPUs if steps are "
            f"{percent(1 - fast['step_time_factor'])} "
            f"faster, and {most} if they are {percent(slow['step_time_factor'] - 1)} slower and TTFT "
            f"{percent(slow['ttft_factor'] - 1)} higher."
        )
    if summary["price_assumed"]:
        say("Prices are assumed. Give yours with --gpu-price.")
    if summary["unvalidated"]:
        say(f"Unvalidated: {'; '.join(summary['unvalidated'][:2])}.")
    show_ending(summary, "sim")


def _row(fleet: Json) -> list[str]:
    config = fleet["config"]
    split = "prefill_replicas" in config
    limits = (
        config.get(name) or "-" for name in ("max_num_batched_tokens", "max_num_seqs", "long_prefill_token_threshold")
    )
    return [
        config.get("gpu", fleet["device"]),
        {None: "as is", "none": "16-bit"}.get(config.get("quantization"), config.get("quantization", "")),
        f"{'' if fleet['confirmed'] else '~'}{fleet['gpus']}",
        f"{config['tensor_parallel_size']}x{config['pipeline_parallel_size']}",
        f"{config['prefill_replicas']}P+{config['decode_replicas']}D" if split else str(fleet["replicas"]),
        "/".join(map(str, limits)),
        number(fleet["usd_per_hour"]),
        number(fleet["usd_per_million_tokens"]),
        percent(fleet["headroom"]),
    ]
