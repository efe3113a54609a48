"""The API, through the official client, on the real engine and on the simulated one."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import testbed
from tests.helpers import ROOT
from tests.serving.servers import eventually, running

# The client says so of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
KEY = "s3cret,key"
FLAGS = ("--served-model-name", "tiny", "--scheduling-policy", "priority", "--num-gpu-blocks-override", 201)
FLAGS += ("--block-size", 16)
ASK = {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is on the sea?"}]


@pytest.fixture(scope="module")
def real(tiny):
    with running(tiny, *FLAGS, key=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def simulated(tiny):
    with running(tiny, *FLAGS, "--simulate", "--step-time", "1ms", key=KEY) as server:
        yield server


@pytest.fixture(params=["real", "simulated"])
def server(request):
    return request.getfixturevalue(request.param)


def client_of(server, key=KEY):
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key=key, max_retries=0, http_client=openai.DefaultHttpxClient(trust_env=False)
    )


@pytest.fixture
def client(server):
    with client_of(server) as opened:
        yield opened


def test_greedy_answers_and_their_logprobs_are_those_of_transformers(real, tiny):
    tokenizer, model = AutoTokenizer.from_pretrained(tiny), AutoModelForCausalLM.from_pretrained(tiny)
    ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    start, best = len(ids), []
    for _ in range(12):
        with torch.no_grad():
            best.append(model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).topk(3))
        ids.append(int(best[-1].indices[0]))
    client = client_of(real)
    chat = client.chat.completions.create(messages=CHAT, max_completion_tokens=12, logprobs=True, top_logprobs=3, **ASK)
    plain = client.completions.create(prompt=ids[:start], max_tokens=12, logprobs=0, **ASK)
    assert (
        chat.choices[0].message.content
        == plain.choices[0].text
        == tokenizer.decode(ids[start:], skip_special_tokens=True)
    )
    assert (chat.usage.prompt_tokens, chat.usage.completion_tokens, chat.usage.total_tokens) == (start, 12, start + 12)
    for entry, wanted, logprob in zip(
        chat.choices[0].logprobs.content, best, plain.choices[0].logprobs.token_logprobs, strict=True
    ):
        assert [each.logprob for each in entry.top_logprobs] == pytest.approx(wanted.values.tolist(), abs=1e-3)
        assert entry.logprob == pytest.approx(logprob, abs=1e-3) == entry.top_logprobs[0].logprob


@pytest.mark.parametrize("stream", [False, True])
def test_logprob_tokens_join_to_the_text_and_their_bytes_are_their_own(real, tiny, stream):
    """The tokenizer has a token for each byte, so random tokens are often parts of characters."""
    tokenizer, client = AutoTokenizer.from_pretrained(tiny), client_of(real)
    bias = {str(token): 100 for token in tokenizer.encode("☃ the")}
    ask = ASK | {"max_tokens": 60, "temperature": 4, "seed": 1, "logit_bias": bias, "stream": stream}

    def choices(answer):
        return [chunk.choices[0] for chunk in answer] if stream else answer.choices

    parts = choices(client.completions.create(prompt="a", logprobs=2, **ask))
    tokens = [token for part in parts for token in part.logprobs.tokens]
    assert "".join(tokens) == "".join(part.text for part in parts)
    offsets = [offset for part in parts for offset in part.logprobs.text_offset]
    assert offsets == [len("".join(tokens[:count])) for count in range(60)]
    parts = choices(client.chat.completions.create(messages=CHAT, logprobs=True, top_logprobs=2, **ask))
    written = bytes(byte for part in parts for entry in part.logprobs.content for byte in entry.bytes)
    assert set(written) == set("☃ the".encode())
    assert written.decode(errors="replace") == "".join(
        (part.delta if stream else part.message).content for part in parts
    )


def test_prompts_that_are_held_back_are_all_answered_in_order(simulated):
    prompts = [[5 + index] * 400 for index in range(12)]
    # With these lists, four prompts fill what a request may have unstarted.
    fields = {"n": 32, "stop_token_ids": [0] * 1024, "max_tokens": 1, "seed": 1}
    answer = simulated.complete(prompts, **fields).json
    assert [choice["index"] for choice in answer["choices"]] == list(range(12 * 32))
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (4800, 12 * 32)
    simulated.open(prompts, **fields).close()
    assert [simulated.call(path).status for path in ("/sleep", "/wake_up")] == [200, 200]


def test_sampling_fields_reach_the_sampler(real, tiny):
    fields = {"temperature": 0.9, "top_p": 0.8, "top_k": 30, "min_p": 0.01, "seed": 5, "max_tokens": 20, "n": 3}
    fields |= {"frequency_penalty": 0.5, "repetition_penalty": 1.3, "logit_bias": {"70": 3}, "min_tokens": 4}
    (offline,) = testbed.LLM(tiny).generate("the sea", testbed.SamplingParams(**fields))
    assert [choice["text"] for choice in real.complete(**fields).json["choices"]] == [
        choice.text for choice in offline.outputs
    ]


def test_a_stream_adds_up_to_the_whole_answer(client):
    ask = ASK | {
        "prompt": ["the sea", "an island"],
        "max_tokens": 30,
        "n": 3,
        "temperature": 1,
        "seed": 3,
        "logprobs": 2,
    }
    whole = client.completions.create(**ask)
    *chunks, last = client.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    assert [choice.index for choice in whole.choices] == list(range(6))
    assert len({choice.text for choice in whole.choices[:3]}) == 3
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [token for part in parts for token in part.logprobs.tokens] == choice.logprobs.tokens
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
    assert last.choices == []
    assert last.usage.completion_tokens == whole.usage.completion_tokens == 180


def test_a_chat_streams_and_goes_on_from_its_own_message(client):
    with client.chat.completions.stream(messages=CHAT, max_tokens=9, **ASK) as stream:
        for _ in stream:
            pass
        streamed = stream.current_completion_snapshot.choices[0].message
    whole = client.chat.completions.create(messages=CHAT, max_tokens=9, **ASK)
    assert (streamed.role, streamed.content) == ("assistant", whole.choices[0].message.content)
    more = [*CHAT, whole.choices[0].message, {"role": "user", "content": [{"type": "text", "text": "And?"}]}]
    assert (
        client.chat.completions.create(messages=more, max_tokens=1, **ASK).usage.prompt_tokens_details.cached_tokens
        >= 32
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_is_never_written_and_ends_the_request(server, client, stream):
    ask = ASK | {"prompt": "the sea", "max_tokens": 300}
    text = client.completions.create(**ask).choices[0].text
    stop = re.search("[ -~]{3}", text[5:])[0]
    answer = client.completions.create(**ask, stop=["never here", stop], stream=stream)
    choices = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    assert "".join(choice.text for choice in choices) == text[: text.index(stop)]
    assert (choices[-1].finish_reason, choices[-1].stop_reason) == ("stop", stop)
    server.wait_until_idle()


def test_the_end_of_sequence_and_stop_tokens_end_an_answer_unless_ignored(real):
    ending = {"logit_bias": {"2": 100}, "max_tokens": 5}
    for fields, wanted in (({}, ("stop", 1)), ({"ignore_eos": True}, ("length", 5)), ({"min_tokens": 2}, ("stop", 3))):
        answer = real.complete(**ending, **fields).json
        assert (answer["choices"][0]["finish_reason"], answer["usage"]["completion_tokens"]) == wanted
    (choice,) = real.complete(logit_bias={"70": 100}, stop_token_ids=[70]).json["choices"]
    assert (choice["text"], choice["stop_reason"]) == ("", 70)


def test_an_answer_that_does_not_fit_is_cut_short(server):
    answer = server.complete([5] * 500, max_tokens=10**9, ignore_eos=True).json
    assert (answer["usage"]["total_tokens"], answer["choices"][0]["finish_reason"]) == (512, "length")


def test_salts_never_share_a_block_and_a_reset_empties_the_cache(server):
    def hits(**salt):
        return server.complete(list(range(10, 75)), max_tokens=1, **salt).json["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    assert [hits(), hits(), hits(cache_salt="a"), hits(cache_salt="b"), hits(cache_salt="a")] == [0, 64, 0, 0, 64]
    assert server.call("/reset_prefix_cache").status == 200
    assert [hits(), hits(cache_salt="a")] == [0, 0]


def test_it_sleeps_and_wakes_with_the_same_answers(server):
    before = server.complete("the sea " * 9, temperature=0).json
    assert server.call("/sleep?level=2").status == 400
    assert [server.call("/sleep?level=1").status, server.call("/sleep").status] == [200, 200]
    assert server.call("/is_sleeping", method="GET").json == {"is_sleeping": True}
    assert [server.complete().status, server.metric("engine_sleep_state", sleep_state="awake")] == [503, 0]
    assert [server.call(path).status for path in ("/reset_prefix_cache", "/wake_up", "/wake_up")] == [200] * 3
    after = server.complete("the sea " * 9, temperature=0).json
    assert (after["choices"], after["usage"]["prompt_tokens_details"]) == (before["choices"], {"cached_tokens": 0})


def test_models_and_tokens(server, client, tiny):
    (model,) = client.models.list()
    assert (model.id, model.root, model.max_model_len) == ("tiny", str(tiny), 512)
    tokenizer, text = AutoTokenizer.from_pretrained(tiny), "naïve 🌊 the"
    tokens = server.call("/tokenize", {"model": "tiny", "prompt": text}).json
    assert (tokens["tokens"], tokens["count"]) == (tokenizer.encode(text), len(tokenizer.encode(text)))
    with_strings = server.call("/tokenize", {"prompt": text, "return_token_strs": True}).json
    assert with_strings["token_strs"] == tokenizer.tokenize(text)
    assert server.call("/detokenize", {"tokens": tokens["tokens"]}).json == {"prompt": text}
    chat = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    assert server.call("/tokenize", {"messages": CHAT}).json["tokens"] == chat


def test_the_key_guards_all_but_health_and_metrics(server):
    with pytest.raises(openai.AuthenticationError):
        client_of(server, "wrong").models.list()
    for path in (
        "/v1/completions",
        "/v1/chat/completions",
        "/tokenize",
        "/detokenize",
        "/reset_prefix_cache",
        "/sleep",
        "/wake_up",
    ):
        assert server.call(path, {}, headers={}).json["error"]["code"] == 401
    assert [server.call(path, method="GET", headers={}).status for path in ("/health", "/metrics")] == [200, 200]


def test_a_foreign_origin_or_host_is_refused_on_every_route(simulated):
    def statuses(**headers):
        routes = ("/health", "/metrics", "/v1/models", "/is_sleeping")
        return {simulated.call(path, method="GET", headers=simulated.headers | headers).status for path in routes}

    for origin in ("http://other.invalid", f"http://localhost.invalid:{simulated.port}", "null", "http://localhost:1"):
        assert statuses(Origin=origin) == {403}
    for host in ("other.invalid", f"127.0.0.1.invalid:{simulated.port}", "[", "localhost:x"):
        assert statuses(Host=host) == {403}
    assert statuses(Origin=f"http://localhost:{simulated.port}") == {200}
    # A tunnel has a port of its own.
    assert statuses(Host="[::1]:9000", Origin="http://[::1]:9000") == {200}


BAD = [
    ({"prompt": ""}, "prompt"),
    ({"prompt": []}, "prompt"),
    ({"prompt": None}, "prompt"),
    ({"prompt": "x" * 512}, "prompt"),
    ({"prompt": "x" * 1_000_000}, "prompt"),
    ({"prompt": [-1]}, "prompt"),
    ({"prompt": [10**30]}, "prompt"),
    ({"prompt": [1, "a"]}, "prompt"),
    ({"prompt": ["a"] * 100, "n": 64}, "prompt"),
    ({"temperature": -1}, "temperature"),
    ({"top_p": "high"}, "top_p"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"n": 65}, "n"),
    ({"seed": 2**70}, "seed"),
    ({"logprobs": 21}, "logprobs"),
    ({"logit_bias": {"99999": 1}}, "logit_bias"),
    ({"stop": ["a"] * 65}, "stop"),
    ({"stream": "yes"}, "stream"),
    ({"priority": 2**40}, "priority"),
    ({"cache_salt": ""}, "cache_salt"),
    ({"cache_salt": "x" * 1025}, "cache_salt"),
    ({"prompt": ["a"] * 200, "logprobs": 20}, "logprobs"),
    ({"stream_options": {"include_usage": True}}, "stream_options"),
    ({"stream": True, "stream_options": {"sparkle": 1}}, "sparkle"),
    ({"echo": True}, "echo"),
    ({"best_of": 2}, "best_of"),
    ({"use_beam_search": True}, "use_beam_search"),
    ({"max_tokenz": 2}, "max_tokenz"),
]


@pytest.mark.parametrize(("fields", "param"), BAD, ids=lambda value: str(value)[:30])
def test_a_bad_field_is_refused_by_name(simulated, fields, param):
    answer = simulated.complete(**fields)
    error = answer.json["error"]
    assert (answer.status, error["code"], error["type"], error["param"]) == (400, 400, "BadRequestError", param)
    assert param in error["message"]


def test_other_errors(server, client):
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="other", prompt="a")
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
    for fields, word in (
        ({"extra_body": {"chat_template": "{{ 1 }}"}}, "chat template"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"messages": picture}, "image_url"),
        ({"messages": []}, "conversation"),
        ({"top_logprobs": 2}, "logprobs"),
    ):
        with pytest.raises(openai.BadRequestError, match=word):
            client.chat.completions.create(**{"model": "tiny", "messages": CHAT} | fields)
    for body in (b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"a":' + b"[" * 100_000):
        assert server.call("/v1/completions", body).json["error"]["code"] == 400
    assert [server.call(path).json["error"]["code"] for path in ("/v1/nothing", "/v1/models")] == [404, 405]
    megabytes = [b" " * 2**20] * 9
    assert [server.call("/tokenize", body).status for body in (b"".join(megabytes), iter(megabytes))] == [413, 413]
    assert server.complete(echo=False, best_of=1, suffix=None, user="me").status == 200


def test_metrics_have_the_names_labels_and_buckets_of_vllm_and_count_right(server):
    def series(page):
        lines = re.findall(r"^(vllm:\w+|http_\w+)\{(.*)\} ", page.replace('"smol"', '"tiny"'), re.MULTILINE)
        return {(name, labels) for name, labels in lines if "config" not in name and "_created" not in name}

    server.wait_until_idle()
    names = (
        "prompt_tokens_total",
        "generation_tokens_total",
        "time_to_first_token_seconds_count",
        "request_success_total",
    )
    before = [server.metric(name) for name in names]
    server.complete([7] * 20, max_tokens=6, n=2, ignore_eos=True)
    assert [server.metric(name) - was for name, was in zip(names, before, strict=True)] == [20, 12, 2, 2]
    served = {key for key in series(server.call("/metrics", method="GET").text) if key[0].startswith("vllm:")}
    recorded = series((ROOT / "tests/data/formats/vllm_metrics.txt").read_text())
    assert len(served) > 250
    assert served <= recorded


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_ends_the_request(server, stream):
    aborted = server.metric("request_success_total", finished_reason="abort")
    with server.open(max_tokens=500, n=64, stream=stream):
        eventually(lambda: server.metric("num_requests_running"))
        assert server.call("/reset_prefix_cache").status == 409
    server.wait_until_idle()
    assert server.metric("request_success_total", finished_reason="abort") > aborted


def test_after_random_disconnects_and_bad_input_every_block_is_free(server):
    def visit(seed):
        chance = random.Random(seed)
        fields = {
            "max_tokens": chance.randint(1, 60),
            "n": chance.randint(1, 3),
            "stop": chance.choice([None, "e", "an"]),
        }
        fields |= chance.choice(BAD[5:])[0] if chance.random() < 0.2 else {"priority": chance.randint(0, 2)}
        with server.open(
            **{"prompt": [chance.randint(3, 5)] * chance.randint(1, 300), "stream": chance.random() < 0.8} | fields
        ) as client:
            return b"".join(client.recv(400) for _ in range(chance.choice([0, 1, 3, 1000])))

    with ThreadPoolExecutor(24) as pool:
        answers = list(pool.map(visit, range(400)))
    assert {answer[9:12] for answer in answers} == {b"", b"200", b"400"}
    server.wait_until_idle()
    assert server.call("/reset_prefix_cache").status == 200
    assert server.complete([4] * 400, n=2, max_tokens=None, ignore_eos=True).json["usage"]["completion_tokens"] == 224


def test_the_generator_measures_it_and_stores_no_key(server, tmp_path):
    run = testbed.benchmark(url=server.url, api_key=KEY, input_len=120, output_len=8, num_prompts=20, request_rate=50)
    assert (run.summary["completed"], run.summary["total_output_tokens"], run.summary["num_blocks"]) == (20, 160, 200)
    # This tokenizer splits words into letters, so a prompt's length is only near the stated one.
    assert run.requests.input_tokens.mean() == pytest.approx(120, rel=0.05)
    assert not any(b"s3cret" in file.read_bytes() for file in run.path.iterdir())
    assert ("simulated" in run.info["hardware"]["device"]) == ("--simulate" in server.process.args)
    assert json.loads((run.path / "run.json").read_text())["config"]["url"] == server.url
