import random

import pytest

from testbed import LLM, InputError, SamplingParams
from testbed.config.settings import Settings
from testbed.policy.built_in import BUILT_IN
from testbed.policy.keys import TokenKeys
from testbed.policy.request import Request
from testbed.real.engine import Engine
from testbed.real.generation import Generation
from tests.kernels.cases import process_with
from tests.real.oracle import greedy_tokens
from tests.real.tiny import EOS_TOKEN_ID, make_tiny_llama

rng = random.Random(0)
SHARED = [rng.randrange(3, 266) for _ in range(20)]
PROMPTS = [SHARED[: rng.choice([0, 20])] + [rng.randrange(3, 266) for _ in range(n)] for n in (1, 4, 9, 12, 17, 23)]
GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
TIGHT = {"block_size": 4, "num_blocks": 24, "max_model_len": 80, "max_num_batched_tokens": 24}


@pytest.fixture(scope="module")
def expected(tiny):
    return greedy_tokens(tiny, PROMPTS, 20)


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny)


def generate(llm, params, prompts=PROMPTS, **options):
    return [output.outputs[0] for output in llm.generate([{"prompt_token_ids": p} for p in prompts], params, **options)]


ENGINE_POLICIES = [
    (kind, name) for kind, named in BUILT_IN.items() for name in named if kind != "router" and name != "oracle"
]


@pytest.mark.parametrize(("kind", "name"), ENGINE_POLICIES)
def test_every_policy_gives_transformers_tokens_in_a_tight_pool(tiny, expected, kind, name):
    llm = LLM(tiny, enable_chunked_prefill=True, **{kind: name}, **TIGHT)
    for _ in range(2):
        assert [answer.token_ids for answer in generate(llm, GREEDY, priority=[2, 0, 1, 0, 2, 1])] == expected


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("caching", [False, True])
def test_swapped_requests_resume_with_their_own_kv(tiny, expected, overlap, caching):
    llm = LLM(tiny, preemption_mode="swap", async_scheduling=overlap, enable_prefix_caching=caching, **TIGHT)
    assert [answer.token_ids for answer in generate(llm, GREEDY)] == expected
    assert llm._engine.tally["swapped_tokens"] > 0


def test_an_oracle_is_refused(tiny):
    with pytest.raises(InputError, match="oracle"):
        LLM(tiny, eviction="oracle")


def generate_on_triton(folder):
    engine = Engine(Settings(model=str(folder), device="cpu", **TIGHT), attention_backend="triton")
    sequences = [list(prompt) for prompt in PROMPTS]
    requests = [Request(i, len(tokens), 12, TokenKeys(tokens)) for i, tokens in enumerate(sequences)]
    for request, tokens in zip(requests, sequences, strict=True):
        engine.add(Generation(request, tokens, GREEDY), 0)
    while engine.scheduler.has_work:
        engine.step(0, lambda: 0)
    backend = engine.model.layers[0].self_attn.backend.__name__
    return backend, [tokens[-12:] for tokens in sequences], sum(request.preemptions for request in requests)


def test_the_whole_engine_runs_on_the_triton_kernels(tiny, expected):
    pytest.importorskip("triton", reason="Triton is for Linux only")
    with process_with(TRITON_INTERPRET="1") as process:
        backend, answers, preemptions = process.submit(generate_on_triton, tiny).result()
    assert backend == "testbed.kernels.triton"
    assert answers == [tokens[:12] for tokens in expected]
    assert preemptions


def test_a_stop_token_ends_only_its_own_request(llm, expected):
    token = expected[0][5]
    stopping = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True, stop_token_ids=[token])
    stopped, *others = generate(llm, [stopping] + [GREEDY] * 5)
    assert stopped.token_ids == expected[0][: expected[0].index(token) + 1]
    assert (stopped.finish_reason, stopped.stop_reason) == ("stop", token)
    assert stopped.text == llm.get_tokenizer().decode(stopped.token_ids[:-1], skip_special_tokens=True)
    assert [(other.token_ids, other.finish_reason) for other in others] == [(e, "length") for e in expected[1:]]


def test_the_end_of_sequence_token_stops_unless_ignored(tmp_path, expected):
    llm = LLM(make_tiny_llama(tmp_path, eos_token_id=[EOS_TOKEN_ID, expected[1][3]]))
    stopped, whole = generate(llm, [SamplingParams(temperature=0, max_tokens=20), GREEDY], [PROMPTS[1]] * 2)
    assert (stopped.token_ids, stopped.finish_reason, stopped.stop_reason) == (expected[1][:4], "stop", None)
    assert whole.token_ids == expected[1]


def test_a_stop_string_cuts_the_text(llm):
    text = generate(llm, GREEDY)[2].text
    stop = next(char for char in text[3:] if char.isascii() and char not in text[:3])
    answer = generate(llm, SamplingParams(temperature=0, max_tokens=20, ignore_eos=True, stop=stop))[2]
    assert (answer.text, answer.finish_reason, answer.stop_reason) == (text[: text.index(stop)], "stop", stop)
    assert len(answer.token_ids) < 20


def test_the_models_length_ends_a_request(tiny):
    (answer,) = generate(LLM(tiny, max_model_len=30), SamplingParams(max_tokens=None, ignore_eos=True), [SHARED])
    assert (len(answer.token_ids), answer.finish_reason) == (10, "length")


def test_a_seeded_request_does_not_depend_on_its_batch_or_on_preemption(tiny, llm):
    params = [SamplingParams(seed=i, top_k=50, top_p=0.9, max_tokens=20, ignore_eos=True) for i in range(6)]
    alone = [generate(llm, own, [prompt])[0].token_ids for own, prompt in zip(params, PROMPTS, strict=True)]
    assert [answer.token_ids for answer in generate(LLM(tiny, **TIGHT), params)] == alone
    assert generate(llm, params[1], PROMPTS[:1])[0].token_ids != alone[0]


def test_the_cache_lasts_between_calls_but_not_across_salts(tiny):
    llm = LLM(tiny)
    prompts = [{"prompt_token_ids": SHARED, "cache_salt": salt} for salt in (None, None, "a", "a")]
    assert [llm.generate(prompt)[0].num_cached_tokens for prompt in prompts] == [0, 16, 0, 16]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "has 0 tokens"),
        ({"prompt_token_ids": [5] * 512}, "max_model_len 512"),
        ({"prompt_token_ids": [5, 266]}, "outside the vocabulary"),
        ({"prompt": "hi", "multi_modal_data": {}}, "multi_modal_data"),
        (7, "A prompt is text"),
    ],
)
def test_a_bad_prompt_is_refused_and_leaves_the_engine_usable(llm, expected, prompt, message):
    with pytest.raises(InputError, match=message):
        llm.generate(["fine", prompt])
    assert generate(llm, GREEDY)[0].token_ids == expected[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"device": "cuda:99"}, "--device"), ({"num_blocks": 10**11}, "--num-blocks"), ({"replicas": 2}, "--replicas")],
)
def test_settings_that_cannot_work_are_refused(tiny, settings, message):
    with pytest.raises(InputError, match=message):
        LLM(tiny, **settings)
