"""A tuning study's summary in words and tables, for the terminal and the dashboard."""

from collections import Counter
from collections.abc import Sequence

from testbed.config.settings import flag_name
from testbed.json_types import Json
from testbed.results.report.run_report import limiting_factor_text
from testbed.results.report.text import Sheet, number, percent, setting_text, yes_no
from testbed.studies.search.answer import SloStatistics
from testbed.studies.tuning.summary import (
    CapacityEstimate,
    Finalist,
    GainEstimate,
    SearchSummary,
    TrialSummary,
    TuningSummary,
)

_OBJECTIVE_TITLES = {"goodput": "Goodput\nreq/s", "cost": "$ a million\ntokens"}
_MAX_ERRORS_SHOWN = 3
_HELD_BACK_VERDICTS = {
    True: ", and the rate also held on those alone",
    False: ", and those alone miss the SLOs at this rate",
    None: "",
}
NONE_HELD_BACK = "None of it was held back from the search, so other traffic may fare worse."


def setting_title(name: str) -> str:
    """Returns a setting's flag, or a policy parameter's dotted name."""
    if "." in name:
        return name
    return flag_name(name)


def objective_title(name: str) -> str:
    return _OBJECTIVE_TITLES.get(name, f"{name}\nms")


def trials_text(trials: list[TrialSummary]) -> str:
    states = Counter(trial["state"] for trial in trials)
    counts = ", ".join(f"{count} {state}" for state, count in states.items())
    return f"{len(trials)} configurations tried: {counts}"


def binds_text(summary: TuningSummary) -> str:
    """Says which limit caps the advice, and on what it held."""
    headroom = ""
    if summary["headroom"] is not None:
        headroom = f" has {percent(summary['headroom'])} of headroom, and"
    return f"{limiting_factor_text(summary['binds'])} The rate{headroom} held on {_last_run_text(summary)}"


def _last_run_text(summary: TuningSummary) -> str:
    """Says which requests the advice was confirmed on, and which of them the search had seen."""
    trace = summary.get("trace")
    if not trace:
        # A study of a trace that was stored without this key held nothing back.
        if summary["config"] and summary["config"].get("trace"):
            return f"the trace. {NONE_HELD_BACK}"
        return "fresh requests."
    covered = f"all {trace['requests']:,} requests of the trace"
    if trace["last_run_requests"] < trace["requests"]:
        covered = f"the first {trace['last_run_requests']:,} of the trace's {trace['requests']:,} requests"
    if not trace["held_back_requests"]:
        return f"{covered}. {NONE_HELD_BACK}"
    held_back = f"The last {trace['held_back_requests']:,} were held back from the search"
    return f"{covered}. {held_back}{_HELD_BACK_VERDICTS[trace['held_back_holds']]}."


def gain_text(summary: TuningSummary) -> tuple[str, bool]:
    """Says what the advice gains over the defaults. Also returns whether that gain is a clear one."""
    gain = summary["gain"]
    if gain is None:
        return "The defaults meet the SLOs at no rate.", True
    if summary["values"] == summary["baseline"]["values"]:
        return "Nothing tried beat the defaults by more than noise.", False
    text = "Simulated gain" if summary["finalists"] else "Gain"
    if summary["objectives"][0] != "goodput":
        text += " in capacity"
    text += f" over the defaults: {_share_text(gain)}"
    if "held_back" in gain:
        text += f", and {_share_text(gain['held_back'])} within the part held back"
    if gain["within_noise"]:
        text += ", which is within noise"
    return f"{text}.", not gain["within_noise"]


def _share_text(gain: GainEstimate) -> str:
    share = percent(gain["share"], signed=True)
    if gain["low"] is None:
        return share
    return f"{share} (95% interval {percent(gain['low'], signed=True)} to {percent(gain['high'], signed=True)})"


