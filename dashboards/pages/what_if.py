"""A form of settings, and the curve that they give."""

import shlex
from collections.abc import Mapping, Sequence

from dash import dcc, html

from testbed.config.settings import Settings, flag_name
from testbed.dashboards import form, ui
from testbed.dashboards.curves import Curve, curves_of
from testbed.dashboards.jobs import FOLDER, WhatIfJobs, WhatIfProcess
from testbed.dashboards.pages.curves import chart
from testbed.dashboards.run_entry import RunEntry
from testbed.dashboards.run_index import Contents, RunIndex
from testbed.dashboards.ui import Component
from testbed.dashboards.view import View

_MAX_EARLIER_CURVES = 3
_PLACEHOLDERS = {"request_rate": "idle to overload", "num_prompts": "long enough", "slo": "none", "workload": "none"}


def draw(_: Contents, view: View) -> list[Component]:
    values = view.params or form.INITIAL_VALUES
    groups = [
        html.Fieldset([html.Legend(title), *(_field(name, values) for name in names)])
        for title, names in form.GROUPS.items()
    ]
    actions = [ui.button("Simulate", "start"), ui.button("Cancel", "cancel")]
    return [
        html.H1("What if"),
        html.Div(groups, id={"form_of": view.params.get("job", "")}),
        html.Div(actions, className="actions"),
    ]


def poll(jobs: WhatIfJobs, run_index: RunIndex, view: View) -> tuple[list[Component], bool]:
    """Draws a job's progress or its result, and says whether it is still running."""
    name = view.params.get("job") or jobs.newest_running()
    if not name:
        return [], False
    job = jobs.get(name)
    # The state is read before the runs, so that those of a job that ends just now are all found.
    if job and job.state == "running":
        return [_progress(job), *_command_section(job.values)], True
    all_entries = [entry for entry in run_index.contents().runs.values() if entry.name.startswith(f"{FOLDER}/")]
    job_entries = [entry for entry in all_entries if entry.name.startswith(f"{FOLDER}/{name}/")]
    if job:
        values = job.values
    else:
        # A job from before a restart is known by its runs and its URL alone.
        rates = ",".join(f"{rate:g}" for rate in sorted(entry.load.rate for entry in job_entries))
        values = form.validate({"request_rate": rates, **view.params})
    if job and job.state != "done":
        result = ui.notices([job.error or f"Cancelled, with {len(job_entries)} rates done."])
    else:
        result = _result(job_entries, all_entries, view)
    return [*result, *_command_section(values)], False


def _progress(job: WhatIfProcess) -> Component:
    stage = "Finding the range of rates"
    if job.rates_total:
        stage = f"Simulated {job.rates_done} of {job.rates_total} rates"
    return ui.progress(stage, job.rates_done, job.rates_total)


def _result(job_entries: list[RunEntry], all_entries: Sequence[RunEntry], view: View) -> list[Component]:
    """Draws a job's curve beside those of a few earlier jobs, and the warnings that all its runs share."""
    if not job_entries:
        return []
    others = [curve for curve_id, curve in curves_of(all_entries).items() if curve_id != job_entries[0].curve_id]
    earlier = others[:_MAX_EARLIER_CURVES]
    warnings = [entry.run.summary["warnings"] for entry in job_entries]
    shared_warnings = [text for text in warnings[0] if all(text in run_warnings for run_warnings in warnings)]
    return [*chart([*reversed(earlier), Curve(job_entries)], view, earlier=len(earlier)), *ui.notices(shared_warnings)]


def _command_section(values: Mapping[str, str]) -> list[Component]:
    """Shows the job's command line, once its rates are known."""
    if "request_rate" not in values:
        return []
    line = shlex.join(["testbed", "sim", *form.arguments(values)])
    return [ui.section("The same in a terminal", ui.command(line))]


def _field(name: str, values: Mapping[str, str]) -> Component:
    component_id = {"setting": name}
    default = form.default_of(name)
    placeholder = _PLACEHOLDERS.get(name, default or "default")
    if options := form.options(name):
        value = values.get(name)
        if value not in options:
            value = default or None
        control = ui.dropdown(component_id, options, value, clearable=not default, placeholder=placeholder)
    else:
        control = dcc.Input(id=component_id, value=values.get(name, ""), placeholder=placeholder)
    title = flag_name(name).removeprefix("--")
    return ui.field(title, control, f"for-{name}", Settings.model_fields[name].description)
