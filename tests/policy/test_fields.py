"""What policies read of a request is the same wherever they stand."""

import pytest

from testbed import simulate
from testbed.policy import RankedScheduler
from tests.helpers import FIXED

S = 1_000_000_000
EACH_SECOND = {"request_rate": 1, "burstiness": "inf", "num_prompts": 3, "input_len": 40, "output_len": 5, **FIXED}


@pytest.fixture
def spies():
    """A router and a scheduler that note what they read, as settings, and their notes."""
    routed, ranked = [], []

    def read(request):
        return request.arrival_ns, request.prompt_tokens, request.max_tokens, request.predicted_tokens

    class Router:
        def route(self, request, replicas):
            routed.append(read(request))
            return replicas[0]

    class Scheduler(RankedScheduler):
        def rank(self, request):
            ranked.append(read(request))
            return 0

    return {"router": Router, "scheduler": Scheduler}, routed, ranked


def test_a_router_sees_when_a_request_arrived(spies):
    policies, routed, ranked = spies
    simulate(replicas=2, prediction_error=0, **policies, **EACH_SECOND)
    assert routed == ranked == [(second * S, 40, 5, 5) for second in range(3)]


def test_both_sides_of_a_disaggregated_fleet_see_the_first_arrival(spies):
    policies, routed, ranked = spies
    simulate(prefill_replicas=1, decode_replicas=1, kv_link_gb_s=1, prediction_error=0, **policies, **EACH_SECOND)
    assert routed == [(second * S, 40, 5, 5) for second in (0, 0, 1, 1, 2, 2)]
    assert ranked == [(second * S, 40, tokens, tokens) for second in range(3) for tokens in (1, 5)]


def test_a_retry_arrives_anew_and_its_wait_for_a_replica_counts(spies):
    policies, routed, ranked = spies
    crash = {"fail_at": "20ms", "cold_start": "1s", "retries": 1, "retry_backoff": "480ms"}
    simulate(**crash, **policies, **EACH_SECOND | {"num_prompts": 1})
    assert routed == ranked == [(0, 40, 5, 5), (S // 2, 40, 5, 5)]


def test_an_idle_prefill_replica_reports_the_blocks_that_it_has_freed():
    usages = []

    class Router:
        def route(self, request, replicas):
            usages.append(replicas[0].kv_usage)
            return replicas[0]

    simulate(prefill_replicas=1, decode_replicas=1, router=Router, **EACH_SECOND)
    assert usages == [0] * 6
