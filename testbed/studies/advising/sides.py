"""Searches a disaggregated fleet: the settings of each side, and how its GPUs are split between the two."""

import math
from collections.abc import Iterator
from pathlib import Path

from testbed.config.settings import Settings
from testbed.json_types import Json
from testbed.studies.advising.changes import PRECISION, TRIAL_REQUESTS, ChangeSearch, other_choices
from testbed.studies.backends.simulated import SimBackend, SimPool
from testbed.studies.runs import Reporter
from testbed.studies.search.journal import Journal
from testbed.studies.tuning.dimensions import BUDGET, DEFAULT_SEARCH, SEQS
from testbed.studies.tuning.jobs import ErrorSide
from testbed.studies.tuning.space import without_search
from testbed.studies.tuning.summary import Gain, TuningSummary
from testbed.studies.tuning.trials import TrialJob, try_settings

_MAX_ROUNDS = 4
_MAX_SIZING_ROUNDS = 10
# A step of the search must multiply the capacity by this, which is twice a trial's precision.
_MIN_STEP = 1 + 2 * PRECISION
_MAX_GROWTH_A_ROUND = 1.5
_BUDGETS = {"prefill": (8192, 16384), "decode": (8192,)}
_USUAL_SEQS = 256
# The metrics of a disaggregated fleet cannot tell what a change to these would do.
_KEPT = ("router", "enable_prefix_caching")


