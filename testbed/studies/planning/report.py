"""A plan's summary in words and tables, for the terminal and the dashboard."""

from collections.abc import Sequence

from testbed.config.engines.registry import DEFAULT_ENGINE
from testbed.json_types import Json
from testbed.results.report.run_report import unvalidated_lines
from testbed.results.report.text import Sheet, count_text, number, percent
from testbed.results.run_summary import ModelErrorSummary
from testbed.studies.planning.day_report import mix_sheet, scope_remarks
from testbed.studies.planning.search_report import changes_text, choice_lines, lever_lines, output_lines, search_text
from testbed.studies.planning.summary import BandFleets, ExactFleet, FleetSummary, OneFewer, PlanSummary
from testbed.studies.tuning.report import NONE_HELD_BACK, error_text

_HEADERS = (
    "GPU",
    "Weights",
    "With",
    "GPUs",
    "TP x\nPP",
    "Replicas",
    "Budget /\nseqs / chunk",
    "$ an\nhour",
    "$ a M\ntokens",
    "Headroom",
)
_WITH_COLUMN = _HEADERS.index("With")
_BATCH_LIMITS = ("max_num_batched_tokens", "max_num_seqs", "long_prefill_token_threshold")
_WEIGHT_TITLES = {None: "as is", "none": "16-bit"}


def opening(summary: PlanSummary) -> tuple[str, str]:
    """Returns two lines: the answer, and what it rests on."""
    config = summary["config"]
    if config is None and summary.get("if_exact"):
        return "The SLOs are within the cost model's error of what can be met.", summary["reason"] or ""
    if "shortage" in summary:
        return "No fleet within --max-gpus meets the SLOs.", summary["reason"] or ""
    if config is None:
        return f"No fleet was found that meets the SLOs. {search_text(summary)}", summary["reason"] or ""
    fleet = f"{summary['gpus']} x {summary['device']}"
    if "mix" in summary:
        fleet = " and ".join(f"{pool['gpus']} x {pool['device']}" for pool in summary["mix"])
    answer = f"Simulated: {config['model']} at {number(summary['request_rate'])} requests/s needs {fleet}"
    if summary.get("alters_output"):
        answer += f", with {changes_text(summary['output_changes'], config)}"
    conditions = f"At {number(summary['checked_rate'])} requests/s"
    if summary["spare"]:
        conditions += f" and with {summary['spare']} lost"
    if error := summary.get("model_error"):
        conditions += f", under {error_text(error, summary['statistics'])}"
    met = ", ".join(f"{slo} is met at {number(value_ms)} ms" for slo, value_ms in summary["statistics"].items())
    return answer, f"{conditions}: {met}"


def infeasible_reason(nearest: str, error: ModelErrorSummary | None, exact: ExactFleet | None) -> str:
    """Says why no fleet is advised, given why the `nearest` layout has none under the error."""
    if error is None:
        return nearest
    if exact is None:
        return f"{nearest} That is under {error_text(error, ())}, but there is no fleet without it either."
    return (
        f"If the cost model is exact, {exact['gpus']} x {exact['device']} would meet them. Under "
        f"{error_text(error, ())}, no number of GPUs does. {nearest} Measure that hardware with `testbed calibrate` "
        "and give its --profile, which narrows the error. Or loosen the SLOs, or give --model-error 0 to plan without "
        "a margin."
    )


def fleet_sheet(summary: PlanSummary) -> Sheet:
    if "mix" in summary:
        return mix_sheet(summary["mix"])
    fleets = summary["fleets"]
    rows = [_row(fleet, has_several_engines(fleets)) for fleet in fleets]
    if any(row[_WITH_COLUMN] for row in rows):
        return Sheet(_HEADERS, rows, 3)
    headers, *rows = [[*row[:_WITH_COLUMN], *row[_WITH_COLUMN + 1 :]] for row in (_HEADERS, *rows)]
    return Sheet(headers, rows, 2)


def has_several_engines(fleets: Sequence[FleetSummary]) -> bool:
    return len({fleet["config"].get("engine", DEFAULT_ENGINE) for fleet in fleets}) > 1


def extras(fleet: FleetSummary, names_engine: bool) -> list[str]:
    """Names what a fleet has beside its weights and its layout. A * marks what alters the model's output."""
    config = fleet["config"]
    names = [config.get("engine", DEFAULT_ENGINE)] if names_engine else []
    if "kv_cache_dtype" in config:
        names.append(f"{config['kv_cache_dtype']} KV{_mark(fleet, 'kv_cache_dtype')}")
    if "router" in config:
        names.append(f"{config['router']} router")
    if "kv_tier" in config:
        names.append(f"{config['kv_tier']} tier")
    if speculation := config.get("speculative_config"):
        names.append(f"{speculation.get('method', 'drafts')} x{speculation['num_speculative_tokens']}")
    return names


def weights_text(fleet: FleetSummary) -> str:
    quantization = fleet["config"].get("quantization")
    return _WEIGHT_TITLES.get(quantization, str(quantization)) + _mark(fleet, "quantization")


def _mark(fleet: FleetSummary, name: str) -> str:
    return "*" if name in fleet.get("output_changes", ()) else ""


