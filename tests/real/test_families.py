"""SmolLM3, Phi-3, GPT-2 and BLOOM against transformers."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from testbed import LLM, InputError, SamplingParams
from testbed.real.models.attention.libraries import paged_backends
from testbed.real.worker.fusing import can_fuse
from tests.real.oracle import greedy_tokens
from tests.real.test_llm import PROMPTS, TIGHT
from tests.real.test_loader import edit_config
from tests.real.test_models import (
    assert_close,
    check_mixed_batches,
    expected_logits,
    load,
    poisoned_kv,
    random_tokens,
    step,
)
from tests.real.tiny import FAMILIES, make_tiny_llama

TOKENS = random_tokens(30, seed=0)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: make_tiny_llama(tmp_path_factory.mktemp(name), **config) for name, config in FAMILIES.items()}


def prompt_logits(model, kv=None):
    return step(model, poisoned_kv(model) if kv is None else kv, [(TOKENS, 0, list(range(8)))])[0]


@pytest.mark.parametrize("name", FAMILIES)
def test_chunks_and_decodes_give_transformers_logits(folders, name):
    for settings in ({}, {"attention_backend": "reference"}):
        check_mixed_batches(load(folders[name], **settings), folders[name])


@pytest.mark.parametrize(("name", "layout"), [*((name, {}) for name in FAMILIES), ("bloom", {"tp": 2})])
def test_tokens_are_transformers_under_chunking_preemption_and_prefix_hits(folders, name, layout):
    llm = LLM(folders[name], **TIGHT | {"num_blocks": 20} | layout)
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS * 2], params)
    llm.close()
    assert [output.outputs[0].token_ids for output in outputs] == greedy_tokens(folders[name], PROMPTS, 12) * 2
    assert any(output.num_cached_tokens for output in outputs)
    assert any(output.num_preemptions for output in outputs)


@pytest.mark.parametrize("name", ["gpt2", "bloom"])
def test_a_checkpoint_without_the_prefix_of_the_base_model_loads(folders, tmp_path, name):
    path = shutil.copytree(folders[name], tmp_path / name) / "model.safetensors"
    save_file({key.removeprefix("transformer."): tensor for key, tensor in load_file(path).items()}, path)
    assert_close(prompt_logits(load(path.parent)), expected_logits(folders[name], TOKENS))


@pytest.mark.parametrize("name", ["phi3-longrope", "gpt2", "bloom"])
def test_weights_quantised_on_loading_stay_near_transformers(folders, name):
    model = load(folders[name], quantization="int8", attention_backend="reference")
    expected = expected_logits(folders[name], TOKENS)
    assert 0 < torch.dist(prompt_logits(model), expected) < 0.05 * expected.norm()


@pytest.mark.parametrize("name", FAMILIES)
def test_gpu_kernels_that_compute_only_llama_are_passed_over(folders, name):
    model = load(folders[name])
    assert not can_fuse(model)
    assert bool(paged_backends(model)) == (name != "bloom")


@pytest.mark.parametrize(
    ("name", "changes", "settings", "words"),
    [
        ("smollm3", {"no_rope_layers": [1]}, {}, "no_rope_layers"),
        ("smollm3", {}, {"lora_modules": {"a": 4}}, "differ in their attention do not support adapters"),
        ("phi3", {}, {"lora_modules": {"a": 4}}, "fused projections do not support adapters"),
        ("phi3-longrope", {}, {"max_model_len": 129}, "LongRoPE's long factors.* Lower it to 128"),
        ("gpt2", {}, {"max_model_len": 513}, "limit of 512"),
        ("gpt2", {"activation_function": "relu"}, {}, "activation_function relu"),
        ("gpt2", {"scale_attn_weights": False}, {}, "scale_attn_weights"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, {}, "scale_attn_by_inverse_layer_idx"),
        ("bloom", {"apply_residual_connection_post_layernorm": True}, {}, "apply_residual_connection"),
        ("bloom", {}, {"lora_modules": {"a": 4}}, "ALiBi do not support adapters"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused_by_name(folders, tmp_path, name, changes, settings, words):
    folder = shutil.copytree(folders[name], tmp_path / name)
    edit_config(folder, **changes)
    with pytest.raises(InputError, match=words):
        LLM(folder, **settings)