class SideSearch(ChangeSearch):
    """Takes the best single step until none gains. A fleet is each side's number of replicas and its config."""

    def __init__(
        self, settings: Settings, journal: Journal, folder: Path, report: Reporter | None, has_assumed_prefix: bool
    ) -> None:
        super().__init__(settings, journal, folder, report, has_assumed_prefix)
        self._pools = SimBackend(settings).pools
        self._running: Json = {}
        for pool in self._pools:
            # A limit that a side leaves open would otherwise be advised as the other side has it.
            limits = {name: getattr(pool.resolved_replica.config, name) for name in DEFAULT_SEARCH}
            self._running[_config_key(pool)] = (getattr(settings, _config_key(pool)) or {}) | limits
            self._running[_count_key(pool)] = pool.settings.replicas

    def best_settings(self) -> TuningSummary:
        """Returns the best fleet on no more GPUs than run now, or the running one if its gain may be none."""
        fleet = self._running
        (rate,) = self._capacities([fleet])
        for done in range(_MAX_ROUNDS):
            if self._report:
                self._report("Trials", done, _MAX_ROUNDS)
            step = self._best_step([*self._other_configs(fleet), *self._other_splits(fleet)], rate)
            if step is None:
                break
            fleet, rate = step

        running = self._confirm(self._running)
        best = running if fleet is self._running else self._confirm(fleet)
        gain = best["gain"] if best is running else _gain(best, running)
        if best is not running and (not best["feasible"] or (gain and gain["within_noise"])):
            fleet = self._running
            best = running
            gain = running["gain"]
        before, after = self._differences(fleet)
        baseline = running["baseline"] | {"values": before}
        return best | {"values": after, "baseline": baseline, "gain": gain}

    def resized(self, best: TuningSummary, rate: float, at_most: float = math.inf) -> TuningSummary | None:
        """Adds replicas to the side that gains most from them, until `rate` is safe. No smaller fleet is tried."""
        if at_most < math.inf:
            return None
        fleet = self._fleet_of(best)
        (capacity,) = self._capacities([fleet])
        for _ in range(_MAX_SIZING_ROUNDS if capacity else 0):
            factor = min(_MAX_GROWTH_A_ROUND, _MIN_STEP * rate / capacity)
            prefill, decode = ({_count_key(pool): _grown(pool, fleet, factor)} for pool in self._pools)
            # A limit that held nothing back before may do so now, and lifting it takes no GPU.
            step = self._best_step(list(self._other_configs(fleet)), capacity)
            step = step or self._best_step([fleet | prefill, fleet | decode], capacity)
            step = step or self._best_step([fleet | prefill | decode], capacity)
            if step is None:
                return None
            fleet, capacity = step
            if capacity >= rate and ((answer := self._confirm(fleet))["request_rate"] or 0) >= rate:
                return answer
        return None

    def changes_in(self, resized: TuningSummary) -> Json:
        before, after = self._differences(self._fleet_of(resized))
        return {name: {"from": before[name], "to": after[name]} for name in after}

    def _fleet_of(self, answer: TuningSummary) -> Json:
        config = {"decode_replicas": 1} | (answer["config"] or {})
        return {name: config[name] for name in self._running}

    def _best_step(self, steps: list[Json], capacity: float) -> tuple[Json, float] | None:
        """Returns the fleet that serves most and its capacity, if that is clearly above `capacity`."""
        rates = self._capacities(steps, to_beat=_MIN_STEP * capacity)
        if max(rates, default=0) <= _MIN_STEP * capacity:
            return None
        # Of those that are as good, the first changes least.
        return next((step, rate) for step, rate in zip(steps, rates, strict=True) if rate * _MIN_STEP >= max(rates))

    def _values(self) -> Json:
        # An advised config leaves out a count of 1, which the running fleet's must not replace.
        return {name: value for name, value in super()._values().items() if name != "decode_replicas"}

    def _confirm(self, fleet: Json) -> TuningSummary:
        return self._tune(self._values() | fleet | {"trials": 1})

    def _capacities(self, fleets: list[Json], to_beat: float = 0) -> list[float]:
        """Returns each fleet's capacity under the model's error, or 0 if it has none or it is below `to_beat`."""
        settings = without_search(self._settings)
        job = TrialJob("sim", settings, settings.num_prompts or TRIAL_REQUESTS, PRECISION, guess=to_beat or None)
        job = job._replace(prunes=bool(to_beat), error_side=ErrorSide(self._settings.model_error))
        results = self._journal.run(try_settings, [job._replace(settings=settings.replace(**one)) for one in fleets])
        self.num_trials += len(fleets)
        return [result["request_rate"] if result["state"] == "complete" else 0 for result in results]

    def _other_configs(self, fleet: Json) -> Iterator[Json]:
        """Yields each usual mend of a side by itself, and then all at once, since one limit may hide another."""
        for pool in self._pools:
            config = fleet[_config_key(pool)]
            choices = other_choices(pool.settings, pool.resolved_replica)
            mends = [(name, values[-1]) for name, values in choices.items() if name not in _KEPT]
            mends += [(BUDGET, budget) for budget in _BUDGETS[pool.role] if budget > config[BUDGET]]
            mends.append((SEQS, min(config[BUDGET], max(_USUAL_SEQS, config[SEQS]))))
            changes = [{name: value} for name, value in mends if config.get(name) != value]
            if len(changes) > 1:
                changes.append(dict(mends))
            yield from (fleet | {_config_key(pool): config | change} for change in changes)

    def _other_splits(self, fleet: Json) -> Iterator[Json]:
        """Yields fleets in which one side has given the other the fewest GPUs that it can use, or a quarter of its."""
        for giver, taker in (self._pools, self._pools[::-1]):
            # Fewer prefill replicas cache less, which costs one system prompt nothing and real prefixes more.
            if giver.role == "prefill" and self._has_assumed_prefix:
                continue
            engines = fleet[_count_key(giver)] // _ranks(giver)
            fewest = math.ceil(_engine_gpus(taker) / _engine_gpus(giver))
            for given in sorted({fewest, max(fewest, engines // 4)}):
                taken = given * _engine_gpus(giver) // _engine_gpus(taker)
                if given < engines:
                    yield fleet | {
                        _count_key(giver): (engines - given) * _ranks(giver),
                        _count_key(taker): fleet[_count_key(taker)] + taken * _ranks(taker),
                    }

    def _differences(self, fleet: Json) -> tuple[Json, Json]:
        """Returns what runs now and what `fleet` has: the counts, and the keys of each config that differ."""
        before = dict(self._running)
        after = dict(fleet)
        for pool in self._pools:
            key = _config_key(pool)
            # An advised config may hold its values as text.
            after[key] = {
                name: to for name, to in fleet[key].items() if str(to).lower() != str(before[key].get(name)).lower()
            }
            before[key] = {name: before[key].get(name, getattr(pool.settings, name)) for name in after[key]}
        return before, after


def _gain(best: TuningSummary, running: TuningSummary) -> Gain | None:
    """Returns the gain in goodput. The model may err on one side alone, so none of its error is taken to cancel."""
    if not (best["request_goodput"] and running["request_goodput"] and best["capacity"] and best["request_rate"]):
        return None
    ratio = best["request_goodput"] / running["request_goodput"]
    doubt = best["capacity"]["rate"] / best["request_rate"]
    low = ratio / doubt - 1
    high = ratio * doubt - 1
    return {"share": ratio - 1, "low": low, "high": high, "within_noise": low <= 0, "range": [low, high]}


def _config_key(pool: SimPool) -> str:
    return f"{pool.role}_config"


def _count_key(pool: SimPool) -> str:
    return f"{pool.role}_replicas"


def _ranks(pool: SimPool) -> int:
    """Returns the replicas of one engine. Ranks that share experts come and go together."""
    return pool.resolved_replica.lockstep


def _engine_gpus(pool: SimPool) -> int:
    return _ranks(pool) * pool.gpus_per_replica


def _grown(pool: SimPool, fleet: Json, factor: float) -> int:
    engines = fleet[_count_key(pool)] // _ranks(pool)
    # A smaller step could not be told from chance.
    return _ranks(pool) * math.ceil(engines * max(factor, _MIN_STEP**2))
