"""Step 2 of tuning: puts each changed setting back to its default in turn, to see which changes matter."""

from typing import NamedTuple

from testbed.studies.tuning.trial_search import TrialSearch
from testbed.studies.tuning.trials import Trial

# A setting that gains less than this share goes back to its default.
_MIN_IMPORTANCE = 0.003


class TrimmedTrial(NamedTuple):
    trial: Trial
    # For each setting that stays changed, the share of the result that it is worth. The largest comes first.
    importance: dict[str, float]


def trim(search: TrialSearch, best: Trial) -> TrimmedTrial:
    """Returns the best trial without those of its changes that do nothing."""
    defaults = search.defaults["asked"]
    changed = [
        name for name, value in best["asked"].items() if name in best["values"] and defaults.get(name, value) != value
    ]
    if not (changed and search.goal.is_capacity):
        return TrimmedTrial(best, {})

    # The best is run again beside them, since where a search starts moves its answer a little.
    proposals = [best["asked"] | {name: defaults[name]} for name in changed]
    rerun, *reverted = search.evaluate([best["asked"], *proposals], prunes=False)
    if rerun["state"] == "complete":
        best = rerun
    importance = {name: _share_lost(search, best, trial) for name, trial in zip(changed, reverted, strict=True)}

    unimportant = [
        name for name in changed if importance[name] < _MIN_IMPORTANCE and search.space.allows(name, defaults[name])
    ]
    simpler = _revert_together(search, best, unimportant)
    if simpler:
        best = simpler
        for name in unimportant:
            del importance[name]
    return TrimmedTrial(best, dict(sorted(importance.items(), key=lambda item: -item[1])))


def _share_lost(search: TrialSearch, best: Trial, reverted: Trial) -> float:
    if reverted["state"] != "complete":
        return 1.0
    return max(0.0, 1 - search.goal.goodput_per_unit(reverted) / search.goal.goodput_per_unit(best))


def _revert_together(search: TrialSearch, best: Trial, names: list[str]) -> Trial | None:
    """Returns `best` with all these settings at their defaults, or None if there are none or that loses too much."""
    if not names:
        return None
    defaults = search.defaults
    (trial,) = search.evaluate([best["asked"] | {name: defaults["asked"][name] for name in names}], prunes=False)
    min_goodput = search.goal.goodput_per_unit(best) * (1 - _MIN_IMPORTANCE)
    if trial["state"] != "complete" or search.goal.goodput_per_unit(trial) < min_goodput:
        return None
    if trial["values"] == defaults["values"]:
        return defaults
    return trial
