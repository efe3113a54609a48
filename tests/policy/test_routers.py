import numpy as np
import pytest

from testbed import simulate
from testbed.policy import ReplicaView, Request
from testbed.policy.core.scheduler import Scheduler
from testbed.policy.kv_cache.keys import PrefixKeys
from testbed.policy.routers.least_loaded import LeastLoaded
from tests.helpers import engine_config, policies_named, reference_data, serve, workload_of

UNEVEN = workload_of([(0, 8, 50), (1, 8, 2), (2, 8, 50), (40, 8, 2)])


def view(running, waiting, usage):
    made = ReplicaView(0, engine_config())
    made.report(running, waiting, usage)
    return made


@pytest.mark.parametrize(
    ("score", "rival", "wins"),
    [("kv", (2, 2, 0.5), True), ("kv", (2, 2, 0.6), False), ("queue", (2, 1, 0), False), ("queue", (0, 1, 1), True)],
)
def test_least_loaded_has_both_of_vllms_scores(score, rival, wins):
    views = [view(5, 0, 0.1), view(*rival)]
    assert LeastLoaded(score).route(None, views) is views[wins]


@pytest.mark.parametrize(("router", "replicas"), [("least-loaded", [0, 1, 2, 1]), ("round-robin", [0, 1, 2, 0])])
def test_only_least_loaded_finds_the_idle_replica(router, replicas):
    assert serve(UNEVEN, engine_config(), replicas=3, router=router).requests["replica"].tolist() == replicas


@pytest.mark.parametrize(("delay", "replicas"), [("1ms", [0, 1, 2, 1]), ("2ms", [0, 0, 1, 2]), ("1s", [0, 0, 0, 0])])
def test_routers_see_old_state(delay, replicas):
    assert serve(UNEVEN, engine_config(), replicas=3, router_delay=delay).requests["replica"].tolist() == replicas


def test_two_choices_avoid_the_herd_that_stale_state_causes():
    load = {"replicas": 16, "request_rate": 400, "num_prompts": 2000, "router_delay": "1s", "out": None}
    herd, two = simulate(**load, router=["least-loaded", "power-of-two"])
    assert two.summary["p99_ttft_ms"] < herd.summary["p99_ttft_ms"] / 5


def test_a_session_stays_on_its_replica_and_so_hits_its_history():
    load = {"replicas": 4, "request_rate": 20, "num_prompts": 400, "turns": 5, "think_time": "0s-2s", "out": None}
    scattered, sticky = simulate(**load, router=["round-robin", "session"])
    assert (sticky.requests.groupby("session").replica.nunique() == 1).all()
    assert sticky.requests.replica.nunique() == 4
    assert sticky.summary["cached_tokens"] > 2 * scattered.summary["cached_tokens"]
    assert "has none" in simulate(replicas=2, router="session", num_prompts=5, out=None).summary["warnings"][0]


def test_prefix_aware_follows_the_cache_until_the_load_outweighs_it():
    workload = workload_of([(0, 600, 50)] * 12, prefixes=[[(512, 0)]] * 12)
    records = serve(workload, engine_config(), replicas=3, router="prefix-aware", policy_param="router.load_tokens=100")
    assert records.requests["replica"].tolist()[:8] == [0] * 6 + [1, 1]
    assert np.bincount(records.requests["replica"]).tolist() == [6, 6]


def test_prefix_backlog_weighs_what_waits_by_its_tokens():
    workload, config = workload_of([(0, 900, 1), *[(0, 30, 1)] * 3]), engine_config(max_num_batched_tokens=16)
    by_tokens, by_count = (
        serve(workload, config, replicas=2, router="prefix-backlog", policy_param={"router.backlog_weight": weight})
        for weight in (1, 0)
    )
    assert (by_tokens.requests["replica"].tolist(), by_count.requests["replica"].tolist()) == (
        [0, 1, 1, 1],
        [0, 1, 0, 1],
    )


def test_a_replica_reports_the_prompt_tokens_that_it_has_yet_to_compute():
    config = engine_config(max_num_batched_tokens=100)
    scheduler = Scheduler(config, policies_named(config))
    scheduler.add(Request(0, 250, 5, PrefixKeys([(64, "system")])), 0)
    assert scheduler.backlog == 250
    scheduler.schedule(0)
    assert scheduler.backlog == 150
    scheduler.add(second := Request(1, 90, 5, PrefixKeys([(64, "system")])), 0)
    assert scheduler.backlog == 150 + 90 - 64
    scheduler.abort(second, 0)
    assert scheduler.backlog == 150
    sibling = Request(2, 250, 5)
    sibling.fork_of = next(iter(scheduler.running))
    scheduler.add(sibling, 0)
    assert scheduler.backlog == 150 + 1


class LeastBacklog:
    def route(self, request, replicas):
        return min(replicas, key=lambda view: view.backlog)


@pytest.mark.parametrize("router", ["prefix-backlog", LeastBacklog])
def test_the_router_hears_of_a_long_prompts_progress(router):
    # At 500 ms the first has about 100 tokens left, and the second about 300.
    workload, config = workload_of([(0, 900, 1), (450, 400, 1), (500, 30, 1)]), engine_config(max_num_batched_tokens=16)
    assert serve(workload, config, replicas=2, router=router).requests["replica"].tolist() == [0, 1, 0]


@pytest.mark.parametrize(("router", "returns"), [("prefix-aware", False), ("prefix-backlog", True)])
def test_only_prefix_backlog_remembers_more_than_a_pool(router, returns):
    names = [name for first in range(0, 8, 2) for name in (first, first + 1)]
    rows = [(100 * (name // 2), 65, 1) for name in names]
    workload = workload_of([*rows, (1000, 65, 1)], prefixes=[[(64, name)] for name in (*names, 1)])
    replicas = serve(workload, engine_config(num_blocks=8, max_model_len=96), replicas=2, router=router).requests[
        "replica"
    ]
    assert (replicas[-1] == replicas[1]) == returns


def test_prefix_aware_on_the_mooncake_trace():
    trace = reference_data("traces/mooncake_conversation_trace.jsonl")
    blind, aware = (
        run.summary for run in simulate(trace=trace, replicas=8, router=["round-robin", "prefix-aware"], out=None)
    )
    assert aware["cached_tokens"] >= 1.5 * blind["cached_tokens"]
    assert aware["mean_ttft_ms"] < blind["mean_ttft_ms"]
    assert aware["p90_ttft_ms"] < blind["p90_ttft_ms"]
    # The p99 is set by a few very long prompts, and moves by several percent with any change in step times.
    _, high_ms = blind["intervals"]["p99_ttft_ms"]
    assert aware["p99_ttft_ms"] <= high_ms
