"""A plan's summary in words and tables, for the terminal and the dashboard."""

from typing import Any

from testbed.results.report.run_report import unvalidated_lines
from testbed.results.report.text import Sheet, number, percent
from testbed.studies.tuning.report import NONE_HELD_BACK

Json = dict[str, Any]
_HEADERS = (
    "GPU",
    "Weights",
    "GPUs",
    "TP x\nPP",
    "Replicas",
    "Budget /\nseqs / chunk",
    "$ an\nhour",
    "$ a M\ntokens",
    "Headroom",
)


def opening(summary: Json) -> tuple[str, str]:
    """The answer, and what it rests on."""
    if not summary["feasible"]:
        return f"No fleet was found that meets the SLOs. {_search_text(summary)}", summary["reason"]
    model, spare = summary["config"]["model"], summary["spare"]
    fleet = f"{summary['gpus']} x {summary['device']}"
    met = ", ".join(f"{slo} is met at {number(value)} ms" for slo, value in summary["statistics"].items())
    return (
        f"Simulated: {model} at {number(summary['request_rate'])} requests/s needs {fleet}",
        f"At {number(summary['checked_rate'])} requests/s{f' and with {spare} lost' * bool(spare)}: {met}",
    )


def fleet_sheet(summary: Json) -> Sheet:
    return Sheet(_HEADERS, [_row(fleet) for fleet in summary["fleets"]], 2)


def remarks(summary: Json) -> list[str]:
    """On a feasible plan's ranking."""
    lines = [f"{_search_text(summary)} A ~ marks a fleet that was sized on short runs only."]
    if summary["config"].get("trace"):
        lines.append(f"The fleet was sized and confirmed on the same trace. {NONE_HELD_BACK}")
    if fewer := summary["one_fewer"]:
        figures = ", ".join(f"{slo} at {number(value)} ms" for slo, value in fewer["statistics"].items())
        lines.append(f"One replica fewer {'leaves no margin' if fewer['holds'] else 'fails'}: {figures}.")
    if band := summary["error_band"]:
        fast, slow = band["fast"], band["slow"]
        most = f"{slow['gpus']} GPUs" if slow["gpus"] else "no number of them would do"
        lines.append(
            f"Across the cost model's error band: {fast['gpus']} GPUs if steps are "
            f"{percent(1 - fast['step_time_factor'])} faster, and {most} if they are "
            f"{percent(slow['step_time_factor'] - 1)} slower and TTFT {percent(slow['ttft_factor'] - 1)} higher."
        )
    if summary["price_assumed"]:
        lines.append("Prices are assumed. Give yours with --gpu-price.")
    return lines + unvalidated_lines(summary)


def _search_text(summary: Json) -> str:
    screened = f"Of {summary['layouts_screened']:,} layout{'' if summary['layouts_screened'] == 1 else 's'}"
    if "layouts_sized" not in summary:
        return f"{screened} screened, this plan does not record how many were sized."
    sized, ruled_out = summary["layouts_sized"], summary["layouts_ruled_out"]
    return (
        f"{screened}, {sized:,} {'was' if sized == 1 else 'were'} sized and {ruled_out:,} ruled out by a bound "
        "from a burst of requests."
    )


def _row(fleet: Json) -> list[str]:
    config = fleet["config"]
    split = "prefill_replicas" in config
    limits = (
        config.get(name) or "-" for name in ("max_num_batched_tokens", "max_num_seqs", "long_prefill_token_threshold")
    )
    return [
        config.get("gpu", fleet["device"]),
        {None: "as is", "none": "16-bit"}.get(config.get("quantization"), config.get("quantization", "")),
        number(fleet["gpus"]) if fleet["confirmed"] else f"~{fleet['gpus']}",
        f"{config['tensor_parallel_size']}x{config['pipeline_parallel_size']}",
        f"{config['prefill_replicas']}P+{config['decode_replicas']}D" if split else str(fleet["replicas"]),
        "/".join(map(str, limits)),
        number(fleet["usd_per_hour"]),
        number(fleet["usd_per_million_tokens"]),
        percent(fleet["headroom"]),
    ]
