import json
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from testbed import InputError, simulate
from testbed.errors import MissingExtraError
from tests.helpers import FIXED


def chat(*turns):
    """A turn is a speaker and its tokens, at 4 characters each."""
    return {"conversations": [{"from": speaker, "value": "abc " * tokens} for speaker, tokens in turns]}


CHATS = [
    chat(("system", 32), ("human", 10), ("gpt", 23), ("human", 5), ("gpt", 7), ("human", 9)),
    chat(("human", 3)),
    chat(("system", 32), ("human", 20), ("gpt", 4)),
]
MESSAGES = [
    {
        "messages": [
            {"role": {"human": "user", "gpt": "assistant"}.get(turn["from"], "system"), "content": turn["value"]}
            for turn in each["conversations"]
        ]
    }
    for each in CHATS
]


def as_parquet(records):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(records), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


def lengths(trace):
    return list(zip(trace.workload.input_tokens.tolist(), trace.workload.output_tokens.tolist(), strict=True))


@pytest.mark.parametrize(
    "content",
    [json.dumps(CHATS, indent=1), "\n".join(map(json.dumps, MESSAGES)), json.dumps({"data": CHATS}), as_parquet(CHATS)],
    ids=["array", "messages", "wrapped", "Parquet"],
)
def test_each_answer_is_a_request_whose_prompt_is_the_history(read, content):
    trace = read(content)
    assert (lengths(trace), trace.timed) == ([(42, 23), (70, 7), (52, 4)], False)
    assert (trace.workload.session.tolist(), trace.workload.pause_ns.tolist()) == ([0, 0, 1], [-1, 0, -1])
    counting, left_out = trace.warnings
    assert "4 characters a token" in counting
    assert "Left out 1 conversation " in left_out


def test_a_turn_hits_the_last_prompt_and_answer_and_another_chat_only_the_system_prompt(tmp_path):
    other = {"conversations": [{"from": "system", "value": "xyz " * 32}, *CHATS[2]["conversations"][1:]]}
    (tmp_path / "t").write_text(json.dumps([*CHATS, other]))
    run = simulate(**FIXED, trace=tmp_path / "t", max_concurrency=1)
    assert run.requests.cached_tokens.tolist() == [0, 64, 32, 0]


def test_turns_that_do_not_alternate(read):
    turns = [("gpt", 2), ("human", 3), ("Human", 4), ("gpt", 5), ("gpt", 6), ("human", 1), ("gpt", 0), ("human", 1)]
    assert lengths(read(json.dumps(chat(*turns, ("gpt", 8))))) == [(9, 11), (22, 8)]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (chat(("narrator", 1)), "line 2: message 1 is from 'narrator'"),
        ({"conversations": ["hi"]}, "line 2: message 1 must be an object"),
        ({"id": 1}, "line 2: conversations is missing"),
        ({"conversations": [{"role": "user", "content": [{"type": "image_url"}]}]}, "line 2.*'image_url'"),
    ],
)
def test_a_faulty_conversation_is_named(read, record, message):
    with pytest.raises(InputError, match=message):
        read(json.dumps(CHATS[0]) + "\n" + json.dumps(record))


def test_a_tokenizer_counts_the_text(read, tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.enable_truncation(2)
    words.enable_padding(length=50)
    words.save(str(tmp_path / "tokenizer.json"))
    turns = [{"role": "user", "content": [{"text": "a b c \ud83d"}]}, {"role": "assistant", "content": "x" * 40}]
    for tokenizer in (tmp_path, tmp_path / "tokenizer.json"):
        trace = read(json.dumps({"messages": turns}), tokenizer=tokenizer)
        assert (lengths(trace), trace.warnings) == ([(4, 1)], ())
    for tokenizer, message in ((tmp_path / "t", "not a tokenizer"), (tmp_path / "none", "there is no file")):
        with pytest.raises(InputError, match=f"--tokenizer.*{message}"):
            read(json.dumps(CHATS), tokenizer=tokenizer)


def test_a_missing_package_names_its_install(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(MissingExtraError, match="pip install tokenizers"):
        read(json.dumps(CHATS), tokenizer="folder")
