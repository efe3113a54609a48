"""Step 4 of a plan: gives a fleet a prefill side and a decode side, each with a layout of its own."""

import math
from dataclasses import replace

from testbed.config.settings import parse_settings
from testbed.config.slo import parse_all_slos
from testbed.errors import InputError
from testbed.results.report.text import count_text
from testbed.studies.backends.simulated import SimBackend
from testbed.studies.planning import sizing
from testbed.studies.planning.brief_tuning import fails_on_bursts
from testbed.studies.planning.candidates import Candidate, ScreenedLayout, sizing_job
from testbed.studies.planning.fleets import (
    Cell,
    ReplicaCounts,
    SizedFleet,
    SizingFailure,
    SizingJob,
    fewest,
    fleet_settings,
    unchecked,
)
from testbed.studies.planning.levers import CHOSEN_SETTINGS, POLICY_PARAMETERS
from testbed.studies.planning.parallel_sizes import PP, gpus_of, ranks_of, sizes_of, without_sizes
from testbed.studies.planning.ranking import PRICE_TIE
from testbed.studies.planning.screening import SCREENING_REQUESTS, ScreeningResult, screen
from testbed.studies.search.advice import engine_refusal
from testbed.studies.search.journal import Journal
from testbed.studies.tuning.space import Values

_PREFILL_TUNING_TRIALS = 3
# Layouts for a side are compared at this share of their rates on a burst, since a latency limit needs slack.
_SIDE_LOAD = 0.8
# So many prefill engines keep one decode engine busy in a burst.
_FEEDING_ENGINES = 8
# If a fleet must be split, sizing ends at this many times the combined fleet's GPUs, and one engine more.
_MAX_GPU_FACTOR = 1.5


def splits_of(base: Candidate, screened: list[ScreenedLayout], journal: Journal, rate: float) -> list[Candidate]:
    """Returns the ways to split a fleet that are worth sizing.

    The first keeps its layout for decoding, and prefills with the one that needs the fewest GPUs on a burst of prompts.
    A second has the layout that needs the fewest for a burst of answers, if that is another.
    """
    fleet = unchecked(base.fleet)
    layout = base.layout
    others = [layout] + [other for other in screened if _may_pair(layout, other)]
    if len(others) == 1:
        return [replace(base, sizing=fleet)]
    cell_rate = rate / fleet["cells"]

    prompts = journal.run(screen, [sizing_job(other.values | {"max_tokens": 1}, rate) for other in others])
    prefill = others[_fewest_gpus(prompts, cell_rate)]
    fleet["prefill_sizes"] = sizes_of(prefill.values)
    splits = [replace(base, sizing=fleet)]

    decoders = [other for other in others if ranks_of(other.values) == ranks_of(layout.values)]
    answers = journal.run(screen_decode, [sizing_job(other.values, rate, fleet) for other in decoders])
    decode = decoders[_fewest_gpus(answers, cell_rate)]
    if decode is not layout:
        levers = {name: layout.values[name] for name in CHOSEN_SETTINGS if name in layout.values}
        replicas = math.ceil(fleet["replicas"] * layout.gpus / decode.gpus)
        decode = replace(decode, values=decode.values | levers)
        splits.append(replace(base, layout=decode, sizing=fleet | {"replicas": replicas}))
    return splits


def at_about_the_same_price(job: SizingJob) -> SizingJob:
    """Returns a split's job that gives up once it costs more than the combined fleet."""
    assert job.fleet
    return job._replace(max_engines=math.floor(PRICE_TIE * job.fleet["replicas"]) * job.fleet["cells"])


def screen_decode(job: SizingJob) -> ScreeningResult:
    """Sends a burst through many prefill engines to one decode engine. Its rate is 0 if the pair is refused."""
    assert job.fleet
    result: ScreeningResult = {"most_rate": 0, "gpus": gpus_of(job.values), "usd_per_hour": None, "sent": 0}
    fleet = job.fleet | {"prefill_tuned": {}}
    if _refusal(job.values, fleet):
        return result
    probe = job.probe(fleet_settings(job.values, fleet, ReplicaCounts(_FEEDING_ENGINES, 1)))
    rate = probe.saturation_rate(SCREENING_REQUESTS * ranks_of(job.values))
    return result | {"most_rate": rate, "sent": probe.requests_sent}


