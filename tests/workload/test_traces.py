import gzip
import hashlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from testbed import InputError, simulate
from testbed.workload.traces import read_trace
from tests.helpers import FIXED, reference_data, write_mooncake

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
FIRST, SECOND = "2023-11-16 18:15:46.6805900,374,44\n", "2023-11-16 18:15:50.9951690,396,109\n"
CLEAN = HEADER + FIRST + SECOND


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig").replace(b"\n", b"\r\n"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";").replace(".", ",").encode(),
        ("Caf\xe9 export\n\n" + HEADER.lower() + FIRST + ",,\n\n" + SECOND).encode("latin-1"),
        (HEADER + SECOND + FIRST).encode(),
        CLEAN.replace("0,3", "0+00:00,3").encode(),
        gzip.compress(CLEAN.encode()),
    ],
)
def test_an_azure_trace_as_people_save_it(tmp_path, data):
    (tmp_path / "t").write_bytes(data)
    trace = read_trace(tmp_path / "t")
    assert trace.arrival_ns.tolist() == [0, 4_314_579_000]
    assert (trace.input_tokens.tolist(), trace.output_tokens.tolist()) == ([374, 396], [44, 109])
    assert trace.sha256 == hashlib.sha256(data).hexdigest()


MOONCAKE = '{"timestamp": 0, "input_length": 600, "output_length": 5, "hash_ids": [1, 2]}\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "2023-11-16 18:15:51,many,3\n", "line 4: ContextTokens is 'many'"),
        (CLEAN + "2023-11-16 18:15:51,5,-3\n", "line 4: GeneratedTokens is '-3'"),
        (CLEAN + "2023-11-16 18:15:51,1.000,3\n", "line 4: ContextTokens is '1.000'"),
        (CLEAN + "2023-11-16 18:15:51,1,234,3\n", "line 4: it has 4 fields"),
        (HEADER + "20231116,5,3\n", "line 2: TIMESTAMP is '20231116'"),
        (HEADER + "01/02/2024 10:00,5,3\n", "line 2: TIMESTAMP"),
        (HEADER, "no requests"),
        ("a,b\n1,2\n", "neither an Azure trace"),
        (MOONCAKE + '{"timestamp": 5,\n', "line 2: not valid JSON"),
        (MOONCAKE + '{"timestamp": 5, "input_length": 9}\n', "line 2: output_length is missing"),
        (MOONCAKE.replace(": 0,", ": NaN,"), "line 1: timestamp"),
        (MOONCAKE.replace("[1, 2]", "[1, 2, 3]"), "line 1: it has 3 hash_ids"),
    ],
)
def test_a_malformed_line_is_named(tmp_path, text, message):
    (tmp_path / "t").write_text(text)
    with pytest.raises(InputError, match=message):
        read_trace(tmp_path / "t")


@given(st.sampled_from([CLEAN, MOONCAKE]), st.integers(0, 120), st.integers(0, 5), st.binary(max_size=6))
def test_a_garbled_trace_gives_requests_or_a_clear_error(tmp_path, text, at, dropped, junk):
    (tmp_path / "t").write_bytes(text.encode()[:at] + junk + text.encode()[at + dropped :])
    try:
        assert read_trace(tmp_path / "t").input_tokens.min() > 0
    except InputError as error:
        assert str(tmp_path / "t") in str(error)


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
    assert summary["total_output_tokens"] == read_trace(path).output_tokens.sum()
    assert (summary["cached_tokens"] > 0) == ("mooncake" in name)
