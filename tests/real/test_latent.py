"""DeepSeek-V2 and V3: latent attention, their routers, shared experts, and dense layers among the others."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from testbed import LLM, InputError
from testbed.kernels import cpu
from testbed.kernels.latent import reference
from testbed.kernels.latent.check import wrong_latent_kernels
from testbed.models.spec import ModelSpec
from testbed.real.models.checking import check_kernels
from testbed.real.models.config import parse_config
from tests.real.oracle import greedy_tokens
from tests.real.test_attention_kinds import PROMPTS, REFERENCE, TIGHT
from tests.real.test_experts import rounded_copy
from tests.real.tiny import DEEPSEEK, generated, make_tiny_llama


def make_deepseek(folder, name):
    make_tiny_llama(folder, **DEEPSEEK[name])
    # transformers starts the correction biases at zero.
    path = folder / "model.safetensors"
    weights = {key: weight.clone() for key, weight in load_file(path).items()}
    generator = torch.Generator().manual_seed(0)
    for key, weight in weights.items():
        if key.endswith("e_score_correction_bias"):
            weight.normal_(std=0.2, generator=generator)
    path.unlink()
    save_file(weights, path, metadata={"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def v3(tmp_path_factory):
    return make_deepseek(tmp_path_factory.mktemp("deepseek") / "v3", "v3")


@pytest.mark.parametrize("name", DEEPSEEK)
def test_tokens_equal_transformers_under_chunks_preemption_and_prefix_hits(tmp_path, name):
    folder = make_deepseek(tmp_path, name)
    expected = greedy_tokens(folder, PROMPTS, 12)
    assert len(set(expected[0])) > 3
    swapping = LLM(folder, **TIGHT, **REFERENCE, preemption_mode="swap")
    assert generated(swapping, PROMPTS, 12) == expected
    assert swapping._engine.tally["swapped_tokens"]

    llm = LLM(folder, **TIGHT, enable_prefix_caching=True)
    assert generated(llm, PROMPTS, 12) == expected
    generated(llm, PROMPTS[:1], 1)
    assert llm.generate([{"prompt_token_ids": PROMPTS[0]}])[0].num_cached_tokens == 20
    assert generated(llm, PROMPTS[:1], 12) == expected[:1]


def test_two_ranks_give_transformers_tokens(v3):
    llm = LLM(v3, tp=2, **TIGHT, **REFERENCE)
    assert generated(llm, PROMPTS, 12) == greedy_tokens(v3, PROMPTS, 12)
    llm.close()


def test_quantised_weights_give_transformers_tokens_on_the_rounded_weights(v3):
    llm = LLM(v3, quantization="int8", **TIGHT, **REFERENCE)
    assert generated(llm, PROMPTS[:1], 8) == greedy_tokens(rounded_copy(v3, "int8"), PROMPTS[:1], 8)
    check_kernels(llm._engine.model, 16, "CPU")


def test_the_cache_takes_the_bytes_that_the_simulator_counts(v3):
    model = LLM(v3, dtype="bfloat16", **TIGHT, **REFERENCE)._engine.model
    spec = ModelSpec.from_config("v3", "deepseek_v3", json.loads((v3 / "config.json").read_text()))
    simulated_values = sum(layer.mixer.cache_values_per_token(tp=1) for layer in spec.layers)
    assert model.kv_bytes_per_token == 2 * simulated_values == 2 * 3 * (32 + 8)
    assert model.layers[1].correction_bias.dtype == torch.float32


def test_a_prompt_in_several_tiles_gives_the_same_tokens(v3, monkeypatch):
    monkeypatch.setattr(reference, "_TILE_SCORES", 200)
    assert generated(LLM(v3, **TIGHT, **REFERENCE), PROMPTS[:1], 4) == greedy_tokens(v3, PROMPTS[:1], 4)


def test_the_cpus_kernel_matches_the_reference_at_deepseeks_sizes():
    assert wrong_latent_kernels(cpu, torch.empty(0, dtype=torch.bfloat16), 20, 512, 64, block_size=16) == []


def test_the_start_up_check_names_a_kernel_that_differs(monkeypatch):
    def without_scale(query, cache, batch, rank, scale):
        return reference.attend(query, cache, batch, rank, 1.0)

    monkeypatch.setattr("testbed.kernels.latent.cpu.attend", without_scale)
    assert wrong_latent_kernels(cpu, torch.empty(0), 4, 32, 8, block_size=16) == ["the results of latent attention"]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"topk_method": "greedy"}, "topk_method"),
        ({"n_group": 5}, "n_group"),
        ({"topk_group": 5}, "topk_group"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"architectures": ["DeepseekV2ForCausalLM"]}, "norm_topk_prob"),
        ({"sliding_window": 8, "layer_types": ["sliding_attention"] * 3}, "sliding_window"),
    ],
)
def test_a_config_that_would_compute_something_else_is_refused_by_name(v3, changes, named):
    with pytest.raises(InputError, match=named):
        parse_config(json.loads((v3 / "config.json").read_text()) | changes, {})


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype"),
        ({"lora_modules": {"a": "random:4"}}, "--lora-modules"),
        ({"kv_tier": "host"}, "--kv-tier"),
        ({"tensor_parallel_size": 3}, "32 units of shared experts. Choose from: 1, 2, 4"),
    ],
)
def test_what_it_cannot_run_is_refused_by_name(v3, settings, named):
    with pytest.raises(InputError, match=named):
        LLM(v3, **settings, **REFERENCE)
