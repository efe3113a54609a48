import json
import random
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy import stats
from transformers import AutoModelForCausalLM

from testbed import LLM, InputError, SamplingParams, benchmark, simulate
from testbed.real.speculation import speculator, verification
from tests.policy.controlling import Erratic
from tests.real.oracle import greedy_tokens
from tests.real.test_llm import GREEDY, PROMPTS, TIGHT, generate
from tests.real.tiny import make_tiny_llama

COUNT, HIDDEN, VOCAB = 3, 64, 266
pytestmark = pytest.mark.filterwarnings("ignore:The KV pool holds")


def noise(*shape):
    return torch.randn(shape) * shape[-1] ** -0.5


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    """Random heads, in the files and under the names that their authors publish."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("proposers")
    (folder / "medusa").mkdir()
    (folder / "medusa/config.json").write_text('{"medusa_num_heads": 2, "medusa_num_layers": 1}')
    shapes = {"0.linear.weight": (HIDDEN, HIDDEN), "0.linear.bias": (HIDDEN,), "1.weight": (VOCAB, HIDDEN)}
    heads = {f"{head}.{name}": noise(*shape) for head in range(COUNT) for name, shape in shapes.items()}
    torch.save(heads, folder / "medusa/medusa_lm_head.pt")
    stored = make_tiny_llama(folder / "eagle", seed=1, num_hidden_layers=1) / "model.safetensors"
    absent = ("lm_head.weight", "model.norm.weight", "model.layers.0.input_layernorm.weight")
    layer = {name.removeprefix("model."): tensor for name, tensor in load_file(stored).items() if name not in absent}
    joined = {"fc.weight": noise(HIDDEN, 2 * HIDDEN), "fc.bias": noise(HIDDEN)}
    torch.save(layer | joined, folder / "eagle/pytorch_model.bin")
    stored.rename(folder / "eagle/layer")
    make_tiny_llama(folder / "draft_model", seed=2, num_hidden_layers=1)
    methods = {name: {"model": str(folder / name)} for name in ("medusa", "eagle", "draft_model")}
    methods["ngram"] = {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
    return {name: {"method": name, "num_speculative_tokens": COUNT, **config} for name, config in methods.items()}


def drafting(model, config, **settings):
    """Whatever the proposer has not written is NaN."""
    llm = LLM(model, speculative_config=config, async_scheduling=False, **settings)
    with torch.inference_mode():
        for cache in llm._engine._speculator._cache:
            cache.fill_(torch.nan)
    return llm


def by_itself(tiny, **settings):
    return drafting(tiny, {"model": str(tiny), "num_speculative_tokens": COUNT}, **settings)


@pytest.fixture
def judged(monkeypatch):
    """Each step's drafts, with the tokens before them."""
    seen, draft = [], speculator.Speculator.draft

    def noting(self, plan, states, on_device):
        draft(self, plan, states, on_device)
        for chunk in plan.chunks:
            if chunk.drafts:
                state = states[chunk.request]
                seen.append((state.token_ids.copy(), state.drafts[: chunk.drafts]))

    monkeypatch.setattr(speculator.Speculator, "draft", noting)
    return seen


@pytest.fixture(scope="module")
def expected(tiny):
    return greedy_tokens(tiny, PROMPTS, 20)


@pytest.mark.parametrize("mode", ["recompute", "swap"])
@pytest.mark.parametrize("method", ["ngram", "draft_model", "medusa", "eagle"])
def test_greedy_output_is_transformers_with_every_proposer(tiny, configs, expected, method, mode):
    llm = drafting(tiny, configs[method], preemption_mode=mode, **TIGHT)
    for _ in range(2):
        assert [answer.token_ids for answer in generate(llm, GREEDY)] == expected
    assert llm._engine.tally["draft_tokens"] > llm._engine.tally["accepted_tokens"]
    assert llm._engine.scheduler.load[3] > 0


@pytest.mark.parametrize("method", ["ngram", "medusa", "eagle"])
def test_a_policy_may_pause_and_preempt_requests_that_have_drafts(tiny, configs, expected, method):
    llm = drafting(tiny, configs[method], scheduler=Erratic, **TIGHT)
    assert [answer.token_ids for answer in generate(llm, GREEDY)] == expected


@pytest.mark.parametrize("mode", ["recompute", "swap"])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_model_accepts_all_of_its_own_drafts_after_hits_preemptions_and_forks(tiny, expected, mode, backend):
    llm = by_itself(tiny, preemption_mode=mode, attention_backend=backend, **TIGHT)
    assert [answer.token_ids for answer in generate(llm, GREEDY)] == expected
    for prompt, answer in zip(PROMPTS, expected, strict=True):
        generate(llm, GREEDY, [prompt])
        generate(llm, SamplingParams(n=2, top_k=1, max_tokens=9, ignore_eos=True), [prompt + answer + [5]])
    assert llm._engine.tally["accepted_tokens"] == llm._engine.tally["draft_tokens"] > 200


