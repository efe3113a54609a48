"""The choice of products for quantised matrices, with stand-ins for a GPU's, and quantised activations in a model."""

import time

import pytest
import torch
from transformers import AutoModelForCausalLM

from testbed import LLM, InputError
from testbed.config.settings import Settings
from testbed.kernels import choosing, reference
from testbed.kernels.products import Product, RowRange
from testbed.kernels.quantization import concatenate, dequantize, quantize, round_activations
from testbed.real.models import products
from testbed.real.models.loader import load_model
from testbed.real.models.products import choose_products
from tests.real.test_llm import PROMPTS
from tests.real.tiny import EXPERTS, generated, make_tiny_llama

FEW = RowRange(1, 2, 128)
MANY = RowRange(129, 130, None)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return make_tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def fresh_trials(tmp_path, monkeypatch):
    """A clock that only the stand-ins move, so that no test depends on the machine's speed."""
    clock = [0.0]
    monkeypatch.setenv("TESTBED_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(StandIn, "clock", clock, raising=False)
    monkeypatch.setattr(products, "_MIN_W8A8_WEIGHTS", 1)
    choosing.forget_choices()


class StandIn:
    """A product that takes so many seconds, whose result is scaled by `gain`."""

    def __init__(self, seconds, rounds=False, gain=1.0):
        self.seconds, self.rounds, self.gain = seconds, rounds, gain

    def __call__(self, x, matrix, *starts):
        self.clock[0] += self.seconds
        taken = round_activations(x, matrix.weight.dtype) if self.rounds else x
        return (reference.grouped_linear if starts else reference.linear)(taken, matrix, *starts) * self.gain


class SlowOps:
    linear = grouped_linear = StandIn(1.0)


def fails(*_):
    raise RuntimeError("no kernel image")


OFFER = {
    FEW: {
        "slow": Product(StandIn(2.0)),
        "wrong": Product(StandIn(0.1, gain=1.1)),
        "rounds in secret": Product(StandIn(0.1, rounds=True)),
        "raises": Product(fails),
    },
    MANY: {"quick": Product(StandIn(0.8)), "W8A8": Product(StandIn(0.5, rounds=True), quantizes_activations=True)},
}


def choose_for(folder, offer=OFFER, **flags):
    settings = Settings(model=str(folder), quantization="fp8", attention_backend="reference", **flags)
    model, _ = load_model(settings, torch.device("cpu"))
    return model, choose_products(settings, model.config, model.weights, SlowOps(), lambda kind: offer)


@pytest.mark.usefixtures("fresh_trials")
@pytest.mark.parametrize(
    ("flag", "few", "many", "said"),
    [
        (None, "widening", "W8A8", {"quantized_activations": "in some products"}),
        (False, "widening", "quick", {}),
        (True, "widening of rounded activations", "W8A8", {"quantized_activations": "in all products"}),
    ],
)
def test_each_range_takes_the_fastest_right_product_that_the_flag_allows(tiny, flag, few, many, said):
    model, ops = choose_for(tiny, quantize_activations=flag)

    assert [choice.picked for choice in choosing.choices_made()] == [few, many] * 4
    assert ops.describe() == said
    down = model.layers[1].down
    for rows, is_rounded in ((128, flag is True), (129, flag is not False), (900, flag is not False)):
        x = torch.randn(rows, 96)
        taken = round_activations(x, torch.uint8) if is_rounded else x
        assert torch.equal(ops.linear(x, down), reference.linear(taken, down))


def race(w8a8, other_s):
    """Offers both products for all numbers of rows."""
    both = {"other": Product(StandIn(other_s)), "W8A8": Product(w8a8, quantizes_activations=True)}
    return {FEW: both, MANY: both}


@pytest.mark.usefixtures("fresh_trials")
@pytest.mark.parametrize(("w8a8_s", "other_s"), [(0.50, 0.51), (0.51, 0.50)])
def test_a_close_race_does_not_decide_whether_activations_are_quantised(tiny, monkeypatch, w8a8_s, other_s):
    # Of the four kinds of matrix, qkv and gate_up reach it.
    monkeypatch.setattr(products, "_MIN_W8A8_WEIGHTS", 128 * 64)
    choose_for(tiny, race(StandIn(w8a8_s, rounds=True), other_s))

    assert [choice.picked for choice in choosing.choices_made()] == ["other", "W8A8", "other", "other"] * 2


@pytest.mark.usefixtures("fresh_trials")
@pytest.mark.parametrize("w8a8", [fails, StandIn(2.0, rounds=True), StandIn(0.1, rounds=True, gain=1.1)])
def test_by_default_w8a8_that_is_broken_or_slow_leaves_the_activations_alone(tiny, w8a8):
    _, ops = choose_for(tiny, race(w8a8, 0.5))

    assert [choice.picked for choice in choosing.choices_made()] == ["other", "widening"] * 4
    assert ops.describe() == {}


@pytest.mark.usefixtures("fresh_trials")
def test_experts_have_trials_too_and_the_faulty_are_named(tmp_path):
    model, ops = choose_for(make_tiny_llama(tmp_path, **EXPERTS["mixtral"]))

    *_, few, many = choosing.choices_made()
    assert many.describe().startswith("down of 64 by 96, 129 rows or more: W8A8 (2.00 times")
    assert list(few.passed_over) == ["wrong", "rounds in secret", "raises"]
    x, down, starts = torch.randn(129, 96), model.layers[0].down, torch.tensor([0, 1, 1, 4, 129])
    expected = reference.grouped_linear(round_activations(x, torch.uint8), down, starts)
    assert torch.equal(ops.grouped_linear(x, down, starts), expected)


def test_quantised_activations_give_the_tokens_of_transformers_with_rounded_inputs(tiny):
    def round_input(_, arguments):
        step = arguments[0].abs().amax(-1, keepdim=True) / 448
        return (arguments[0] / step).to(torch.float8_e4m3fn).float() * step

    def tokens():
        prompt = torch.tensor([PROMPTS[3]])
        return oracle.generate(prompt, do_sample=False, min_new_tokens=12, max_new_tokens=12)[0, -12:].tolist()

    oracle = AutoModelForCausalLM.from_pretrained(tiny)
    oracle.generation_config.eos_token_id = None
    projections = [module for name, module in oracle.named_modules() if name.endswith("_proj")]
    for module in projections:
        module.weight.data = dequantize(*concatenate([quantize(module.weight.data, "fp8")]))
    weights_only = tokens()
    for module in projections:
        module.register_forward_pre_hook(round_input)
    llm = LLM(tiny, quantization="fp8", quantize_activations=True, attention_backend="reference", num_blocks=64)

    assert generated(llm, [PROMPTS[3]], 12) == [tokens()] != [weights_only]
    assert llm._engine.hardware["quantized_activations"] == "in all products"


@pytest.mark.parametrize("name", [None, "w4a16"])
def test_the_flag_needs_8_bit_weights(tiny, name):
    with pytest.raises(InputError, match="--quantize-activations needs int8 or fp8"):
        LLM(tiny, quantization=name, quantize_activations=True)