def remarks(summary: PlanSummary) -> list[str]:
    """Returns the lines that go below a feasible plan's ranking."""
    lines = output_lines(summary) + _margin_lines(summary) + choice_lines(summary)
    lines.append(search_text(summary))
    if not all(fleet["confirmed"] for fleet in summary["fleets"]):
        lines[-1] += " A ~ marks a fleet that was sized on short runs only."
    lines += lever_lines(summary)
    if summary["config"] and summary["config"].get("trace"):
        lines.append(f"The fleet was sized and confirmed on the same trace. {NONE_HELD_BACK}")
    if stretch := summary.get("stretch"):
        lines.append(
            f"Short runs took the trace's busiest {stretch['requests']:,} requests in a row. The advised fleet was "
            "confirmed on the whole trace, and its headroom is of the whole. That of the others is of those requests "
            "alone, and so is usually lower."
        )
    if summary["one_fewer"]:
        unit = "engine" if (summary["config"] or {}).get("attn_dp_size", 1) > 1 else "replica"
        lines.append(_one_fewer_text(summary["one_fewer"], unit, bool(summary.get("model_error"))))
    if summary["price_assumed"]:
        lines.append("Prices are assumed. Give yours with --gpu-price.")
    if summary["usd_per_hour"] is None:
        lines.append("This device has no assumed price, so fleets are ranked by their GPUs. Give one with --gpu-price.")
    if any(fleet["config"].get("attn_dp_size", 1) > 1 for fleet in summary["fleets"]):
        lines.append("With DP N, every N replicas are the data-parallel attention ranks of one engine.")
    return lines + scope_remarks(summary) + unvalidated_lines(summary)


def _margin_lines(summary: PlanSummary) -> list[str]:
    """Says what the cost model's error does to the fleet."""
    band = summary["error_band"]
    error = summary.get("model_error")
    exact = summary.get("if_exact")
    if not band:
        return []
    if not (error and exact):
        return [_band_text(band, is_early_release="model_error" not in summary)]
    spare_gpus = (summary["gpus"] or 0) - exact["gpus"]
    text = "The cost model's error adds no GPU: this layout needs as many without it."
    if spare_gpus:
        text = (
            f"The margin for the cost model's error is {count_text(spare_gpus, 'GPU')} ({percent(summary['margin'])}): "
            f"on short runs, this layout needs {exact['gpus']} if the cost model is exact."
        )
    fast = band["fast"]
    if fast["gpus"] != exact["gpus"]:
        text += f" If steps are {percent(1 - fast['step_time_factor'])} faster, it needs {fast['gpus']}."
    lines = [text]
    factors = sorted({each["step_factor"] for fleet in summary["fleets"] if (each := fleet.get("model_error"))})
    if len(factors) > 1:
        lines.append(
            f"Each fleet and its headroom are under its own error, of {percent(factors[0] - 1)} to "
            f"{percent(factors[-1] - 1)} in step times."
        )
    if error["note"]:
        lines.append(error["note"])
    if spare_gpus and error["source"] == "shipped":
        lines.append("`testbed calibrate` narrows the error, and --model-error 0 plans without it.")
    return lines


def _one_fewer_text(run: OneFewer, unit: str, has_error: bool) -> str:
    verdict = "leaves no margin" if run["holds"] else "fails"
    if has_error:
        verdict += " under the error"
    statistics = ", ".join(f"{slo} at {number(value_ms)} ms" for slo, value_ms in run["statistics"].items())
    return f"One {unit} fewer {verdict}: {statistics}."


def _band_text(band: BandFleets, is_early_release: bool) -> str:
    fast = band["fast"]
    slow = band["slow"]
    slow_size = f"{slow['gpus']} GPUs" if slow["gpus"] else "no number of them would do"
    # Such a plan scaled all of TTFT, and not the front end alone.
    ttft = f" and TTFT {percent(slow['ttft_factor'] - 1)} higher" if is_early_release else ""
    return (
        f"Across the cost model's error band: {fast['gpus']} GPUs if steps are "
        f"{percent(1 - fast['step_time_factor'])} faster, and {slow_size} if they are "
        f"{percent(slow['step_time_factor'] - 1)} slower{ttft}."
    )


def _layouts_text(config: Json) -> str:
    """Returns the parallel sizes, for each side if they differ."""
    decode = _layout_text(config)
    prefill = _layout_text(config | (config.get("prefill_config") or {}))
    return decode if prefill == decode else f"P {prefill}, D {decode}"


def _layout_text(config: Json) -> str:
    text = f"{config['tensor_parallel_size']}x{config['pipeline_parallel_size']}"
    for title, name in (("DP", "attn_dp_size"), ("EP", "expert_parallel_size")):
        if config.get(name, 1) > 1:
            text += f" {title}{config[name]}"
    return text


def _row(fleet: FleetSummary, names_engine: bool) -> list[str]:
    config = fleet["config"]
    decode = config | (config.get("decode_config") or {})
    gpus = number(fleet["gpus"]) if fleet["confirmed"] else f"~{fleet['gpus']}"
    replicas = str(fleet["replicas"])
    if "prefill_replicas" in config:
        replicas = f"{config['prefill_replicas']}P+{config['decode_replicas']}D"
    return [
        config.get("gpu", fleet["device"]),
        weights_text(fleet),
        ", ".join(extras(fleet, names_engine)),
        gpus,
        _layouts_text(config),
        replicas,
        "/".join(str(decode.get(name) or "-") for name in _BATCH_LIMITS),
        number(fleet["usd_per_hour"]),
        number(fleet["usd_per_million_tokens"]),
        percent(fleet["headroom"]),
    ]
