"""Prints the tuner's advice beside the defaults."""

import shlex
from collections import Counter
from typing import Any

from testbed.cli.terminal import number, percent, say, setting_text, show_table, show_warnings, yes_no
from testbed.config.settings import flag_name
from testbed.results.describe import describe_deployment, describe_load
from testbed.results.run import Run
from testbed.studies.answer import Answer

Json = dict[str, Any]
_UNITS = {"goodput": "Goodput\nreq/s", "cost": "$ a million\ntokens"}
_FAULTS_SHOWN = 3


def show_tuning(tuning: Answer) -> None:
    summary = tuning.summary
    if tuning.run_info is None:
        say(f"No feasible configuration among {len(summary['trials'])} tried.", "bold red")
        say(summary["reason"])
        _show_faults(summary)
        show_ending(summary, "sim")
        return
    run = Run(tuning.run_info, lambda _: None)
    say(describe_deployment(run), "bold")
    say(describe_load(run))
    states = Counter(trial["state"] for trial in summary["trials"])
    say(f"{states.total()} configurations tried: {', '.join(f'{count} {state}' for state, count in states.items())}")
    _show_sides(summary)
    _show_gain(summary)
    headroom = "" if summary["headroom"] is None else f" has {percent(summary['headroom'])} of headroom, and"
    say(f"What binds: {summary['binds']}. The rate{headroom} held on fresh requests.")
    if summary["importance"]:
        losses = ", ".join(f"{_title(name)} {percent(share)}" for name, share in summary["importance"].items())
        say(f"Lost by putting one setting back to its default: {losses}.")
    _show_front(summary)
    _show_finalists(summary)
    _show_faults(summary)
    if unvalidated := run.summary.get("unvalidated"):
        say(f"Unvalidated: {'; '.join(unvalidated[:2])}.")
    show_ending(summary, run.backend)


def show_ending(summary: Json, command: str) -> None:
    """Warnings, and how to use the advice."""
    show_warnings(summary["warnings"])
    if summary["resumed_jobs"]:
        say(f"Resumed a study that had {summary['resumed_jobs']} jobs done.")
    if summary["vllm_command"]:
        say("\nIn vLLM:", "bold")
        say(f"  {summary['vllm_command']}")
        for note in summary["vllm_notes"]:
            say(f"  Note: {note}", "yellow")
    if summary["config_file"]:
        say("To run it here:", "bold")
        say(f"  testbed {command} --config {shlex.quote(summary['config_file'])}")


def _title(name: str) -> str:
    return name if "." in name else flag_name(name)


def _show_sides(summary: Json) -> None:
    sides = summary["baseline"], summary

    def capacity(own: Json | None) -> str:
        bounds = f" ({number(own['low'])} to {number(own['high'])})" if own and own["high"] else ""
        return number(own["rate"]) + bounds if own else "none"

    rows = [[_title(name), *(setting_text(side["values"].get(name)) for side in sides)] for name in summary["searched"]]
    if len({side["gpus"] for side in sides}) > 1:
        rows.append(["GPUs", *(number(side["gpus"]) for side in sides)])
    simulated = "Simulated capacity" if summary["finalists"] else "Capacity"
    rows.append([f"{simulated} (requests/s)", *(capacity(side["capacity"]) for side in sides)])
    # In a hybrid search only the advice is measured, so the defaults' simulated figures do not stand beside it.
    shown = [{} if summary["finalists"] else sides[0], summary]
    rows.append(["Rate that holds (requests/s)", *(number(side.get("request_rate")) for side in shown)])
    rows.append(["Goodput there (requests/s)", *(number(side.get("request_goodput")) for side in shown)])
    for slo in summary["statistics"]:
        rows.append([f"{slo} there (ms)", *(number((side.get("statistics") or {}).get(slo)) for side in shown)])
    show_table(["", "Defaults", "Tuned"], rows)


def _show_gain(summary: Json) -> None:
    gain = summary["gain"]
    if gain is None:
        say("The defaults meet the SLOs at no rate.", "green")
    elif summary["values"] == summary["baseline"]["values"]:
        say("Nothing tried beat the defaults.")
    else:
        bounds = (
            ""
            if gain["low"] is None
            else f" (95% interval {percent(gain['low'], True)} to {percent(gain['high'], True)})"
        )
        noise = ", which is within noise" if gain["within_noise"] else ""
        kind = "Simulated gain" if summary["finalists"] else "Gain"
        kind += "" if summary["objectives"][0] == "goodput" else " in capacity"
        say(f"{kind} over the defaults: {percent(gain['share'], True)}{bounds}{noise}.", None if noise else "green")


def _show_front(summary: Json) -> None:
    if front := summary["pareto"]:
        say("\nPareto front, from the search's own short runs", "bold")
        figures = [_UNITS.get(name, f"{name}\nms") for name in front[0]["objectives"]]
        rows = [[*_values(summary, own), *map(number, own["objectives"].values())] for own in front]
        show_table([*_headers(summary), *figures], rows, 0)


def _show_finalists(summary: Json) -> None:
    if finalists := summary["finalists"]:
        say(
            f"\nThe best few and the defaults at {number(finalists[0]['request_rate'])} requests/s: predicted / "
            "measured ms",
            "bold",
        )
        rows = []
        for own in finalists:
            sides = [own[side]["statistics"] or {} for side in ("predicted", "measured")]
            cells = [" / ".join(number(side.get(slo)) for side in sides) for slo in summary["statistics"]]
            rows.append(
                [
                    *_values(summary, own),
                    *cells,
                    "failed" if own["measured"]["error"] else yes_no(own["measured"]["holds"]),
                ]
            )
        show_table([*_headers(summary), *summary["statistics"], "Held"], rows, 0)


def _show_faults(summary: Json) -> None:
    faults: dict[str, list[Json]] = {}
    for trial in summary["trials"]:
        if trial["error"]:
            faults.setdefault(trial["error"], []).append(trial["config"])
    for error, configs in list(faults.items())[:_FAULTS_SHOWN]:
        others = f" and {len(configs) - 1} more" * (len(configs) > 1)
        say(f"Failed with {setting_text(configs[0])}{others}: {error}", "yellow")


def _headers(summary: Json) -> list[str]:
    return [name.replace("_", "\n").replace(".", "\n") for name in summary["searched"]]


def _values(summary: Json, trial: Json) -> list[str]:
    return [setting_text(trial["config"].get(name)) for name in summary["searched"]]
