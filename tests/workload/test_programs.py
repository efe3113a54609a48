"""Programs as graphs of calls: when each is due, what it shares, and what the flags draw."""

import numpy as np
import pytest

import testbed
from testbed import InputError, simulate
from testbed.config.settings import Settings
from testbed.policy import RankedScheduler
from testbed.policy.kv_cache.keys import PrefixKeys
from testbed.policy.request import FinishReason, Request
from testbed.workload.dependencies import Dependencies
from testbed.workload.description import describe_workload
from testbed.workload.source import LoadSource
from tests.helpers import AGENTS, FIXED

STORED = FIXED | {"out": "runs"}
PRESET = LoadSource(Settings(workload="agent-programs"))


def drawn(count, rate=None, **settings):
    return LoadSource(Settings(**settings)).workload(rate, 0, count)


@pytest.mark.parametrize("pace", [{"request_rate": 40}, {"max_concurrency": 2}, {"request_rate": 40, "replicas": 2}])
def test_a_call_is_due_its_wait_after_the_last_that_it_waits_for(pace):
    requests = simulate(**FIXED, **AGENTS, num_prompts=200, **pace).requests
    later = requests[requests.pause_ns.notna()]
    last_end_ns = [requests.finish_ns[ids].max() for ids in later.waits_for]
    assert later.due_ns.tolist() == (last_end_ns + later.pause_ns).tolist()
    assert max(map(len, later.waits_for)) == 4
    assert requests.program.is_monotonic_increasing


def test_a_join_counts_from_the_latest_answer_in_whatever_order_they_are_heard_of():
    workload = drawn(200, **AGENTS)
    join = next(row for row in range(len(workload)) if len(workload.predecessors(row)) == 2)
    first, second = workload.predecessors(join)
    dependencies = Dependencies(workload)
    assert join not in dict(dependencies.freed_by_end(first, 900))
    assert dict(dependencies.freed_by_end(second, 700))[join] == 900


def test_a_closed_loop_keeps_so_many_programs_open():
    programs = simulate(**FIXED, **AGENTS, num_prompts=200, max_concurrency=3).requests.groupby("program")
    ends_ns = sorted(programs.finish_ns.max())
    assert programs.due_ns.min().tolist() == [0, 0, 0, *ends_ns[:-3]]


def test_an_open_loop_limits_requests_and_loses_none():
    summary = simulate(**FIXED, **AGENTS, num_prompts=200, request_rate=500, max_concurrency=2).summary
    assert (summary["completed"], summary["peak_running"]) == (200, 2)


@pytest.mark.parametrize(("fork_share", "child_tokens", "child_hits"), [(1, 133, 112), (0, 100, 32)])
def test_what_forks_spawns_joins_and_compactions_hit(fork_share, child_tokens, child_hits):
    requests = simulate(
        **FIXED,
        **{"input_len": 100, "output_len": 13, "shared_prefix_len": 32, "turns": 3, "turn_len": 20, "num_prompts": 9},
        **{"fan_out": 2, "fan_out_share": 1, "fork_share": fork_share, "compact_at": 160, "summary_len": 10},
    ).requests
    # A turn, two sub-agents and their join. Then two more, the summary that their join asks for, and a new context.
    assert requests.input_tokens[[0, 1, 2, 3, 6, 7]].tolist() == [100, child_tokens, child_tokens, 139, 178, 42]
    assert requests.cached_tokens[[0, 1, 2, 3, 6, 7]].tolist() == [0, child_hits, child_hits, 112, 144, 32]
    assert requests.session.tolist() == [0, 1, 2, 0, 3, 4, 0, 5, 6]
    assert requests.ends_session[:8].tolist() == [0, 1, 1, 0, 1, 1, 1, 1]


def test_a_tool_is_known_only_once_the_answer_is_whole():
    workload = drawn(2, turns=2, tools="grep:1s")
    first, last = (workload.request(row, PrefixKeys(), Request) for row in range(2))
    assert (first.program, first.tool, last.ends_session) == (0, "", False)
    first.finish_reason = last.finish_reason = FinishReason.LENGTH
    assert (first.tool, first.ends_session, last.tool, last.ends_session) == ("grep", False, "", True)
    first.finish_reason = FinishReason.ABORT
    assert first.tool == ""


