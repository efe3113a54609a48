"""Says why a simulation does not match the metrics, and what may be behind that."""

import re
from collections.abc import Iterable
from pathlib import PurePath

from testbed.config.settings import Settings
from testbed.results.report.text import number
from testbed.studies.advising.calibration import Calibration
from testbed.studies.advising.comparison import worst_of_each
from testbed.studies.advising.contradictions import contradictions
from testbed.studies.advising.period import Period
from testbed.studies.advising.summary import TITLES

# With fewer, chance alone moves a mean latency by more than a wrong deployment would.
MIN_REQUESTS = 30
_MAX_LOST_SHARE = 0.02
_OTHER_FLAGS = "The server runs with other flags than --deployment has."
_CAUSES_BY_FIGURE = {
    ("kv_usage", "preemptions_per_request"): "The KV pool holds more or less than simulated: check --kv-cache-dtype.",
    ("mean_handover_ms",): (
        "KV moves at another speed than simulated: give --network-gb-s or --kv-link-gb-s. Or the proxy asks both sides "
        "at once, which is not simulated."
    ),
    ("hit_rate",): "Prefixes are shared or routed otherwise than assumed: check prefix caching and --router.",
    ("mean_queue_ms", "running", "mean_ttft_ms", "ttft_share", "prefill_ttft_share", "mean_e2el_ms", "e2e_share"): (
        "The load came in bursts or changed within the period: give --burstiness, or watch a steadier period."
    ),
    ("mean_itl_ms", "mean_tpot_ms", "itl_share", "tpot_share", "mean_prefill_ms"): (
        "Steps hold other work than simulated: check --max-num-batched-tokens, speculation, adapters and images."
    ),
}
# What differs, and its likely causes.
Mismatch = tuple[list[str], list[str]]


def unusable(period: Period, settings: Settings) -> Mismatch | None:
    """Returns what rules these metrics out before anything is simulated."""
    if period.model_name and not _is_named(period.model_name, _served_names(settings)):
        difference = f"The metrics are of {period.model_name}, and the deployment serves {settings.model}."
        return [difference], [
            "The metrics are another server's.",
            f"If it is the same model, say so with --metrics-model {period.model_name}.",
        ]
    if found := contradictions(period, settings):
        mends = [mend for _, mend in found]
        return [difference for difference, _ in found], [*mends, "The metrics are another server's."]
    if period.rate_is_lower_bound:
        difference = "A server restarted at an unknown time between its pages, so the rate is unknown."
        return [difference], ["Save two new pages, or give the later one alone, with its uptime as --duration."]
    if period.requests < MIN_REQUESTS:
        difference = f"Only {period.requests} requests ended in the period, and a comparison needs {MIN_REQUESTS}."
        return [difference], ["The period is too short or too quiet. Watch a longer or a busier one."]
    if not {"mean_ttft_ms", "mean_e2el_ms"} <= period.figures.keys():
        return ["The metrics lack the histogram of TTFT or of e2e latency."], ["The export left those series out."]
    if settings.prefill_replicas and not {"mean_prefill_ms", "mean_handover_ms"} <= period.figures.keys():
        return ["The metrics lack a side's histogram of queue or prefill time."], ["The export left those series out."]
    return None


def mismatch_of(calibration: Calibration, period: Period) -> Mismatch | None:
    """Returns what still differs after the fit, if anything does."""
    differences = []
    causes = []
    config = calibration.cost_model().backend()
    places = config.config.max_num_seqs * config.pools[-1].settings.replicas
    if period.figures.get("running", 0) > places:
        differences.append(f"{number(period.figures['running'])} requests ran at once, and the flags allow {places}.")
    if calibration.simulated("lost_share") > _MAX_LOST_SHARE:
        differences.append("The deployment turns away requests as long as those that were served.")
    for name, factor in calibration.implausible.items():
        hardware = calibration.adjustable.hardware
        differences.append(f"To match, {TITLES[name]} would have to be {factor:.2g} times that of {hardware}.")
        causes.append("The server has another GPU, parallel size, weight format or model than the deployment says.")
        if factor > 1:
            causes.append("The GPU is shared or throttled, or the host's CPU holds it up.")
    for figure in worst_of_each(calibration.figures):
        if (figure.miss or 0) > 1:
            differences.append(f"{figure.title}: observed {figure.observed:.4g}, simulated {figure.simulated:.4g}.")
            causes += [cause for keys, cause in _CAUSES_BY_FIGURE.items() if figure.key in keys]
    if not differences:
        return None
    return differences, list(dict.fromkeys([*causes, _OTHER_FLAGS]))


def _served_names(settings: Settings) -> list[str]:
    """Returns the names under which the deployment may serve its model."""
    names = [settings.model]
    flag = ""
    for word in settings.extra_args:
        if word.startswith("-"):
            flag, _, word = word.partition("=")
        if flag.replace("_", "-") == "--served-model-name" and word:
            names.append(word)
    return names


def _is_named(observed: str, names: Iterable[str]) -> bool:
    """Whether one name holds the other, as a hub id does a catalog name, or a cache's folder a hub id."""
    return any(_last_part(observed) in _plain(name) or _last_part(name) in _plain(observed) for name in names)


def _last_part(name: str) -> str:
    return _plain(PurePath(name.removesuffix("config.json")).name)


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
