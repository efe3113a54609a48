import csv

import pytest

from testbed import InputError, simulate
from testbed.config.settings import Settings
from testbed.results.report.describe import describe_load
from testbed.workload.traces import read_trace
from tests.helpers import FIXED, reference_data, run_cli, write_mooncake


def test_mooncake_ids_share_512_tokens_and_the_last_only_what_the_prompt_has(tmp_path):
    rows = [(0, 600, 50, [1, 2]), (5000, 1100, 1, [1, 3, 4]), (9000, 600, 1, [1, 2]), (12_000, 1024, 1, [9, 2])]
    run = simulate(**FIXED, trace=write_mooncake(tmp_path / "t.jsonl", rows))
    assert run.requests.cached_tokens.tolist() == [0, 512, 592, 0]


def test_a_rate_rescales_a_trace_and_num_prompts_cuts_it(tmp_path):
    trace = write_mooncake(tmp_path / "t.jsonl", [(500, 8, 1), (1500, 8, 1), (4500, 8, 1), (9999, 8, 1)])
    runs = simulate(**FIXED, trace=trace, num_prompts=3, request_rate=[2, float("inf")])
    assert [(run.requests.due_ns / 1e9).tolist() for run in runs] == [[0, 0.25, 1], [0, 0, 0]]


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("AzureLLMInferenceTrace_code.csv", 8819),
        ("AzureLLMInferenceTrace_conv.csv", 12_000),
        ("mooncake_conversation_trace.jsonl", 7000),
    ],
)
def test_published_traces_run_to_the_end(name, count):
    path = reference_data(f"traces/{name}")
    summary = simulate(trace=path, replicas=4, out=None).summary
    assert summary["completed"] == count
    assert summary["total_output_tokens"] == read_trace(Settings(trace=path)).workload.output_tokens.sum()
    assert (summary["cached_tokens"] > 0) == ("mooncake" in name)


def test_a_tables_hash_ids_share_what_its_makers_counted():
    path = reference_data("serving/requests/llmservingsim-llama-3.1-8b-rtx_4090-bf16-tp1.csv")
    trace = read_trace(Settings(trace=path))
    seen, shared = set(), []
    for prefix in trace.workload.prefixes:
        shared.append(max((end for end, identity in prefix if identity in seen), default=0))
        seen.update(identity for _, identity in prefix)
    with path.open() as file:
        assert shared == [int(row["shared_prefix_tokens"]) for row in csv.DictReader(file)]
    assert trace.warnings == ()


def test_the_flags_that_a_message_names_mend_it(capsys, tmp_path):
    (tmp_path / "t.csv").write_text("ts,n_in,n_out\n0,10,2\n3000,30,4\n")
    arguments = ["workload", "t.csv", "--json"]
    for flag, value in (("--trace-columns", "input=n_in output=n_out"), ("--trace-time-unit", "ms")):
        refused = run_cli(capsys, *arguments)
        assert (refused.code, flag in refused.err) == (2, True)
        arguments += [flag, value]
    (figures,) = run_cli(capsys, *arguments).json
    assert (figures["duration"], figures["total_input_tokens"]) == (3, 40)


def test_the_parts_of_a_trace_make_up_the_whole_and_keep_conversations_together():
    whole = simulate(turns=3, num_prompts=9, input_len="10-99", output_len=2, request_rate=3, step_time="10ms")
    path = whole.path
    first, second = (simulate(trace=path, trace_part=part, **FIXED).requests for part in ("0:0.5", "0.5:1"))
    assert (len(first), len(second)) == (6, 3)
    assert sorted([*first.input_tokens, *second.input_tokens]) == sorted(whole.requests.input_tokens)
    assert second.due_ns.min() == 0
    part = simulate(trace=path, trace_part="0.5:1", **FIXED)
    assert "part 0.5:1" in describe_load(part)
    assert len(simulate(config=part.path, trace=path).requests) == 9
    for part, words in (("0.5", "two shares"), ("1:0", "the lower first"), ("0.99:1", "holds no request")):
        with pytest.raises(InputError, match=words):
            simulate(trace=path, trace_part=part)
