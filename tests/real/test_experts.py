import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from testbed import LLM
from testbed.kernels.quantization import concatenate, dequantize, quantize
from testbed.real.models.checking import check_kernels
from tests.kernels.cases import grouped_product_differs
from tests.real.oracle import greedy_tokens
from tests.real.test_gpu_path import Watch, add_all, as_on_a_gpu, on_meta  # noqa: F401
from tests.real.test_llm import PROMPTS, TIGHT
from tests.real.tiny import EXPERTS, generated, make_tiny_llama


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("config", EXPERTS.values(), ids=EXPERTS)
def test_a_mixture_gives_transformers_tokens(tmp_path, config, backend):
    folder = make_tiny_llama(tmp_path, **config)
    assert generated(LLM(folder, attention_backend=backend, **TIGHT), PROMPTS, 12) == greedy_tokens(folder, PROMPTS, 12)


def test_the_cpus_grouped_product_matches_the_reference_in_bfloat16():
    assert not grouped_product_differs("cpu", torch.bfloat16, "cpu")


def test_on_a_gpu_the_routing_stays_on_the_device(tmp_path, on_meta):  # noqa: F811
    add_all(engine := as_on_a_gpu(make_tiny_llama(tmp_path, **EXPERTS["mixtral"]), on_meta), 3)
    with Watch() as watch:
        engine.runner.start(engine.scheduler.next_plan(0), engine._states, engine.scheduler.running)
    assert watch.violations == []


@pytest.mark.parametrize("dense_layers", [[1], [0, 2]], ids=str)
def test_dense_layers_among_experts_give_transformers_tokens(tmp_path, dense_layers):
    folder = make_tiny_llama(tmp_path, **EXPERTS["qwen3"], num_hidden_layers=3, mlp_only_layers=dense_layers)
    assert generated(LLM(folder, **TIGHT), PROMPTS[3:], 8) == greedy_tokens(folder, PROMPTS[3:], 8)


def rounded_copy(folder, name, split=()):
    """The model with its layers' weights as that format leaves them, but for the router's.

    Two ranks each quantise their half of the inputs of the projections in `split`.
    """
    weights = load_file(folder / "model.safetensors")
    for key, weight in weights.items():
        if "_proj" in key or ".experts." in key:
            parts = weight.chunk(2 if key.split(".")[-2] in split else 1, dim=1)
            weights[key] = torch.cat([dequantize(*concatenate([quantize(part, name)])) for part in parts], dim=1)
    copy = shutil.copytree(folder, folder.with_name("rounded"))
    save_file(weights, copy / "model.safetensors", metadata={"format": "pt"})
    return copy


@pytest.mark.parametrize(
    ("family", "name", "settings", "split"),
    [
        ("mixtral", "fp8", {"attention_backend": "reference"}, ()),
        ("qwen3", "w4a16", {"attention_backend": "cpu"}, ()),
        ("mixtral", "int8", {"attention_backend": "reference", "tp": 2}, ("o_proj", "w2")),
        ("qwen3", "w4a16", {"attention_backend": "reference", "tp": 2, "enable_expert_parallel": True}, ("o_proj",)),
    ],
    ids=["reference", "cpu", "sliced", "expert-parallel"],
)
def test_quantised_experts_give_transformers_tokens_on_the_rounded_weights(tmp_path, family, name, settings, split):
    folder = make_tiny_llama(tmp_path / "plain", **EXPERTS[family])
    llm = LLM(folder, quantization=name, num_blocks=64, **settings)
    assert generated(llm, PROMPTS[3:], 8) == greedy_tokens(rounded_copy(folder, name, split), PROMPTS[3:], 8)
    check_kernels(llm._engine.model, 16, "CPU")
    llm.close()
