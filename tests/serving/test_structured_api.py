"""Structured output, tools, reasoning, embeddings, adapters and drafts, through the official client."""

import json
import re
from typing import Literal

import openai
import pytest
import torch
from pydantic import BaseModel, Field
from transformers import AutoModel

import testbed
from tests.real.tiny import make_tiny_llama, make_tiny_tokenizer
from tests.serving.mock import mock
from tests.serving.servers import running
from tests.serving.test_server import client_of

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for message in messages %}<|start|>{{ message.role }} {{ message.tool_call_id }}\n{{ message.content }}"
    "{% for call in message.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "<|end|>{% endfor %}<|start|>assistant\n{{ '<think>' if enable_thinking else '<think></think>' }}"
)
END_THINK_ID = 267
ASK = {"model": "tiny", "messages": [{"role": "user", "content": "Where?"}], "seed": 1, "max_tokens": 400}
SPECULATION = ("--speculative-config", "num_speculative_tokens=3 acceptance_rate=0.7")


class Place(BaseModel):
    city: Literal["Oslo", "Åbo"]
    days: int = Field(ge=1, le=30)


TOOLS = [openai.pydantic_function_tool(Place, name="weather"), {"type": "function", "function": {"name": "wait"}}]
NAMED = {"type": "function", "function": {"name": "weather"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its tags are special tokens, and its head has more rows than its tokenizer has tokens."""
    tokenizer = make_tiny_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder := make_tiny_llama(tmp_path_factory.mktemp("tagged"), vocab_size=275))
    return folder


@pytest.fixture(scope="module")
def real(folder):
    parsers = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3")
    with running(folder, "--served-model-name", "tiny", *parsers) as server:
        yield server


@pytest.fixture(scope="module")
def simulated(tiny):
    flags = ("--served-model-name", "tiny", "--lora-modules", "sql=4 chat=8", *SPECULATION)
    with running(tiny, "--simulate", "--step-time", "1ms", "--block-size", "16", *flags) as server:
        yield server


@pytest.fixture
def chats(real):
    with client_of(real) as client:
        yield client.chat.completions


def streamed(chats, **ask):
    with chats.stream(**ask) as stream:
        return stream.get_final_completion()


def test_a_response_format_is_kept_to(chats):
    whole = chats.parse(**ASK, response_format=Place, n=3)
    assert all(isinstance(choice.message.parsed, Place) for choice in whole.choices)
    assert streamed(chats, **ASK, response_format=Place).choices[0].message.parsed == whole.choices[0].message.parsed
    any_object = chats.create(**ASK | {"max_tokens": 5}, response_format={"type": "json_object"})
    assert any_object.choices[0].message.content.startswith("{")


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"regex": "1[0-9]", "json": None}},
        {"guided_regex": "1[0-9]", "response_format": {"type": "text"}},
        {"guided_choice": ["12", "17"]},
        {"guided_grammar": 'root ::= "1" [0-9]'},
        {"guided_json": '{"type": "integer", "minimum": 10, "maximum": 19}'},
    ],
    ids=str,
)
def test_every_way_of_asking_shapes_a_completion(real, fields):
    choices = real.complete(["the sea", "an island"], n=2, **fields).json["choices"]
    assert [(bool(re.fullmatch(r"1\d", choice["text"])), choice["finish_reason"]) for choice in choices] == [
        (True, "stop")
    ] * 4


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "guided_json", "uniqueItems"),
        ({"guided_json": {"enum": ["a" * 10**6]}}, "guided_json", "characters"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs", "does not compile"),
        ({"structured_outputs": {}}, "structured_outputs", "exactly one"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "json_schema"),
        ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, "guided_regex", "Leave one out"),
        ({"guided_regex": "a", "min_tokens": 3}, "guided_regex", "min_tokens"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_shape_gets_a_400(real, stream, fields, param, cause):
    answer = real.complete(stream=stream, **fields)
    assert (answer.status, answer.json["error"]["param"]) == (400, param)
    assert cause in answer.json["error"]["message"]


def test_a_grammar_that_leads_nowhere_fails_only_its_request(real):
    answer = real.complete(guided_grammar="root ::= [a-z]{60} dead\ndead ::= dead", max_tokens=99, n=3)
    assert (answer.status, "none of the model's tokens" in answer.text) == (400, True)
    real.wait_until_idle()
    assert real.complete().status == 200


def test_others_are_served_while_a_schema_compiles_and_its_client_may_leave(real):
    slow = {"properties": {f"k{n}": {"pattern": f"^[a-z]{{{n % 100},120}}$"} for n in range(3000)}}
    with real.open(guided_json=slow) as waiting:
        assert [real.complete(**fields).status for fields in ({}, {"guided_choice": ["new"]})] == [200, 200]
        waiting.setblocking(False)
        with pytest.raises(BlockingIOError):
            waiting.recv(1)
    real.wait_until_idle()


@pytest.mark.parametrize(("choice", "reason"), [("required", "tool_calls"), (NAMED, "stop")], ids=str)
def test_a_forced_call_fits_its_function_whole_or_streamed(chats, choice, reason):
    ask = ASK | {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "n": 6}
    whole, names = chats.create(**ask), set()
    for unstreamed, other in zip(whole.choices, streamed(chats, **ask).choices, strict=True):
        (call,), (same,) = unstreamed.message.tool_calls, other.message.tool_calls
        assert (unstreamed.finish_reason, other.finish_reason, unstreamed.message.content) == (reason, reason, None)
        assert (call.function.name, call.function.arguments) == (same.function.name, same.function.arguments)
        names.add(call.function.name)
        arguments = json.loads(call.function.arguments)
        assert Place(**arguments) if call.function.name == "weather" else arguments == {}
    assert names == ({"weather"} if choice is NAMED else {"weather", "wait"})


def test_auto_may_call_or_answer_and_none_never_calls(chats):
    either = chats.create(**ASK, tools=TOOLS[:1], n=16, extra_body={"guided_choice": ["Here."]}).choices
    endings = {(choice.finish_reason, choice.message.content, bool(choice.message.tool_calls)) for choice in either}
    assert endings >= {("stop", "Here.", False), ("tool_calls", None, True)}
    opening = {"logit_bias": {"268": 100}, "parallel_tool_calls": False, "max_tokens": 150}
    assert chats.create(**ASK | opening, tools=TOOLS[:1]).choices[0].message.tool_calls[0].function.name == "weather"
    text = '<tool_call>{"name": "wait"}</tool_call>'
    shape = {"guided_choice": [text], "skip_special_tokens": False}
    message = chats.create(**ASK, tools=TOOLS, tool_choice="none", extra_body=shape).choices[0].message
    assert (message.content, message.tool_calls) == (text, None)


def test_calls_and_their_results_reach_the_template(real, chats):
    message = streamed(chats, **ASK, tools=TOOLS, tool_choice=NAMED).choices[0].message
    (call,) = message.tool_calls
    history = [*ASK["messages"], message, {"role": "tool", "tool_call_id": call.id, "content": "Rain."}]
    assert chats.create(**ASK | {"messages": history, "max_tokens": 1}, tools=TOOLS).usage.completion_tokens == 1
    history[1] = message.model_dump()
    prompt = real.call(
        "/detokenize", {"tokens": real.call("/tokenize", {"messages": history, "tools": TOOLS}).json["tokens"]}
    )
    arguments = json.dumps(json.loads(call.function.arguments), ensure_ascii=False)
    assert prompt.json["prompt"].startswith("[weather][wait]")
    assert f"weather{arguments}<|end|><|start|>tool {call.id}\nRain." in prompt.json["prompt"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tool_choice": "required"}, "needs tools"),
        ({"tools": TOOLS[1:], "tool_choice": NAMED}, "not among"),
        ({"tools": TOOLS * 2}, "one name"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "tools"),
        ({"tools": TOOLS, "tool_choice": "required", "response_format": {"type": "json_object"}}, "forces a call"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}]}, "JSON"),
        ({"extra_body": {"chat_template_kwargs": {"tools": []}}}, "enable_thinking"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_tools_are_refused(chats, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        chats.create(**ASK | fields)


def test_reasoning_is_free_and_apart_and_the_grammar_follows_it(chats):
    ask = ASK | {
        "logit_bias": {str(END_THINK_ID): 4},
        "extra_body": {"chat_template_kwargs": {"enable_thinking": True}},
    }
    whole = chats.parse(**ask, response_format=Place, n=4).choices
    for choice, other in zip(whole, streamed(chats, **ask, response_format=Place, n=4).choices, strict=True):
        assert isinstance(choice.message.parsed, Place)
        assert choice.message.content == other.message.content
        assert getattr(choice.message, "reasoning", "") == getattr(other.message, "reasoning", "")
    assert max(len(getattr(choice.message, "reasoning", "")) for choice in whole) > 3
    assert chats.create(**ask, tools=TOOLS, tool_choice=NAMED).choices[0].message.tool_calls


def test_embeddings_are_those_of_transformers(real, folder):
    prompts, model = [[5, 9, 40] * 9, [7]], AutoModel.from_pretrained(folder)
    embed = client_of(real).embeddings.create
    for options in ({}, {"encoding_format": "float"}):
        answer = embed(model="tiny", input=prompts, **options)
        assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (28, 28)
        for prompt, item in zip(prompts, answer.data, strict=True):
            state = model(torch.tensor([prompt])).last_hidden_state[0, -1].detach()
            assert item.embedding == pytest.approx((state / state.norm()).tolist(), abs=1e-5)
    assert len(embed(model="tiny", input="the sea").data[0].embedding) == 64
    for fields in ({"input": ""}, {"input": "a" * 600}, {"dimensions": 8}, {"stream": True}, {"encoding_format": "x"}):
        assert real.call("/v1/embeddings", {"input": "a"} | fields).json["error"]["param"] == next(iter(fields))


def test_the_simulated_server_refuses_what_needs_weights(simulated):
    for path, body in (
        ("/v1/embeddings", {"input": "a"}),
        ("/v1/completions", {"prompt": "a", "guided_regex": "a"}),
        ("/v1/chat/completions", ASK | {"tools": TOOLS[1:], "tool_choice": "required"}),
    ):
        answer = simulated.call(path, body)
        assert (answer.status, "only simulates" in answer.text) == (400, True)


def test_a_model_name_chooses_an_adapter_with_a_cache_of_its_own(simulated):
    listed = [(model.id, getattr(model, "parent", None)) for model in client_of(simulated).models.list()]
    assert listed == [("tiny", None), ("sql", "tiny"), ("chat", "tiny")]
    names = ["tiny", "sql", "chat", "sql", "tiny"]
    answers = [simulated.complete([9] * 40, model=name).json for name in names]
    assert [answer["model"] for answer in answers] == names
    assert [answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in answers] == [0, 0, 0, 32, 32]
    assert simulated.complete(model="other").status == 404


def test_several_tokens_in_a_step_keep_to_stops_and_logprobs(simulated):
    ask = {"temperature": 0, "max_tokens": 60, "logprobs": 1}
    (whole,) = simulated.complete(**ask).json["choices"]
    tokens = whole["logprobs"]["tokens"]
    assert (len(tokens), "".join(tokens)) == (60, whole["text"])
    for at in range(3, 20):
        stop = whole["text"][at : at + 3]
        answer = simulated.complete(**ask, stop=stop).json
        (choice,), count = answer["choices"], answer["usage"]["completion_tokens"]
        assert (choice["text"], choice["logprobs"]["tokens"]) == (whole["text"].partition(stop)[0], tokens[:count])
        assert stop in "".join(tokens[:count])
        assert stop not in "".join(tokens[: count - 1])
    for token in set(tokens[:9]):
        (token_id,) = simulated.call("/tokenize", {"prompt": token}).json["tokens"]
        answer = simulated.complete(**ask, stop_token_ids=[token_id]).json
        assert answer["usage"]["completion_tokens"] == tokens.index(token) + 1


def test_drafts_are_counted_across_a_reset(simulated):
    def counts():
        names = ("spec_decode_num_drafts", "spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens")
        totals = [simulated.metric(f"{name}_total") for name in (*names, "generation_tokens")]
        return totals + [simulated.metric(f"{names[2]}_per_pos_total", position=str(at)) for at in range(3)]

    simulated.wait_until_idle()
    before = counts()
    for _ in range(2):
        simulated.complete(max_tokens=400)
        assert simulated.call("/reset_prefix_cache").status == 200
    drafts, drafted, accepted, generated, *by_position = (now - was for now, was in zip(counts(), before, strict=True))
    assert (generated, sum(by_position)) == (800, accepted)
    # The first token has no draft, and the last may have none.
    assert 796 <= drafts + accepted <= 798
    assert 3 * drafts - 6 <= drafted <= 3 * drafts
    assert [accepted / drafts for accepted in by_position] == pytest.approx([0.7, 0.49, 0.343], abs=0.1)


def test_the_generator_sends_the_shape_and_each_requests_adapter(real, simulated):
    load = {"input_len": 12, "output_len": 8, "num_prompts": 4, "structured_outputs": {"choice": ["a", "b"]}}
    assert testbed.benchmark(url=real.url, **load).summary["total_output_tokens"] == 32
    with pytest.raises(testbed.InputError, match=r"--structured-outputs.*only simulates"):
        testbed.benchmark(url=simulated.url, **load)
    with mock() as server:
        testbed.benchmark(url=server.url, tenant=["name=a adapter=sql", "name=b"], **load | {"num_prompts": 12})
    assert {(body["user"], body["model"]) for body in server.bodies[-12:]} == {("a", "sql"), ("b", "mock")}
    assert all(body["structured_outputs"] == {"choice": ["a", "b"]} for body in server.bodies)