def test_only_an_oracle_reads_the_tool_sooner():
    class Peeking(RankedScheduler):
        def rank(self, request):
            return request.future_tool

    with pytest.raises(testbed.PolicyError, match="reads future_tool"):
        simulate(**FIXED, scheduler=Peeking, num_prompts=1)


@pytest.mark.parametrize("pace", [{"request_rate": 40}, {"max_concurrency": 2}])
def test_a_stored_run_replays_its_programs(pace):
    first = simulate(**STORED, **AGENTS, num_prompts=100, **pace)
    again = simulate(**FIXED, trace=first.summary["run_dir"])
    columns = ["due_ns", "finish_ns", "cached_tokens", "program", "session", "tool", "ends_session"]
    assert again.requests[columns].astype(object).equals(first.requests[columns].astype(object))


def test_a_part_and_a_repeat_of_a_trace_keep_whole_programs():
    first = simulate(**STORED, **AGENTS, num_prompts=100)
    part = simulate(**FIXED, trace=first.summary["run_dir"], trace_part="0.5:1").requests
    whole = first.requests[first.requests.program >= part.program[0]]
    assert part.finish_ns.tolist() == whole.finish_ns.tolist()
    twice = simulate(**FIXED, trace=first.summary["run_dir"], num_prompts=200).requests
    assert twice.program.nunique() == 2 * first.requests.program.nunique()
    assert twice.finish_ns.tolist() == 2 * first.requests.finish_ns.tolist()


def test_the_rate_and_the_shares_count_calls():
    tenants = ["name=agents share=0.75 turns=2-6 fan_out=1-3 fan_out_share=0.5 compact_at=600", "name=plain share=0.25"]
    workload = drawn(20_000, rate=7, tenant=tenants, burstiness="inf")
    assert workload.rate == pytest.approx(7, rel=0.04)
    assert np.mean(workload.tenant == 0) == pytest.approx(0.75, abs=0.015)
    assert not workload.ends_session[workload.tenant == 1].any()


def test_more_calls_leave_the_first_as_they_are():
    short, long = PRESET.workload(1, 0, 70), PRESET.workload(1, 0, 700).first(70)
    for name in ("arrival_ns", "input_tokens", "pause_ns", "waits_for", "ends_session"):
        assert getattr(short, name).tolist() == getattr(long, name).tolist()
    assert [short.tags(row) for row in range(70)] == [long.tags(row) for row in range(70)]


def test_the_preset_has_the_shapes_of_a_coding_agent():
    workload = PRESET.workload(1, 0, 8000)
    figures = describe_workload(workload)
    assert 20 < figures["median_program_calls"] < 40
    assert 20_000 < figures["mean_input_tokens"] < figures["max_input_tokens"] < 100_000
    assert figures["median_call_wait_s"] < 1 < 20 < figures["p99_call_wait_s"] <= 60
    tools = np.array(workload.tool_names)[workload.tool]
    assert workload.pause_ns[1:][tools[:-1] == "read"].mean() == pytest.approx(200e6, rel=0.06)


def test_waits_side_by_side_do_not_add_up():
    workload = drawn(6, turns=2, fan_out=2, fan_out_share=1, subagent_turns=2, think_time="3s")
    assert (workload.earliest_ns() // 10**9).tolist() == [0, 0, 3, 0, 3, 3]


def test_a_think_time_replaces_the_waits_of_a_presets_tools():
    workload = drawn(50, workload="agent-programs", think_time="1s", fan_out=0, compact_at=0)
    assert set(workload.pause_ns.tolist()) == {-1, 10**9}
    assert "read" in workload.tool_names


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fan_out": 2}, "--fan-out does nothing without --turns"),
        ({"turns": 2, "fork_share": 1}, "--fork-share does nothing without --fan-out"),
        ({"turns": 2, "summary_len": 9}, "--summary-len does nothing without --compact-at"),
        ({"turns": 2, "tools": "a:1s", "think_time": "1s"}, "--think-time and --tools"),
        ({"turns": 2, "tools": "1s"}, "NAME:TIME@WEIGHT"),
        ({"turns": 2, "tools": "a:lognormal:9s:1:1s"}, "at least its mean"),
    ],
)
def test_a_shape_that_cannot_apply_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        simulate(**FIXED, **settings)
