import json
import math
import random
import shutil
from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM

from testbed import LLM, BeamSearchParams, InputError, SamplingParams
from testbed.real.engine import Engine
from tests.real.tiny import EOS_TOKEN_ID, generated, make_tiny_llama

rng = random.Random(0)
PROMPTS = [[rng.randrange(3, 266) for _ in range(length)] for length in (1, 8, 19, 26)]
# So many tokens end a beam that some of the best beams end early.
EOS_TOKEN_IDS = [EOS_TOKEN_ID, *range(10, 266, 16)]
PARAMS = BeamSearchParams(beam_width=3, max_tokens=7)
TIGHT = {"block_size": 4, "num_blocks": 10, "max_model_len": 40, "long_prefill_token_threshold": 2}


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("beams") / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS_TOKEN_IDS}))
    return folder


@pytest.fixture(scope="module")
def llm(model):
    return LLM(model, block_size=4, num_blocks=256)


@cache
def load(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


@cache
def next_logprobs(model, sequences):
    with torch.no_grad():
        return load(model)(torch.tensor(sequences)).logits[:, -1].log_softmax(-1)


def plain_search(model, prompt, params, max_model_len):
    """The best (tokens, log-probability) pairs, from transformers' logits and without any cache."""

    def best(beams):
        beams = sorted(beams, key=lambda beam: -beam[1] / (len(beam[0]) - len(prompt)) ** params.length_penalty)
        return beams[: params.beam_width]

    live = [(tuple(prompt), 0.0)]
    ended = []
    for _ in range(min(params.max_tokens, max_model_len - len(prompt))):
        top = next_logprobs(model, tuple(tokens for tokens, _ in live)).topk(2 * params.beam_width)
        longer = []
        for (tokens, total), ids, values in zip(live, top.indices.tolist(), top.values.tolist(), strict=True):
            for token, value in zip(ids, values, strict=True):
                ends = token in EOS_TOKEN_IDS and not params.ignore_eos
                (ended if ends else longer).append(((*tokens, token), total + value))
        live = best(longer)
    return best(ended + live)


def search(llm, params=PARAMS, prompts=PROMPTS, **options):
    outputs = llm.beam_search([{"prompt_token_ids": prompt} for prompt in prompts], params, **options)
    return [output.sequences for output in outputs]


def check_search(llm, model, params=PARAMS, max_model_len=512, **options):
    """Compares with the plain search, and returns all the beams."""
    found = search(llm, params, **options)
    for prompt, beams in zip(PROMPTS, found, strict=True):
        expected = plain_search(model, prompt, params, max_model_len)
        assert [tuple(beam.tokens) for beam in beams] == [tokens for tokens, _ in expected]
        assert [beam.cum_logprob for beam in beams] == pytest.approx([total for _, total in expected], abs=1e-3)
    return [beam for beams in found for beam in beams]


def watch_steps(monkeypatch, on_step):
    """Calls `on_step` with the scheduler and each plan, before that is run."""
    start = Engine._start

    def watched(engine, plan):
        on_step(engine.scheduler, plan)
        start(engine, plan)

    monkeypatch.setattr(Engine, "_start", watched)


def test_beams_equal_a_plain_search_at_each_length_penalty(llm, model):
    new_tokens = []
    for penalty in (-1, 0.9, 1, 2):
        beams = check_search(llm, model, BeamSearchParams(3, 7, length_penalty=penalty))
        new_tokens.append(sum(len(beam.logprobs) for beam in beams))
        assert all(beam.tokens[-1] in EOS_TOKEN_IDS for beam in beams if len(beam.logprobs) < 7)
    assert new_tokens == sorted(new_tokens)
    assert len(set(new_tokens)) > 2


@pytest.mark.parametrize("params", [BeamSearchParams(3, 7, ignore_eos=True), BeamSearchParams(10, 2)])
def test_beams_equal_a_plain_search_without_eos_and_at_the_widest(llm, model, params):
    check_search(llm, model, params)


def test_one_beam_without_eos_is_greedy(llm):
    found = search(llm, BeamSearchParams(1, 6, ignore_eos=True))
    assert [beam.tokens[-6:] for (beam,) in found] == generated(llm, PROMPTS, 6)


def test_temperature_adds_a_candidate_and_changes_no_score(llm, model):
    beams = check_search(llm, model, BeamSearchParams(3, 7, ignore_eos=True, temperature=5))
    assert max(len(candidates) for beam in beams for candidates in beam.logprobs) == 7


def test_an_extreme_length_penalty_still_ranks_beams(llm):
    for beams in search(llm, BeamSearchParams(3, 5, length_penalty=1e300)):
        assert [len(beam.logprobs) for beam in beams] == [5] * 3
        assert beams[0].cum_logprob > beams[1].cum_logprob > beams[2].cum_logprob


@pytest.mark.parametrize(
    "settings",
    [
        {"async_scheduling": False},
        {"async_scheduling": True, "preemption_mode": "swap"},
        {"enable_prefix_caching": False},
    ],
)
def test_preemption_changes_no_beam(model, settings):
    llm = LLM(model, **TIGHT, **settings)
    check_search(llm, model)
    assert llm._engine.scheduler.num_preemptions > 0
    assert llm._engine.scheduler.pool.free == TIGHT["num_blocks"]


@pytest.mark.filterwarnings("ignore:Speculation turned")
def test_an_engine_with_drafts_gives_the_same_beams(model):
    drafts = {"model": str(model), "num_speculative_tokens": 2}
    check_search(LLM(model, speculative_config=drafts, block_size=4, num_blocks=128), model)


def test_a_sliding_window_changes_no_beam(tmp_path):
    model = make_tiny_llama(tmp_path, family="mistral", sliding_window=6)
    llm = LLM(model, block_size=4, num_blocks=64, max_model_len=40, enable_prefix_caching=False)
    check_search(llm, model, BeamSearchParams(2, 6, ignore_eos=True))


def test_beams_end_at_the_models_length(model):
    llm = LLM(model, max_model_len=29, num_blocks=64)
    beams = check_search(llm, model, max_model_len=29)
    cut = [len(beam.tokens) == 29 and beam.tokens[-1] not in EOS_TOKEN_IDS for beam in beams]
    assert any(cut)
    assert [beam.finish_reason for beam in beams] == ["length" if is_cut else None for is_cut in cut]


@pytest.mark.parametrize("caching", [True, False])
def test_beams_share_blocks(model, monkeypatch, caching):
    llm = LLM(model, block_size=4, num_blocks=64, max_model_len=40, enable_prefix_caching=caching)
    prompt = PROMPTS[-1]
    tables = []
    tokens = []

    def note(scheduler, plan):
        tables.append([list(chunk.request.tables[0].block_ids) for chunk in plan.chunks])
        tokens.append([chunk.tokens for chunk in plan.chunks])

    watch_steps(monkeypatch, note)
    search(llm, BeamSearchParams(4, 9, ignore_eos=True), [prompt])
    ((prompt_blocks,), *later_tables) = tables
    assert [[table[:6] for table in step] for step in later_tables] == [[prompt_blocks[:6]] * 4] * 8
    # The prompt is computed once, and after that no more than each beam's last block.
    assert tokens == [[26], *([length % 4 + 1] * 4 for length in range(26, 34))]

    # A later search finds those blocks only in a prefix cache.
    search(llm, BeamSearchParams(4, 1), [prompt])
    assert tokens[-1] == [2 if caching else 26]


def test_the_concurrency_limit_and_priorities_reach_the_scheduler(llm, model, monkeypatch):
    steps = []
    watch_steps(monkeypatch, lambda _, plan: steps.append({chunk.request.priority for chunk in plan.chunks}))
    check_search(llm, model, concurrency_limit=3, priority=[5, 6, 7, 8])
    assert steps == [{5, 6, 7}] * 7 + [{8}] * 7
    search(llm, priority=9)
    assert steps[-1] == {9}


@pytest.mark.parametrize("skip", [True, False])
def test_a_beam_has_vllms_fields(llm, skip):
    text = "<|start|>the answer"
    (output,) = llm.beam_search([text], BeamSearchParams(2, 4, skip_special_tokens=skip))
    tokenizer = llm.get_tokenizer()
    prompt = tokenizer.encode(text)
    assert len(output.sequences) == 2
    for beam in output.sequences:
        assert beam.orig_prompt == {"prompt": text, "prompt_token_ids": prompt}
        assert beam.text.startswith("the answer" if skip else text)
        assert beam.text.endswith(tokenizer.decode(beam.tokens[len(prompt) :], skip_special_tokens=skip))
        positions = zip(beam.logprobs, beam.tokens[len(prompt) :], strict=True)
        assert beam.cum_logprob == sum(candidates[token].logprob for candidates, token in positions)
    assert llm.beam_search([], PARAMS) == []


def test_an_interrupted_search_leaves_the_engine_usable(llm, model, monkeypatch):
    def interrupt(scheduler, plan):
        # This step's blocks have keys by now, and are never filled.
        if plan.step == 2:
            raise KeyboardInterrupt

    llm.reset_prefix_cache()
    with monkeypatch.context() as patch:
        watch_steps(patch, interrupt)
        with pytest.raises(KeyboardInterrupt):
            search(llm)
    assert not llm._engine.scheduler.has_work
    check_search(llm, model)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("beam_width", 0),
        ("beam_width", 11),
        ("beam_width", 2.0),
        ("max_tokens", 0),
        ("max_tokens", None),
        ("ignore_eos", "no"),
        ("temperature", -1),
        ("length_penalty", math.nan),
        ("length_penalty", "1"),
        ("skip_special_tokens", 1),
        ("include_stop_str_in_output", True),
        ("structured_outputs", {"regex": "a"}),
        ("allowed_token_ids", [1]),
        ("watermarking", True),
        ("top_p", 0.5),
    ],
)
def test_a_bad_parameter_is_refused_by_name(name, value):
    with pytest.raises(InputError, match=name):
        BeamSearchParams(**{"beam_width": 2, "max_tokens": 2, name: value})


