"""A tuning study's summary in words and tables, for the terminal and the dashboard."""

from collections import Counter
from typing import Any

from testbed.config.settings import flag_name
from testbed.results.report.text import Sheet, number, percent, setting_text, yes_no

Json = dict[str, Any]
_UNITS = {"goodput": "Goodput\nreq/s", "cost": "$ a million\ntokens"}
_FAULTS_SHOWN = 3
NONE_HELD_BACK = "None of it was held back from the search, so other traffic may fare worse."


def setting_title(name: str) -> str:
    return name if "." in name else flag_name(name)


def objective_title(name: str) -> str:
    return _UNITS.get(name, f"{name}\nms")


def trials_text(trials: list[Json]) -> str:
    states = Counter(trial["state"] for trial in trials)
    return f"{states.total()} configurations tried: {', '.join(f'{count} {state}' for state, count in states.items())}"


def binds_text(summary: Json) -> str:
    headroom = "" if summary["headroom"] is None else f" has {percent(summary['headroom'])} of headroom, and"
    return f"What binds: {summary['binds']}. The rate{headroom} held on {_last_run_text(summary)}"


def _last_run_text(summary: Json) -> str:
    """Says which requests the advice was confirmed on, and which of them the search had seen."""
    if not (trace := summary.get("trace")):
        # A study of a trace that was stored without these facts held nothing back.
        return f"the trace. {NONE_HELD_BACK}" if summary["config"].get("trace") else "fresh requests."
    covered = f"all {trace['requests']:,} requests of the trace"
    if trace["last_run_requests"] < trace["requests"]:
        covered = f"the first {trace['last_run_requests']:,} of the trace's {trace['requests']:,} requests"
    if not trace["held_back_requests"]:
        return f"{covered}. {NONE_HELD_BACK}"
    verdicts = {
        True: ", and the rate also held on those alone",
        False: ", and those alone miss the SLOs at this rate",
        None: "",
    }
    held_back = f"The last {trace['held_back_requests']:,} were held back from the search"
    return f"{covered}. {held_back}{verdicts[trace['held_back_holds']]}."


def gain_text(summary: Json) -> tuple[str, bool]:
    """Also returns whether the gain is a clear one."""
    gain = summary["gain"]
    if gain is None:
        return "The defaults meet the SLOs at no rate.", True
    if summary["values"] == summary["baseline"]["values"]:
        return "Nothing tried beat the defaults by more than noise.", False
    noise = ", which is within noise" if gain["within_noise"] else ""
    kind = "Simulated gain" if summary["finalists"] else "Gain"
    kind += "" if summary["objectives"][0] == "goodput" else " in capacity"
    held_back = f", and {_share_text(gain['held_back'])} within the part held back" if "held_back" in gain else ""
    return f"{kind} over the defaults: {_share_text(gain)}{held_back}{noise}.", not noise


def _share_text(gain: Json) -> str:
    share, low, high = (percent(gain[key], signed=True) for key in ("share", "low", "high"))
    return share if gain["low"] is None else f"{share} (95% interval {low} to {high})"


def sides_sheet(summary: Json) -> Sheet:
    sides = summary["baseline"], summary

    def capacity(own: Json | None) -> str:
        bounds = f" ({number(own['low'])} to {number(own['high'])})" if own and own["high"] else ""
        return number(own["rate"]) + bounds if own else "none"

    rows = [
        [setting_title(name), *(setting_text(side["values"].get(name)) for side in sides)]
        for name in summary["searched"]
    ]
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
    return Sheet(["", "Defaults", "Tuned"], rows)


def front_sheets(summary: Json) -> dict[str, Sheet]:
    """Under its title, if there is one."""
    if not (front := summary["pareto"]):
        return {}
    rows = [[*values_of(summary, own), *map(number, own["objectives"].values())] for own in front]
    headers = [*searched_headers(summary), *map(objective_title, front[0]["objectives"])]
    return {"Pareto front, from the search's own short runs": Sheet(headers, rows, 0)}


def finalist_sheets(summary: Json) -> dict[str, Sheet]:
    """Under its title, if the search was a hybrid one."""
    if not (finalists := summary["finalists"]):
        return {}
    rows = []
    for own in finalists:
        sides = [own[side]["statistics"] or {} for side in ("predicted", "measured")]
        cells = [" / ".join(number(side.get(slo)) for side in sides) for slo in summary["statistics"]]
        held = "failed" if own["measured"]["error"] else yes_no(own["measured"]["holds"])
        rows.append([*values_of(summary, own), *cells, held])
    rate = number(finalists[0]["request_rate"])
    title = f"The best few and the defaults at {rate} requests/s: predicted / measured ms"
    return {title: Sheet([*searched_headers(summary), *summary["statistics"], "Held"], rows, 0)}


def fault_lines(trials: list[Json]) -> list[str]:
    faults: dict[str, list[Json]] = {}
    for trial in trials:
        if trial["error"]:
            faults.setdefault(trial["error"], []).append(trial["config"])
    return [
        f"Failed with {setting_text(configs[0])}{f' and {len(configs) - 1} more' * (len(configs) > 1)}: {error}"
        for error, configs in list(faults.items())[:_FAULTS_SHOWN]
    ]


def searched_headers(summary: Json) -> list[str]:
    return [name.replace("_", "\n").replace(".", "\n") for name in summary["searched"]]


def values_of(summary: Json, trial: Json) -> list[str]:
    return [setting_text(trial["config"].get(name)) for name in summary["searched"]]