def sides_sheet(summary: TuningSummary) -> Sheet:
    """Returns the table that sets the advice beside the defaults."""
    baseline = summary["baseline"]
    rows = [
        [setting_title(name), setting_text(baseline["values"].get(name)), setting_text(summary["values"].get(name))]
        for name in summary["searched"]
    ]
    if baseline["gpus"] != summary["gpus"]:
        rows.append(["GPUs", number(baseline["gpus"]), number(summary["gpus"])])
    title = "Capacity"
    if summary["finalists"]:
        title = "Simulated capacity"
        # In a hybrid search only the advice is measured, so the defaults' simulated run does not stand beside it.
        baseline = {**baseline, "request_rate": None, "request_goodput": None, "statistics": None}
    rows += [
        [f"{title} (requests/s)", _capacity_text(baseline["capacity"]), _capacity_text(summary["capacity"])],
        ["Rate that holds (requests/s)", number(baseline["request_rate"]), number(summary["request_rate"])],
        ["Goodput at that rate (requests/s)", number(baseline["request_goodput"]), number(summary["request_goodput"])],
    ]
    for slo, value_ms in (summary["statistics"] or {}).items():
        rows.append([f"{slo} at that rate (ms)", _statistic_text(baseline["statistics"], slo), number(value_ms)])
    return Sheet(["", "Defaults", "Tuned"], rows)


def _capacity_text(capacity: CapacityEstimate | None) -> str:
    if not capacity:
        return "none"
    bounds = ""
    if capacity["high"]:
        bounds = f" ({number(capacity['low'])} to {number(capacity['high'])})"
    return f"{number(capacity['rate'])}{bounds}"


def _statistic_text(statistics: SloStatistics | None, slo: str) -> str:
    return number((statistics or {}).get(slo))


def front_sheets(summary: SearchSummary) -> dict[str, Sheet]:
    """Returns the table of the Pareto front under its title, or nothing if there is no front."""
    if not summary["pareto"]:
        return {}
    rows = []
    for trial in summary["pareto"]:
        objectives = trial["objectives"] or {}
        rows.append([*values_of(summary, trial), *map(number, objectives.values())])
    headers = [*_searched_headers(summary), *map(objective_title, summary["objectives"])]
    return {"Pareto front, from the search's own short runs": Sheet(headers, rows, 0)}


def finalist_sheets(summary: TuningSummary) -> dict[str, Sheet]:
    """Returns the table of a hybrid search's finalists under its title, or nothing for another search."""
    finalists = summary["finalists"]
    if not finalists:
        return {}
    slos = list(summary["statistics"] or {})
    rows = [[*values_of(summary, finalist), *_finalist_cells(finalist, slos)] for finalist in finalists]
    rate = number(finalists[0]["request_rate"])
    title = f"The best few and the defaults at {rate} requests/s: predicted / measured ms"
    return {title: Sheet([*_searched_headers(summary), *slos, "Held"], rows, 0)}


def _finalist_cells(finalist: Finalist, slos: Sequence[str]) -> list[str]:
    predicted = finalist["predicted"]
    measured = finalist["measured"]
    cells = [
        f"{_statistic_text(predicted['statistics'], slo)} / {_statistic_text(measured['statistics'], slo)}"
        for slo in slos
    ]
    if measured["error"]:
        return [*cells, "failed"]
    return [*cells, yes_no(measured["holds"])]


def error_lines(trials: list[TrialSummary]) -> list[str]:
    """Returns a line for each of the first few errors, with the settings that raised it."""
    configs_by_error: dict[str, list[Json]] = {}
    for trial in trials:
        if trial["error"]:
            configs_by_error.setdefault(trial["error"], []).append(trial["config"])
    lines = []
    for error, (first, *others) in configs_by_error.items():
        settings = setting_text(first)
        if others:
            settings += f" and {len(others)} more"
        lines.append(f"Failed with {settings}: {error}")
    return lines[:_MAX_ERRORS_SHOWN]


def values_of(summary: SearchSummary, trial: TrialSummary | Finalist) -> list[str]:
    """Returns a trial's value of each searched setting, as table cells."""
    return [setting_text(trial["config"].get(name)) for name in summary["searched"]]


def _searched_headers(summary: SearchSummary) -> list[str]:
    return [name.replace("_", "\n").replace(".", "\n") for name in summary["searched"]]