def size_disaggregated(job: SizingJob) -> SizedFleet | SizingFailure:
    """Splits a combined fleet into a prefill side, which is tuned by itself, and a decode side."""
    assert job.fleet
    fleet = job.fleet.copy()
    if _refusal(job.values, fleet | {"prefill_tuned": {}}):
        # The engine may still join two sides of one layout.
        fleet.pop("prefill_sizes", None)
    if refusal := _refusal(job.values, fleet | {"prefill_tuned": {}}):
        return SizingFailure(reason=refusal, is_refused=True, sent=0)

    settings = parse_settings("plan", job.values)
    slos = parse_all_slos(settings.slo)
    prefill_slos = [str(slo) for slo in slos if slo.metric not in ("itl", "tpot")]
    prefill_values = job.values | fleet.get("prefill_sizes", {})
    one_engine = prefill_values | {"replicas": ranks_of(prefill_values)}
    prompts_only = job._replace(values=one_engine | {"max_tokens": 1, "slo": prefill_slos}, fleet=None)
    # Where a trace's bursts take several engines at any rate, one has no rate to tune for.
    prefill_tuned: Values = {}
    prefill_rate = 0.0
    sent = 0
    if fleet["rate_each"]:
        tuning = sizing.tune_one_engine(prompts_only, _PREFILL_TUNING_TRIALS)
        best = tuning.equally_good_defaults or tuning.best
        sent = tuning.requests_sent
        if best["state"] != "complete" and not fails_on_bursts(best, settings):
            return SizingFailure(reason=best.get("reason") or best["error"], sent=sent)
        prefill_tuned = best["values"]
        prefill_rate = best.get("request_rate", 0)

    cell = Cell(job._replace(fleet=fleet | {"prefill_tuned": prefill_tuned}))
    prefill_share = gpus_of(prefill_values) / gpus_of(job.values)
    max_engines = job.max_engines // fleet["cells"] or math.ceil(_MAX_GPU_FACTOR * fleet["replicas"])
    # The combined fleet may yet grow by an engine when it is confirmed.
    max_total = max_engines + math.ceil(prefill_share)
    min_prefill = math.ceil(cell.rate / prefill_rate) if prefill_rate else max_total
    if job.cached_share or not prefill_rate:
        # One engine understates a routed side's cache, and has no rate on a trace's bursts. So the side is sized whole.
        prefill_side = Cell(prompts_only._replace(fleet=fleet | {"tuned": prefill_tuned}))
        guess = min(min_prefill, math.ceil(fleet["replicas"] / prefill_share))
        min_prefill = fewest(lambda count: prefill_side.suffices(ReplicaCounts(0, count)), guess) or guess
        sent += prefill_side.requests_sent
    for prefill in sorted({min_prefill, min_prefill + 1, math.ceil(1.3 * min_prefill)}):
        prefill_engines = math.ceil(prefill * prefill_share)
        decode = _fewest_decode_replicas(
            cell, prefill, fleet["replicas"] - prefill_engines, max_total - prefill_engines
        )
        if decode:
            return cell.fleet | {"prefill": prefill, "replicas": decode, "sent": sent + cell.requests_sent}
    gpus = count_text(max_total * fleet["cells"] * gpus_of(job.values), "GPU")
    reason = f"No split of up to {gpus} was found, and combined replicas need fewer."
    return SizingFailure(reason=reason, sent=sent + cell.requests_sent)


def _may_pair(layout: ScreenedLayout, other: ScreenedLayout) -> bool:
    """Whether `other` differs only in parallel sizes, and is no longer a pipeline nor over twice as large."""
    # The router's threshold is among a sized layout's parameters, and not among a screened one's.
    shared = {name: value for name, value in without_sizes(other.values).items() if name != POLICY_PARAMETERS}
    if any(layout.values.get(name) != value for name, value in shared.items()):
        return False
    if without_sizes(layout.values).keys() - shared.keys() - set(CHOSEN_SETTINGS):
        return False
    is_another = sizes_of(other.values) != sizes_of(layout.values)
    return is_another and other.gpus <= 2 * layout.gpus and other.values[PP] <= layout.values[PP]


def _fewest_gpus(bursts: list[ScreeningResult], rate: float) -> int:
    """Returns the index of the first layout that needs the fewest GPUs."""
    gpus = [burst["gpus"] * math.ceil(rate / (_SIDE_LOAD * burst["most_rate"] or 1e-9)) for burst in bursts]
    return gpus.index(min(gpus))


def _refusal(values: Values, fleet: SizedFleet) -> str | None:
    try:
        settings = fleet_settings(values, fleet, ReplicaCounts(1, 1))
        return engine_refusal(settings, SimBackend(settings))
    except InputError as error:
        return str(error)


def _fewest_decode_replicas(cell: Cell, prefill: int, guess: int, max_decode: int) -> int | None:
    """Sizes the decode side beside `prefill` replicas. Returns None if `max_decode` are too few."""

    def suffices(decode: int) -> bool:
        return cell.suffices(ReplicaCounts(prefill, decode))

    if max_decode <= 0 or not suffices(max_decode):
        return None
    return fewest(lambda decode: decode >= max_decode or suffices(decode), min(max_decode, max(1, guess))) or max_decode
