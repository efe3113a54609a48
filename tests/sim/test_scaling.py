"""A request costs the same work however deep its conversation or its queue. Work is counted in function calls."""

import cProfile
import pstats

import numpy as np
import pytest

from testbed.config.engine import KVGroups
from testbed.policy.plugins.built_in import BUILT_IN
from testbed.policy.request import Limits
from tests.helpers import MS, engine_config, serve, workload_of


def calls_per_request(workload, config, **settings):
    profile = cProfile.Profile()
    profile.runcall(serve, workload, config, **settings)
    return pstats.Stats(profile).total_calls / len(workload)


def conversation(turns):
    prompts = [16 * turn + 20 for turn in range(turns)]
    return workload_of(
        [(0, prompt, 1) for prompt in prompts],
        prefixes=[[(prompt + 1, "chat")] for prompt in prompts],
        pause_ns=[-1] + [0] * (turns - 1),
    )


@pytest.mark.parametrize(
    ("groups", "settings"),
    [
        *((KVGroups(), {"eviction": name}) for name in BUILT_IN["eviction"]),
        (KVGroups(), {"replicas": 2, "router": "prefix-aware"}),
        (KVGroups(1, 1, 32), {}),
    ],
)
def test_a_turn_costs_no_more_in_a_longer_conversation(groups, settings):
    config = engine_config(max_model_len=4096, block_size=16, kv_groups=groups)
    shallow, deep = (calls_per_request(conversation(turns), config, **settings) for turns in (60, 180))
    assert deep < 1.2 * shallow


def burst(requests):
    """Each is of another tenant, and all but the first few miss their TTFT limit."""
    return workload_of(
        [(0, 20 + index % 7, 1) for index in range(requests)],
        tenant=np.arange(requests),
        tenant_names=tuple(map(str, range(requests))),
        limits=(Limits(ttft_ns=10 * MS),) * requests,
    )


@pytest.mark.parametrize("scheduler", ["triage", "fair", "deadline", "sjf", "longest-prefix"])
def test_a_request_costs_no_more_in_a_deeper_queue(scheduler):
    settings = {"scheduler": scheduler}
    if scheduler == "longest-prefix":
        settings["policy_param"] = {"scheduler.window": 8}
    config = engine_config(max_num_seqs=1)
    shallow, deep = (calls_per_request(burst(requests), config, **settings) for requests in (100, 400))
    assert deep < 1.2 * shallow
