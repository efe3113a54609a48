"""Random loads through a whole engine, whose every attention call is compared with the reference."""

import random
from collections import Counter

import pytest
import torch

from testbed import LLM, SamplingParams
from testbed.config.settings import Settings
from testbed.kernels import reference
from testbed.kernels.attention.routing import Routes
from testbed.real.models.attention.libraries import select_attention_libraries
from testbed.real.worker.graphs.sizes import GraphSizes
from testbed.real.worker.loaded_model import LoadedModel
from tests.kernels import library_stand_ins as stand_ins
from tests.kernels.test_attention_libraries import small_libraries  # noqa: F401
from tests.real.tiny import make_tiny_llama

LIMITS = {"block_size": 16, "num_blocks": 14, "max_model_len": 128, "max_num_batched_tokens": 48, "max_num_seqs": 6}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1}


@pytest.fixture
def compared(monkeypatch, small_libraries):  # noqa: F811
    """Compares each call's lengths on the host with those on the device, and its result with the reference's."""
    counts = Counter()
    prepare = Routes.prepare

    def comparing(routes, batch, window, own):
        if batch.host:
            assert batch.host == (batch.query_start.tolist(), batch.seq_lens.tolist())
        attend = prepare(routes, batch, window, own)

        def attend_and_compare(*tensors):
            output = attend(*tensors)
            is_real = (batch.seq_lens > 0).repeat_interleave(batch.query_start.diff())
            expected = reference.paged_attention(*tensors, batch, window)
            torch.testing.assert_close(output[is_real], expected[is_real], atol=4e-3, rtol=4e-3)
            counts["calls"] += 1
            return output

        return attend_and_compare

    monkeypatch.setattr(Routes, "prepare", comparing)
    monkeypatch.setattr(LoadedModel, "_graph_sizes", lambda _, *limits: GraphSizes.under_limits(*limits))
    for module in ("flash_attn_interface", "flashinfer"):
        stand_ins.install(monkeypatch, module)
    return counts


def engine_on(folder, name, **settings):
    """Returns an engine that pads steps and queues them ahead, as on a GPU."""
    llm = LLM(folder, device="cpu", attention_backend="reference", dtype="float16", **LIMITS | settings)
    engine = llm._engine
    engine.runner.runs_ahead = True
    engine.runner.executor.kv.data.zero_()
    select_attention_libraries(engine.model, Settings(attention_backend=name, block_size=16, max_model_len=128))
    return llm


def random_load(llm, seed, count):
    """Runs prompts of any length, with prefix hits, repeats for drafts to match, and forks."""
    draw = random.Random(seed)
    shared = draw.choices(range(3, 40), k=80)
    prompts = []
    params = []
    for _ in range(count):
        suffix = draw.choices(range(3, 40), k=draw.choice([1, 2, draw.randint(3, 40)]))
        prompts.append({"prompt_token_ids": shared[: draw.choice([0, 16, draw.randint(1, 80)])] + suffix})
        params.append(SamplingParams(n=draw.choice([1, 1, 2]), seed=1, max_tokens=draw.randint(1, 6), ignore_eos=True))
    llm.generate(prompts, params)


@pytest.mark.parametrize(
    ("name", "window", "settings"),
    [
        ("torch_flash", 24, {"kv_cache_dtype": "fp8"}),
        ("cudnn", None, {"preemption_mode": "swap"}),
        ("flash_attn", None, {"speculative_config": NGRAM, "async_scheduling": False}),
        ("flashinfer", 24, {}),
    ],
)
def test_every_step_of_a_random_load_agrees_with_the_reference(tmp_path, compared, name, window, settings):
    folder = make_tiny_llama(tmp_path, family="mistral", head_dim=64, sliding_window=window, num_hidden_layers=1)
    llm = engine_on(folder, name, **settings)
    stand_ins.calls.clear()
    compared.clear()
    random_load(llm, seed=0, count=8)
    assert compared["calls"] > 8
    assert stand_ins.calls[name] > 3
