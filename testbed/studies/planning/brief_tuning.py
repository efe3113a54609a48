"""Tunes one replica for a plan: briefly from the defaults, or more briefly from the settings of a like layout."""

import math
from typing import NamedTuple

from testbed.config.settings import Settings, parse_settings
from testbed.errors import InputError
from testbed.studies.planning.fleets import SizedFleet, with_tuned
from testbed.studies.planning.shared_prefixes import lead_in_of
from testbed.studies.search.journal import Journal
from testbed.studies.tuning.dimensions import BUDGET, CAP, SEQS
from testbed.studies.tuning.goal import Goal
from testbed.studies.tuning.jobs import ErrorSide
from testbed.studies.tuning.space import Space, Values, without_search
from testbed.studies.tuning.trial_search import TrialSearch
from testbed.studies.tuning.trials import Trial, TrialJob, try_settings
from testbed.studies.tuning.trimming import beats_defaults, settle
from testbed.workload.source import LoadSource

_BATCH = 3
_PRECISION = 0.06
# A fleet's own runs decide its size, so settings that are handed on need only a rough capacity.
_ROUGH_PRECISION = 0.12
# The values that a batch limit moves over: powers of two, and halfway between them. SGLang's budgets are whole pages.
_ROUND_VALUES = sorted({factor * 2**power for factor in (2, 3) for power in range(16)} | {1})
_MIN_BUDGET = 128
# A move is so many places among those. Under a limit on gaps, capacity is flat until a step is short enough.
_MOVES = (1, -1)
_MOVES_UNDER_GAP_LIMIT = (-1, 1, -2, -4, -6)
_MAX_MOVES = 4


class BriefTuning(NamedTuple):
    best: Trial
    # The defaults' trial, if the best beat it only by noise.
    equally_good_defaults: Trial | None
    requests_sent: int


def tune_briefly(values: Values, trials: int, requests: int, error_side: ErrorSide) -> BriefTuning:
    """Makes a short search from the defaults, with runs of `requests`."""
    space = Space(values, "plan")
    journal = Journal()
    template = TrialJob("sim", _cut(without_search(space.defaults), requests), requests, _PRECISION)
    template = template._replace(error_side=error_side, lead_in=lead_in_of(space.defaults))
    search = TrialSearch(space, Goal(), journal, template)
    search.try_defaults()
    if fails_on_bursts(search.defaults, space.defaults) and search.defaults["eligible"]:
        return BriefTuning(search.defaults, None, journal.requests)
    search.run(trials + space.num_extra_choices, _BATCH, in_turn=True)
    best = search.ranked[0]
    defaults = search.defaults
    if best is not defaults and "model_error" in best and best["state"] == "complete":
        # A gain that the model's error could explain is no reason to leave the defaults, even if it saves a replica.
        is_sure = beats_defaults(search, best) or not defaults["eligible"]
        return BriefTuning(settle(search, best) if is_sure else defaults, None, journal.requests)
    comparable = best is not defaults and best["state"] == defaults["state"] == "complete"
    if comparable and best["request_goodput"] < defaults["request_goodput"] * (1 + _PRECISION):
        return BriefTuning(best, defaults, journal.requests)
    return BriefTuning(best, None, journal.requests)


def fails_on_bursts(trial: Trial, settings: Settings) -> bool:
    """Whether one replica fails at any rate only because slowing a trace down does not break up its bursts."""
    return trial.get("even_idle") is False and LoadSource(settings).timed


def tune_from(values: Values, like: SizedFleet, requests: int, error_side: ErrorSide) -> BriefTuning:
    """Starts from a like fleet's settings and capacity, and moves a batch limit for as long as that gains."""
    settings = without_search(parse_settings("plan", values))
    journal = Journal()
    template = TrialJob("sim", _cut(settings, requests), like["tuning_requests"], _ROUGH_PRECISION)
    template = template._replace(
        error_side=error_side, min_model_len=_longest_request(settings, requests, like), lead_in=lead_in_of(settings)
    )

    def run(tuned: Values, guess: float, prunes: bool) -> Trial:
        trial: Trial = {"state": "failed", "values": tuned, "asked": tuned, "nearby": True, "eligible": True}
        try:
            job = template._replace(settings=with_tuned(template.settings, tuned), needs_launch_line=bool(tuned))
        except InputError:
            return trial
        (result,) = journal.run(try_settings, [job._replace(guess=guess, prunes=prunes)])
        return {**trial, **result}

    best = run(like["tuned"], like["rate_each"], prunes=False)
    tried = [best["values"]]
    for _ in range(_MAX_MOVES):
        if best["state"] != "complete":
            break
        for tuned in _neighbours(best):
            if tuned in tried:
                continue
            tried.append(tuned)
            trial = run(tuned, best["request_rate"] * (1 + _PRECISION), prunes=True)
            if trial["state"] == "complete":
                best = trial
                break
        else:
            break
    return BriefTuning(best, None, journal.requests)


def _cut(settings: Settings, requests: int) -> Settings:
    """Returns the settings with a trace cut to `requests`, or to twice as many if its runs leave out a warm-up."""
    if not settings.trace:
        return settings
    if not LoadSource(settings).timed:
        requests *= 2
    return settings.replace(num_prompts=min(settings.num_prompts or math.inf, requests))


def _longest_request(settings: Settings, requests: int, like: SizedFleet) -> int:
    """Returns the longest request that the like fleet takes, which no setting may turn away."""
    source = LoadSource(settings)
    workload = source.workload(None, settings.seed, None if source.trace else requests)
    return min(int((workload.input_tokens + workload.output_tokens).max()), like["max_model_len"])


def _neighbours(trial: Trial) -> list[Values]:
    """Returns a trial's values with one batch limit moved. Only those that were tuned before may move."""
    tuned = trial["values"]
    engine = trial["engine"]
    neighbours = []
    # Without chunks, a smaller budget could turn away a prompt that is too rare for a trial.
    if tuned.get(BUDGET) and engine["enable_chunked_prefill"]:
        moves = _MOVES_UNDER_GAP_LIMIT if limits_gaps(trial["binds"]) else _MOVES
        neighbours += [with_budget_moved(tuned, places) for places in moves]
    if tuned.get(SEQS) and (trial["peak_running"] or 0) >= tuned[SEQS]:
        neighbours += [tuned | {SEQS: min(_moved(tuned[SEQS], places), engine[BUDGET])} for places in _MOVES]
    return neighbours


def limits_gaps(limit: str) -> bool:
    """Whether the limit of this name is on the time between tokens."""
    return "_itl" in limit or "_tpot" in limit


def with_budget_moved(tuned: Values, places: int) -> Values:
    """Returns tuned values with the token budget so many round values higher, and the other limits within it."""
    budget = max(_MIN_BUDGET, _moved(tuned[BUDGET], places))
    within_budget = {name: min(tuned[name], budget) for name in (SEQS, CAP) if tuned.get(name)}
    return tuned | within_budget | {BUDGET: budget}


def _moved(value: int, places: int) -> int:
    """Returns the round value so many places above `value`, or below it."""
    if places > 0:
        onward = [each for each in _ROUND_VALUES if each > value]
    else:
        onward = [each for each in reversed(_ROUND_VALUES) if each < value]
    return [value, *onward][min(abs(places), len(onward))]
