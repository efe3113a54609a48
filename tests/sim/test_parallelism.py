"""Pipelines, ranks in lockstep and sliding windows, in cases that can be followed by hand."""

import testbed
from testbed.config.engine import KVGroups
from tests.helpers import engine_config, serve, times_ms, workload_of

MOE = {"model": "Qwen/Qwen3-30B-A3B-Instruct-2507", "replicas": 2, "request_rate": 8, "num_prompts": 30, "out": None}


def test_one_batch_leaves_bubbles_in_a_pipeline_and_a_second_fills_them():
    config = engine_config(pipeline_parallel_size=2, max_num_batched_tokens=8)
    assert times_ms(serve(workload_of([(0, 8, 4)]), config), "finish") == [40]
    assert times_ms(serve(workload_of([(0, 8, 4)] * 2), config), "finish") == [40, 45]


def test_chunks_of_one_prompt_follow_each_other_through_a_pipeline():
    config = engine_config(pipeline_parallel_size=2, max_num_batched_tokens=8)
    assert times_ms(serve(workload_of([(0, 32, 1)]), config), "first_token") == [25]


def test_ranks_that_share_experts_start_and_end_their_steps_together():
    def overlaps_out_of_step(run):
        steps = run.steps.assign(end_ns=run.steps.start_ns + run.steps.duration_ns)
        pairs = steps[steps.replica == 0].merge(steps[steps.replica == 1], how="cross")
        pairs = pairs.query("start_ns_x < end_ns_y and start_ns_y < end_ns_x")
        assert len(pairs)
        return len(pairs.query("start_ns_x != start_ns_y or end_ns_x != end_ns_y"))

    shared, apart = testbed.simulate(**MOE, enable_expert_parallel=True), testbed.simulate(**MOE)
    assert overlaps_out_of_step(shared) == 0 < overlaps_out_of_step(apart)
    assert shared.summary["num_blocks"] > 2 * apart.summary["num_blocks"]


def test_a_window_releases_the_blocks_behind_it():
    config = engine_config(kv_groups=KVGroups(1, 1, 32), max_num_batched_tokens=64)
    records = serve(workload_of([(0, 500, 300)]), config)
    assert records.steps["used_blocks"].max() == 800 // 16 + 3
