"""A form of settings, and the curve that they give."""

import shlex
from collections.abc import Mapping

from dash import dcc, html

from testbed.config.settings import Settings, flag_name
from testbed.dashboards import form, parts
from testbed.dashboards.curves import Curve, curves_of
from testbed.dashboards.jobs import FOLDER, Jobs
from testbed.dashboards.pages.curves import chart
from testbed.dashboards.parts import Part
from testbed.dashboards.run_index import Contents, RunIndex
from testbed.dashboards.view import View

_EARLIER_SHOWN = 3
_PLACEHOLDERS = {"request_rate": "idle to overload", "num_prompts": "long enough", "slo": "none", "workload": "none"}


def draw(_: Contents, view: View) -> list[Part]:
    values = view.params or form.FIRST_VALUES
    groups = [
        html.Fieldset([html.Legend(title), *(_field(name, values) for name in names)])
        for title, names in form.GROUPS.items()
    ]
    actions = [parts.button("Simulate", "start"), parts.button("Cancel", "cancel")]
    return [
        html.H1("What if"),
        html.Div(groups, id={"form_of": view.params.get("job", "")}),
        html.Div(actions, className="actions"),
    ]


def follow(jobs: Jobs, run_index: RunIndex, view: View) -> tuple[list[Part], bool]:
    """Also says whether the job is still running. One from before a restart is known by its runs alone."""
    if not (name := view.params.get("job") or jobs.newest_running()):
        return [], False
    job = jobs.get(name)
    # Asked first, so that the runs of a job that ends just now are all found.
    running = job is not None and job.state == "running"
    made = (
        []
        if running
        else [entry for entry in run_index.contents().runs.values() if entry.name.startswith(f"{FOLDER}/")]
    )
    own = [entry for entry in made if entry.name.startswith(f"{FOLDER}/{name}/")]
    rates = ",".join(f"{rate:g}" for rate in sorted(entry.load.rate for entry in own))
    values = job.values if job else form.checked({"request_rate": rates, **view.params})
    found: list[Part] = []
    if job and running:
        stage = f"Simulated {job.done} of {job.total} rates" if job.total else "Finding the range of rates"
        found.append(parts.progress(stage, job.done, job.total))
    elif job and job.state != "done":
        found += parts.notices([job.error or f"Cancelled, with {len(own)} rates done."])
    elif own:
        curves = curves_of(made)
        earlier = [curve for key, curve in curves.items() if key != own[0].curve][:_EARLIER_SHOWN]
        found += chart([*reversed(earlier), Curve(own)], view, earlier=len(earlier))
        warnings = [entry.run.summary["warnings"] for entry in own]
        found += parts.notices(text for text in warnings[0] if all(text in others for others in warnings))
    if "request_rate" in values:
        found.append(
            parts.section(
                "The same in a terminal", parts.command(shlex.join(["testbed", "sim", *form.arguments(values)]))
            )
        )
    return found, running


def _field(name: str, values: Mapping[str, str]) -> Part:
    identity, default = {"setting": name}, form.default_of(name)
    placeholder = _PLACEHOLDERS.get(name, default or "default")
    if options := form.options(name):
        value = values[name] if values.get(name) in options else default or None
        control = parts.dropdown(identity, options, value, clearable=not default, placeholder=placeholder)
    else:
        control = dcc.Input(id=identity, value=values.get(name, ""), placeholder=placeholder)
    return parts.field(flag_name(name)[2:], control, f"for-{name}", Settings.model_fields[name].description)
