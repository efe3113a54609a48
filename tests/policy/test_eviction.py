"""Eviction policies, with requests run one at a time through a small pool."""

import random
from functools import cache
from itertools import combinations

import pytest

from testbed import simulate
from testbed.policy import RankedEviction
from testbed.policy.core.output import ModelRunnerOutput
from testbed.policy.core.scheduler import Scheduler
from testbed.policy.kv_cache.keys import PrefixKeys
from testbed.policy.plugins.built_in import BUILT_IN
from testbed.policy.plugins.registry import Policies
from testbed.policy.request import Request
from tests.helpers import engine_config, policies_named, reference_data, serve, workload_of


def hits(names, eviction, cached_prompts):
    """Each name is a prompt of one block, and a token more. The pool keeps that many of them."""
    workload = workload_of([(0, 17, 1)] * len(names), prefixes=[[(16, name)] for name in names])
    config = engine_config(num_blocks=cached_prompts + 1, max_model_len=32)
    return (serve(workload, config, concurrency=1, eviction=eviction).requests["cached_tokens"] > 0).tolist()


@pytest.mark.parametrize(("eviction", "survives"), [("lru", False), ("lfu", True), ("s3-fifo", True), ("oracle", True)])
def test_a_popular_prompt_and_a_scan(eviction, survives):
    assert hits(["hot"] * 3 + list(range(30)) + ["hot"], eviction, 10)[-1] == survives


def test_s3_fifo_forgets_old_popularity_and_lfu_does_not():
    names = [name for name in range(8) for _ in range(10)] + list(range(100, 106)) * 20
    assert all(hits(names, "s3-fifo", 8)[-12:])
    assert not any(hits(names, "lfu", 8)[-12:])


def test_a_prompt_that_came_back_too_late_outstays_lru_the_next_time_but_not_for_ever():
    def third_is_hit(eviction, gap):
        return hits(["chat", *range(15), "chat", *range(100, 100 + gap), "chat"], eviction, 10)[-1]

    assert [third_is_hit("lru", 20), third_is_hit("proven", 20), third_is_hit("proven", 50)] == [False, True, False]


def test_proven_forgets_evicted_keys():
    assert not hits(["chat", *range(90), "chat", *range(100, 120), "chat"], "proven", 10)[-1]


def random_tree(rng, count, depth):
    """Prompts as paths of blocks, each with one token more."""
    return [tuple(rng.randrange(2) for _ in range(rng.randint(1, depth))) for _ in range(count)]


def tree_workload(paths):
    prefixes = [[(16 * end, path[:end]) for end in range(1, len(path) + 1)] for path in paths]
    return workload_of([(0, 16 * len(path) + 1, 1) for path in paths], prefixes=prefixes)


@pytest.mark.parametrize("seed", range(25))
def test_the_oracle_equals_an_exhaustive_search(seed):
    paths, room = random_tree(random.Random(seed), 12, 3), 4

    @cache
    def best(index, kept):
        if index == len(paths):
            return 0
        needed = [paths[index][:end] for end in range(1, len(paths[index]) + 1)]
        hit = next((at for at, block in enumerate(needed) if block not in kept), len(needed))
        others = kept.difference(needed)
        choices = combinations(others, min(len(others), room - len(needed)))
        return hit + max(best(index + 1, frozenset((*needed, *choice))) for choice in choices)

    config = engine_config(num_blocks=room + 1, max_model_len=64)
    records = serve(tree_workload(paths), config, concurrency=1, eviction="oracle")
    assert records.requests["cached_tokens"].sum() == 16 * best(0, frozenset())


def test_the_oracle_keeps_the_part_of_a_run_that_is_needed_first():
    rows = [(0, 65, 1), (0, 17, 1), (0, 49, 1), (0, 17, 1), (0, 17, 1), (0, 65, 1)]
    prefixes = [[(64, "long")], [(16, "b")], [], [(16, "long")], [(16, "b")], [(64, "long")]]
    config = engine_config(num_blocks=6, max_model_len=96)
    records = serve(workload_of(rows, prefixes=prefixes), config, concurrency=1, eviction="oracle")
    assert records.requests["cached_tokens"].tolist() == [0, 0, 0, 16, 16, 16]


class RootsFirst(RankedEviction):
    def rank(self, run):
        return run.start


@pytest.mark.parametrize("eviction", [*BUILT_IN["eviction"], RootsFirst])
@pytest.mark.parametrize("seed", range(8))
def test_no_block_is_left_behind_an_evicted_parent(eviction, seed):
    rng = random.Random(seed)
    workload = tree_workload(random_tree(rng, 120, 5))
    config = engine_config(num_blocks=16, max_model_len=96, max_num_seqs=3, max_num_batched_tokens=40)
    is_custom = isinstance(eviction, type)
    policies = (
        Policies(eviction=eviction())
        if is_custom
        else policies_named(config, future=workload.future(True), eviction=eviction)
    )
    scheduler = Scheduler(config, policies)
    for index in range(len(workload)):
        scheduler.add(
            Request(index, workload.input_tokens.item(index), rng.randint(1, 9), PrefixKeys(workload.prefix(index))), 0
        )
    while plan := scheduler.next_plan(0):
        scheduler.update_from_output(plan, ModelRunnerOutput(), 0)
        cached = {key for key in scheduler.pool._index if isinstance(key, tuple)}
        assert all(len(key) == 1 or key[:-1] in cached for key in cached)
    assert not scheduler.has_work


def test_nothing_beats_the_oracle_on_the_mooncake_trace():
    trace = reference_data("traces/mooncake_conversation_trace.jsonl")
    load = {"trace": trace, "num_prompts": 1200, "request_rate": "inf", "max_concurrency": 1, "out": None}
    runs = simulate(**load, eviction=list(BUILT_IN["eviction"]))
    *others, oracle = (run.summary["cached_tokens"] for run in runs)
    assert oracle > max(others) > 0