def test_vllms_defaults_for_unsupported_parameters_are_taken():
    assert BeamSearchParams(3, 7, include_stop_str_in_output=False, structured_outputs=None) == PARAMS


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"params": SamplingParams()}, "params must be a BeamSearchParams"),
        ({"prompts": None}, "A prompt is text"),
        ({"prompts": ["a", ""]}, "A prompt has 0 tokens"),
        ({"prompts": ["a", {"prompt_token_ids": [5] * 512}]}, "A prompt has 512 tokens"),
        ({"prompts": [{"prompt_token_ids": [266]}]}, "outside the vocabulary"),
        ({"concurrency_limit": 0}, "concurrency_limit"),
        ({"priority": [1, 2]}, "priority"),
        ({"lora_request": "absent"}, "lora_request"),
    ],
)
def test_a_bad_call_is_refused_before_any_step(llm, arguments, message):
    step = llm._engine.scheduler.step
    with pytest.raises(InputError, match=message):
        llm.beam_search(**{"prompts": ["a"], "params": PARAMS, **arguments})
    assert llm._engine.scheduler.step == step


def test_without_chunked_prefill_the_longest_beam_must_fit_a_step(model):
    with pytest.warns(UserWarning, match="above 32 tokens is rejected"):
        llm = LLM(model, engine="trtllm", max_num_batched_tokens=32, max_num_seqs=8, num_blocks=64)
    check_search(llm, model)
    with pytest.raises(InputError, match="Lower max_tokens"):
        search(llm, BeamSearchParams(3, 8))
