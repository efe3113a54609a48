"""Prints the tuner's advice beside the defaults."""

import json
import shlex
from typing import Any

from testbed.cli.terminal import number, say, show_table, show_warnings
from testbed.config.settings import flag_name
from testbed.results.describe import describe_deployment, describe_load
from testbed.studies.tuning import Operating, Tuning

# Two capacities from runs of the confirmation's length differ by this much by chance.
_NOISE = 0.03


def show_tuning(tuning: Tuning) -> None:
    best, baseline = tuning.best, tuning.baseline
    if best.run is None:
        say(f"No feasible configuration among {len(tuning.trials)} simulated.", "bold red")
        say(f"{tuning.reason}")
        say(f"Studied: {_flags(baseline.config)}")
        return
    say(describe_deployment(best.run), "bold")
    say(describe_load(best.run))
    say(f"{len(tuning.trials)} configurations tried for {', '.join(best.config['slo'])}")

    def figure(point: Operating, key: str) -> str:
        return number(point.run.summary[key]) if point.run else "none"

    points = (baseline, best)
    rows = [[flag_name(name), *(f"{point.config[name]:,}" for point in points)] for name in tuning.searched]
    rows.append(["Highest rate (requests/s)", *(figure(point, "request_rate") for point in points)])
    rows.append(["Goodput (requests/s)", *(figure(point, "request_goodput") for point in points)])
    for index, verdict in enumerate(best.run.summary["slos"]):
        values = (number(point.run.summary["slos"][index]["value_ms"] if point.run else None) for point in points)
        rows.append([f"{verdict['slo'].partition('<')[0]} there (ms)", *values])
    show_table(["", "Defaults", "Tuned"], rows)
    if baseline.run is None:
        say("The defaults meet the SLOs at no rate.", "green")
    elif best is baseline:
        say("Nothing tried beat the defaults.")
    else:
        gain = best.goodput / baseline.goodput - 1
        say(
            f"{gain:.1%} more goodput than the defaults{', which is within noise' if gain < _NOISE else ''}.",
            "green",
        )
    show_warnings(tuning.warnings)
    if unvalidated := best.run.summary["unvalidated"]:
        say(f"Unvalidated: {'; '.join(unvalidated[:2])}.")
    say("This rate is the edge of what holds, so leave headroom. To simulate it again:")
    again = {name: best.run.config[name] for name in ("num_prompts", "seed", "request_rate")}
    say(f"  testbed sim {_flags(best.config | again)}")


def _flags(config: dict[str, Any]) -> str:
    words = []
    for name, value in config.items():
        if isinstance(value, bool):
            words.append(flag_name(name if value else f"no_{name}"))
        elif name in ("tenant", "pool"):
            words += [word for each in value for word in (flag_name(name), json.dumps(each))]
        elif isinstance(value, dict):
            words += [flag_name(name), json.dumps(value)]
        else:
            words += [flag_name(name), ",".join(value) if isinstance(value, list) else str(value)]
    return shlex.join(words)
