"""Writes the report of `make gpu-check`: the aims, what the engine picked, and then each part's own section."""

from collections.abc import Iterator, Sequence

from experiments.gpu import aims
from experiments.gpu.findings import Findings, Ratios
from experiments.gpu.part_process import Job, Outcome
from experiments.harness import table_lines

_REHEARSAL = "CPU rehearsal"


def whole_report(job: Job, outcomes: Sequence[Outcome], names: Sequence[str], seconds: float) -> str:
    """Returns the report as far as it goes. `names` are all the parts that are to run."""
    by_name = {outcome.name: outcome for outcome in outcomes}
    sections = [section(job, by_name[name]) for name in names if name in by_name]
    return "\n".join([opening(job, outcomes, names, seconds), *sections])


def opening(job: Job, outcomes: Sequence[Outcome], names: Sequence[str], seconds: float) -> str:
    findings = Findings(job.scratch)
    lines = [*_title(job, findings), "", "## Aims", "", *_aims(job, findings), ""]
    lines += [_tally(outcomes, names, seconds), "", "## Picked at start-up", ""]
    for engine, choices in findings.choices().items():
        lines += [f"{engine}:", "", *(f"- {line}" for line in choices or ["It had no choice to make."]), ""]
    if not findings.choices():
        lines += ["No engine has been started for timing.", ""]
    return "\n".join(lines)


def section(job: Job, outcome: Outcome) -> str:
    mark = f" ({_REHEARSAL})" if job.is_rehearsal else ""
    return f"## {outcome.name}: {outcome.verdict} within {outcome.seconds:.0f} s{mark}\n\n{outcome.text.strip()}\n"


def _title(job: Job, findings: Findings) -> Iterator[str]:
    machine = findings.machine()
    device = f"{machine.device}, with {machine.versions}" if machine else job.device
    if job.is_rehearsal:
        yield f"# A {_REHEARSAL} of the GPU check: no figure here is a GPU's"
        yield ""
        yield f"It ran {job.model} on {device}. Sizes are smaller than the labels say, and nothing is judged."
    else:
        yield f"# testbed on {device}"
        yield ""
        yield f"The model is {job.model}, on random weights."


def _aims(job: Job, findings: Findings) -> Iterator[str]:
    machine = findings.machine()
    unjudged = None
    if job.is_rehearsal:
        unjudged = _REHEARSAL
    elif not machine or (machine.gpu, job.model) != (aims.GPU, aims.MODEL):
        unjudged = "not judged: the aim is for Llama-3.1-8B on an H100 SXM"
    measured = findings.ratios()
    rows = []
    for key, aim in aims.AIMS.items():
        if key not in measured:
            rows.append([aim.number, aim.label, "", aim.describe(), "not measured"])
            continue
        ratios = measured[key]
        rows.append([aim.number, aim.label, _describe(ratios), aim.describe(), unjudged or _verdict(aim, ratios)])
    return table_lines(["", "Ratio", "This run", "Aim", "Verdict"], rows)


def _verdict(aim: aims.Aim, ratios: Ratios) -> str:
    if not aim.is_met(ratios.measured):
        return "missed"
    if not aim.is_met(ratios.estimated):
        return f"met as measured, but missed with {ratios.left_out}"
    return "met"


def _describe(ratios: Ratios) -> str:
    if not ratios.estimated:
        return _span(ratios.measured)
    return f"{_span(ratios.measured)}; an estimated {_span(ratios.estimated)} with {ratios.left_out}"


def _span(ratios: list[float]) -> str:
    if len(ratios) == 1:
        return f"{ratios[0]:.3f}"
    return f"{min(ratios):.3f} to {max(ratios):.3f}"


def _tally(outcomes: Sequence[Outcome], names: Sequence[str], seconds: float) -> str:
    verdicts = dict.fromkeys(names, "unfinished") | {outcome.name: outcome.verdict for outcome in outcomes}
    faults = [f"{name} ({verdict})" for name, verdict in verdicts.items() if verdict != "passed"]
    passed = len(names) - len(faults)
    tally = f"A range is judged by its worst case. {passed} of {len(names)} parts passed, in {seconds:.0f} s."
    if not faults:
        return tally
    return f"{tally} **The others: {', '.join(faults)}.**"
