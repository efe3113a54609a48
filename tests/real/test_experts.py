import pytest
import torch

from testbed import LLM, InputError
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


@pytest.mark.parametrize(
    ("config", "settings", "words"),
    [({"mlp_only_layers": [0]}, {}, "dense layers among"), ({}, {"quantization": "int8"}, "quantised")],
)
def test_what_it_cannot_run_is_refused(tmp_path, config, settings, words):
    with pytest.raises(InputError, match=words):
        LLM(make_tiny_llama(tmp_path, **EXPERTS["qwen3"] | config), **settings)
