"""The start-up choice of fused layers, with stand-ins. tests/kernels/test_triton.py runs the real kernels."""

import time
from itertools import count

import pytest
import torch

from testbed.kernels.choosing import choices_made, forget_choices
from tests.real.test_models import BLOCK_SIZE, load, poisoned_kv, step
from tests.real.tiny import EXPERTS, make_tiny_llama

pytest.importorskip("triton")

from testbed.real.worker import fusing

CANDIDATES = {name: fusing.ProductSettings(4, index, 4, False) for index, name in enumerate(("good", "wrong", "racy"))}


class StandInCheck:
    def __init__(self, *sizes):
        pass

    def products_are_right(self, tokens, settings):
        return settings != CANDIDATES["wrong"]

    def attention_is_right(self, overlaps):
        return True


class StandInLayers:
    """Gives zeros, at once for one token of a short context. The racy candidate gives something new each time."""

    def __init__(self, layers, attention, settings):
        self.settings = settings
        self.calls = count()

    def takes(self, tokens):
        return tokens in self.settings

    def run(self, x, residual, rotation, kv, batch, wanted):
        if len(x) > 1 or batch.seq_lens.max() > 1024:
            time.sleep(0.05)
        if self.settings[len(x)] == CANDIDATES["racy"]:
            residual[:, next(self.calls)] = 1
        return torch.zeros_like(x), residual


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch, tmp_path):
    monkeypatch.setenv("TESTBED_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.setattr(fusing, "FusedCheck", StandInCheck)
    monkeypatch.setattr(fusing, "FewTokenLayers", StandInLayers)
    forget_choices()


def try_fusing(model, monkeypatch):
    # The clock counts sleeps, and calls to the unfused layers, so that a busy machine changes nothing.
    clock = {"now_s": 0.0}

    def sleep(seconds):
        clock["now_s"] += seconds

    def read_clock():
        sleep(1e-4)
        return clock["now_s"]

    silu_and_multiply = model.ops.silu_and_multiply
    monkeypatch.setattr(model.ops, "silu_and_multiply", lambda x: sleep(0.005) or silu_and_multiply(x))
    monkeypatch.setattr(time, "sleep", sleep)
    monkeypatch.setattr(time, "perf_counter", read_clock)

    fusing.try_fusing(model, BLOCK_SIZE, CANDIDATES)


def test_layers_that_lose_on_a_long_context_are_not_fused(tmp_path, monkeypatch):
    try_fusing(
        load(make_tiny_llama(tmp_path, max_position_embeddings=2048), attention_backend="reference"), monkeypatch
    )
    (one_token,) = choices_made()
    (short_s, long_s), (unfused_short_s, unfused_long_s) = one_token.times_s["good"], one_token.times_s["unfused"]
    assert short_s < unfused_short_s and long_s > unfused_long_s
    assert one_token.picked == "unfused"


def test_layers_are_fused_only_where_that_is_right_and_faster(tmp_path, monkeypatch):
    model = load(make_tiny_llama(tmp_path), attention_backend="reference")
    try_fusing(model, monkeypatch)

    one_token, two_tokens = choices_made()
    assert (one_token.picked, set(one_token.passed_over)) == ("good", {"wrong", "racy"})
    assert (two_tokens.picked, set(two_tokens.times_s)) == ("unfused", {"unfused", "good"})
    ran_fused = [not step(model, poisoned_kv(model), [(tokens, 0, [1])])[0].any() for tokens in ([7], [7, 8])]
    assert ran_fused == [True, False]


@pytest.mark.parametrize(("overrides", "flags"), [(EXPERTS["qwen3"], {}), ({}, {"quantization": "int8"})])
def test_experts_and_quantized_weights_are_not_tried(tmp_path, overrides, flags):
    model = load(make_tiny_llama(tmp_path, **overrides), attention_backend="reference", **flags)
    fusing.try_fusing(model, BLOCK_SIZE, CANDIDATES)
    assert choices_made() == []
