"""The advised kind of fleet under tighter or looser limits."""

from collections.abc import Iterable
from dataclasses import replace

from testbed.config.fields import listed
from testbed.config.settings import parse_settings
from testbed.config.slo import parse_all_slos
from testbed.studies.planning import sizing
from testbed.studies.planning.candidates import Candidate
from testbed.studies.planning.fleets import SizingFailure, unchecked
from testbed.studies.search.journal import Journal
from testbed.studies.tuning.space import Values


def fleet_for_scaled_slos(best: Candidate, factor: float, journal: Journal, rate: float) -> Candidate:
    """Sizes the same layout on short runs, with every limit times `factor`. A combined fleet is tuned again."""
    layout = replace(best.layout, values=with_scaled_slos(best.layout.values, factor))
    same = replace(best, layout=layout, sizing=unchecked(best.fleet))
    is_tighter = factor < 1
    if is_tighter and _whole_trace_meets(best, factor):
        return same
    if best.fleet["prefill"]:
        return _resized(same, is_tighter, journal, rate)

    job = same.job(rate)._replace(needs_whole_trace=True)
    if best.fleet.get("stretch") and not is_tighter:
        # Only a smaller fleet would be news, and each size that holds costs a run of the whole trace.
        if best.fleet["replicas"] == 1:
            return same
        job = job._replace(max_engines=best.fleet["replicas"] - 1)
    (result,) = journal.run(sizing.size_combined, [job])
    sized = replace(same, sizing=result)
    # Chance must not make tighter limits the cheaper, or looser ones the dearer.
    if not is_tighter and not (sized.has_fleet and sized.cost < same.cost):
        return same
    if is_tighter and sized.has_fleet and sized.cost < same.cost:
        return replace(same, sizing=same.fleet | {"tuned": sized.fleet["tuned"]})
    return sized


def _whole_trace_meets(best: Candidate, factor: float) -> bool:
    """Whether the run of a long trace that confirmed a fleet was within every limit times `factor`."""
    if not (best.fleet.get("stretch") and best.is_confirmed):
        return False
    return all((verdict["value_ms"] or 0) <= factor * verdict["limit_ms"] for verdict in best.fleet["summary"]["slos"])


def with_scaled_slos(values: Values, factor: float) -> Values:
    """Scales the limits of `--slo` and those of each `--tenant`."""

    def scaled(texts: Iterable[str]) -> list[str]:
        return [str(replace(slo, limit_ns=round(factor * slo.limit_ns))) for slo in parse_all_slos(texts)]

    settings = parse_settings("plan", values)
    values = values | {"slo": scaled(settings.slo)}
    if settings.tenant:
        values["tenant"] = [tenant | {"slo": scaled(listed(tenant.get("slo")))} for tenant in settings.tenant]
    return values


def _resized(same: Candidate, is_tighter: bool, journal: Journal, rate: float) -> Candidate:
    (result,) = journal.run(sizing.grow if is_tighter else sizing.trim, [same.job(rate)])
    if result["replicas"] is None:
        return replace(same, sizing=SizingFailure(reason="No size of it holds with the advised settings.", sent=0))
    return replace(same, sizing=same.fleet | {"replicas": result["replicas"], "prefill": result["prefill"] or 0})
