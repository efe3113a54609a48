"""Which of a plan's fleets is advised, and in which order the others are shown."""

from collections.abc import Iterable

from testbed.studies.planning.candidates import Candidate

# Fleets that cost up to this many times the cheapest are of about one price.
PRICE_TIE = 1.03
# Short runs cannot tell capacities apart that are within this factor.
CAPACITY_NOISE = 1.02
_MAX_FLEETS_SHOWN = 6


def usable(candidates: Iterable[Candidate], unaltered_only: bool = False) -> list[Candidate]:
    """Returns the candidates with a fleet, the cheapest first."""
    fleets = [each for each in candidates if each.is_usable and not (unaltered_only and each.layout.alters_output)]
    return sorted(fleets, key=Candidate.sort_key)


def cheapest_alike(fleets: list[Candidate]) -> list[Candidate]:
    """Returns the fleets of about the lowest price."""
    lowest = min((fleet.cost for fleet in fleets), default=0)
    return [fleet for fleet in fleets if fleet.cost <= PRICE_TIE * lowest]


def roomiest(alike: list[Candidate]) -> Candidate:
    """Returns the fleet with the most headroom. Within noise of that, the cheapest and simplest comes first."""
    if len(alike) == 1:
        return alike[0]
    most = max(each.fleet["capacity_factor"] for each in alike)
    near = [each for each in alike if each.fleet["capacity_factor"] * CAPACITY_NOISE >= most]
    return min(near, key=Candidate.sort_key)


def shown(fleets: list[Candidate], advised: Candidate, unaltered: Candidate | None) -> list[Candidate]:
    """Returns the advised fleet, and then the cheapest others. The best with unaltered output is always among them."""
    others = [fleet for fleet in fleets if fleet is not advised]
    first = others[: _MAX_FLEETS_SHOWN - 1]
    return [advised, *(fleet for fleet in others if fleet in first or fleet is unaltered)]