def test_rejected_drafts_never_reach_the_prefix_cache(tiny, configs, judged):
    llm = drafting(tiny, configs["draft_model"], block_size=1)
    (answer,) = generate(llm, GREEDY, PROMPTS[:1])
    known, drafts = judged[0]
    assert drafts[0] != answer.token_ids[1]
    assert llm.generate({"prompt_token_ids": [*known, *drafts, 5]}, GREEDY)[0].num_cached_tokens == len(known)


def test_every_sampling_setting_acts_as_without_drafts(tiny, expected):
    varied = [
        {"temperature": 0.3, "seed": 1, "n": 2},
        {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.4},
        {"temperature": 0, "stop_token_ids": [expected[2][2]]},
        {"temperature": 0, "stop_token_ids": expected[3][:6], "min_tokens": 4},
        {"temperature": 0, "logprobs": 2},
        {"top_p": 0.2, "seed": 5, "logit_bias": {9: 2}},
    ]
    prompts, params = [{"prompt_token_ids": ids} for ids in PROMPTS], [SamplingParams(**values) for values in varied]
    ours, plain = (
        [
            (answer.token_ids, answer.text, answer.finish_reason, [list(top) for top in answer.logprobs or ()])
            for output in llm.generate(prompts, params)
            for answer in output.outputs
        ]
        for llm in (by_itself(tiny, **TIGHT), LLM(tiny))
    )
    assert ours == plain
    assert len(ours[3][0]) == 3


@pytest.mark.parametrize(
    ("lenience", "runs_ahead"), [(0, False), (0, True), (0.3, False)], ids=["exact", "as on a GPU", "wrong on purpose"]
)
@torch.no_grad()
def test_sampling_keeps_the_models_distribution(tiny, monkeypatch, lenience, runs_ahead):
    oracle, chances, samples = AutoModelForCausalLM.from_pretrained(tiny), {(): 1.0}, 1500
    for _ in range(4):
        best = {path: oracle(torch.tensor([[*PROMPTS[0], *path]])).logits[0, -1].topk(2) for path in chances}
        chances = {
            (*path, token): chances[path] * share
            for path, (logits, ids) in best.items()
            for token, share in zip(ids.tolist(), logits.double().softmax(0).tolist(), strict=True)
        }
    accepts, luck = verification._accepts, random.Random(0).random

    def lenient(scheduled, position):
        if position < scheduled.chunk.drafts and luck() < lenience:
            scheduled.state.token_ids[-1] = scheduled.state.drafts[position]
        return accepts(scheduled, position)

    monkeypatch.setattr(verification, "_accepts", lenient)
    llm, params = by_itself(tiny), SamplingParams(top_k=2, max_tokens=4, ignore_eos=True, n=samples)
    llm._engine.runner.runs_ahead = runs_ahead
    counts = Counter(
        tuple(answer.token_ids) for answer in llm.generate({"prompt_token_ids": PROMPTS[0]}, params)[0].outputs
    )
    fit = stats.chisquare([counts[path] for path in chances], [samples * chance for chance in chances.values()])
    assert fit.pvalue < 1e-6 if lenience else fit.pvalue > 0.01
    assert 0.2 < llm._engine.tally["accepted_tokens"] / llm._engine.tally["draft_tokens"] < 0.9


def test_ngram_drafts_what_followed_the_longest_ending(tiny, configs, judged):
    generate(drafting(tiny, configs["ngram"]), SamplingParams(top_k=3, max_tokens=80, ignore_eos=True))
    for known, drafts in judged:
        ends = (end for n in (3, 2, 1) for end in range(n, len(known)) if known[end - n : end] == known[-n:])
        assert drafts == known[next(ends) :][: len(drafts)]
    assert len(judged) > 50


