"""Prints the simulator's errors against measured runs."""

from collections.abc import Mapping, Sequence

from testbed.cli.render.terminal import say, show_table, show_warnings
from testbed.errors import InputError
from testbed.results.report.text import percent
from testbed.studies.validation.serving_checks import Check, error_sizes, grouped

_MEANS = {"TPOT": "mean_tpot_ms", "TTFT": "mean_ttft_ms", "Output/s": "output_throughput"}
_TAILS = {f"{tail} {name}": f"{tail}_{name.lower()}_ms" for name in ("TPOT", "TTFT") for tail in ("p90", "p99")}
_FAULTS_SHOWN = 10


def show_accuracy(checks: Sequence[Check]) -> None:
    """Engines are kept apart, since the cost model is of V1."""
    for (engine,), own in grouped(checks, "engine").items():
        groups = {"All": own}
        for label in ("source", "model", "gpu"):
            groups |= {
                f"{label} {name.rpartition('/')[2]}": rows for (name,), rows in grouped(own, label).items() if name
            }
        _show_errors(f"{engine}, means", groups, _MEANS)
        _show_errors(f"{engine}, tails", groups, _TAILS)
    failed = [check for check in checks if isinstance(check.predicted, InputError)]
    for check in failed[:_FAULTS_SHOWN]:
        say(f"{check.id}: {check.predicted}", "red")
    if len(failed) > _FAULTS_SHOWN:
        say(f"And {len(failed) - _FAULTS_SHOWN} more, which --json lists.", "red")
    show_warnings(warning for check in checks if check.measurement for warning in check.measurement.warnings)
    if any(check.measurement and check.measurement.measured for check in checks):
        say("Each cell is the median size of the relative error, and its 90th percentile.")
    else:
        say("No row has measurements to compare with; --json prints the predictions.")
    say(f"{len(checks) - len(failed)} of {len(checks)} rows simulated.", "bold")


def _show_errors(title: str, groups: Mapping[str, Sequence[Check]], figures: Mapping[str, str]) -> None:
    rows = []
    for name, checks in groups.items():
        sizes = [error_sizes(check.error(key) for check in checks) for key in figures.values()]
        if count := max((size["count"] for size in sizes if size), default=0):
            cells = (f"{percent(size['median'])} / {percent(size['p90'])}" if size else "-" for size in sizes)
            rows.append([name, str(count), *cells])
    if rows:
        show_table([title, "Rows", *figures], rows)