@pytest.mark.parametrize("layout", ["original", "converted"])
@torch.no_grad()
def test_medusa_drafts_what_its_heads_say(tiny, configs, judged, layout, tmp_path):
    config, model = configs["medusa"], AutoModelForCausalLM.from_pretrained(tiny).model
    heads = torch.load(f"{config['model']}/medusa_lm_head.pt")
    if layout == "converted":
        names = {"0.linear.weight": "blocks.{}.layers.0.weight", "0.linear.bias": "blocks.{}.layers.0.bias"}
        renamed = {names.get(key[2:], "lm_heads.{}.weight").format(key[0]): tensor for key, tensor in heads.items()}
        save_file(renamed, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text("{}")
        config = config | {"model": str(tmp_path)}
    generate(drafting(tiny, config, **TIGHT), GREEDY)
    for known, drafts in judged[::5]:
        state = model(torch.tensor([known[:-1]])).last_hidden_state[0, -1]
        for head, draft in enumerate(drafts):
            inner = heads[f"{head}.0.linear.weight"] @ state + heads[f"{head}.0.linear.bias"]
            assert draft == (heads[f"{head}.1.weight"] @ (state + torch.nn.functional.silu(inner))).argmax()
    assert len(judged) > 50


@pytest.mark.parametrize("settings", [{"enable_prefix_caching": False, "preemption_mode": "swap"}, {"max_num_seqs": 1}])
@torch.no_grad()
def test_eagle_drafts_what_a_transformers_layer_with_its_weights_says(tiny, configs, judged, settings):
    folder, target = configs["eagle"]["model"], AutoModelForCausalLM.from_pretrained(tiny)
    head = type(target.model)(type(target.config).from_pretrained(folder)).eval()
    head.norm = head.layers[0].input_layernorm = torch.nn.Identity()
    head.fc = torch.nn.Linear(2 * HIDDEN, HIDDEN)
    head.load_state_dict(torch.load(f"{folder}/pytorch_model.bin"))
    generate(drafting(tiny, configs["eagle"], **TIGHT | settings), GREEDY)
    for known, drafts in judged[::5]:
        states, tokens = target.model(torch.tensor([known[:-1]])).last_hidden_state, known[1:]
        for draft in drafts:
            joined = head.fc(torch.cat([target.model.embed_tokens(torch.tensor([tokens])), states], dim=-1))
            guess = head(inputs_embeds=joined).last_hidden_state[:, -1:]
            assert draft == target.lm_head(guess).argmax()
            states, tokens = torch.cat([states, guess], dim=1), [*tokens, draft]
    assert len(judged) > 50


def test_the_simulator_takes_acceptance_from_a_measured_run(tiny, configs, tmp_path):
    (text := tmp_path / "text").write_text("the rain in the north and an inn on the other river " * 40)
    load = {"input_len": 40, "output_len": 120, "max_num_seqs": 8}
    config = {"method": "ngram", "num_speculative_tokens": COUNT, "prompt_lookup_max": 1}
    run = benchmark(model=tiny, prompt_text=text, speculative_config=config, num_prompts=30, **load)
    assert any("async scheduling off" in warning for warning in run.summary["warnings"])
    assert not any("random tokens" in warning for warning in run.summary["warnings"])
    config = {"measured": str(run.path), "num_speculative_tokens": COUNT}
    predicted = simulate(speculative_config=config, num_prompts=300, **load).summary
    assert predicted["draft_tokens"] / 10 == pytest.approx(run.summary["draft_tokens"], rel=0.05)
    assert predicted["acceptance_by_position"] == pytest.approx(run.summary["acceptance_by_position"], abs=0.02)
    assert 1 < predicted["mean_accepted_length"] == pytest.approx(run.summary["mean_accepted_length"], rel=0.03)
    with pytest.raises(InputError, match="measured only 3 drafts"):
        simulate(speculative_config=config | {"num_speculative_tokens": 4})


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        ("ngram", {"method": "eagle3"}, "method eagle3"),
        ("ngram", {"acceptance_rate": 0.5}, "acceptance_rate does not apply"),
        ("ngram", {"prompt_lookup_min": 4}, "above prompt_lookup_max"),
        ("ngram", {"draft_tensor_parallel_size": 1}, "draft_tensor_parallel_size is not supported"),
        ("eagle", {"model": None}, "give a model"),
        ("eagle", {"method": "medusa"}, "Check the method"),
        ("medusa", {"method": None}, "give the method"),
        ("medusa", {"num_speculative_tokens": 4}, "only 3 heads"),
    ],
)
def test_what_cannot_draft_is_refused(tiny, configs, method, changes, message):
    with pytest.raises(InputError, match=f"--speculative-config: .*{message}"):
        LLM(tiny, speculative_config=json.dumps(configs[method] | changes))


def test_quantised_heads_are_refused(tiny, configs, tmp_path):
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    with pytest.raises(InputError, match="quantised heads"):
        LLM(tiny, speculative_config=configs["eagle"] | {"model": str(tmp_path)})


def test_a_pickle_of_heads_is_never_run(tiny, configs, tmp_path):
    class Planted:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "config.json").write_text("{}")
    torch.save({"0.0.weight": Planted()}, tmp_path / "medusa_lm_head.pt")
    with pytest.raises(InputError, match="more than tensors"):
        LLM(tiny, speculative_config=configs["medusa"] | {"model": str(tmp_path)})
    assert not (tmp_path / "ran").exists()
