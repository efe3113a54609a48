"""compressed-tensors checkpoints, written by that package, against what it makes of them itself."""

import json
import re
import shutil
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from testbed import LLM, InputError
from testbed.config.settings import Settings
from testbed.real.models.quantizing import activation_rule
from tests.real.oracle import greedy_tokens
from tests.real.quantized import assert_same_matrices, load, notices, replace_tensors
from tests.real.test_llm import PROMPTS
from tests.real.test_loader import edit_config, hub  # noqa: F401
from tests.real.tiny import EXPERTS, generated, make_tiny_llama

pytest.importorskip("compressed_tensors", reason="it is in the dev extra")

from compressed_tensors import quantization as theirs
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.lifecycle.forward import forward_quantize
from compressed_tensors.quantization.utils import calculate_qparams

UP = "model.layers.1.mlp.up_proj"
WEIGHTS = {
    "int8-channel": {"num_bits": 8, "strategy": "channel"},
    "int4-channel": {"num_bits": 4, "strategy": "channel"},
    "int4-naive": {"num_bits": 4, "group_size": 32},
    "fp8-channel": {"num_bits": 8, "type": "float", "strategy": "channel"},
    "int4-naive-asymmetric": {"num_bits": 4, "group_size": 32, "symmetric": False},
    "int8-asymmetric": {"num_bits": 8, "group_size": 64, "symmetric": False},
    "fp8-block": {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [32, 64]},
}


def compress(model, scheme, layout=None, ignore=("lm_head",)):
    """Quantises a model in place, and returns its compressor."""
    theirs.apply_quantization_config(
        model, theirs.QuantizationConfig(config_groups={"group_0": scheme}, ignore=list(ignore))
    )
    for layer in (module for module in model.modules() if hasattr(module, "weight_scale")):
        groups = layer.weight.data.reshape(*layer.weight_scale.shape, -1)
        if block := scheme.weights.block_structure:
            groups = layer.weight.data.unfold(0, block[0], block[0]).unfold(1, block[1], block[1]).flatten(2)
        scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
        layer.weight_scale.data, layer.weight_zero_point.data = scales, zeros
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=layout)
    compressor.compress_model(model)
    return compressor


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Gives the folder of a preset or of one of WEIGHTS, and its weights as the package reads them."""
    plain = make_tiny_llama(tmp_path_factory.mktemp("plain"), hidden_size=128, intermediate_size=256)

    @cache
    def write(name, ignore=("lm_head",)):
        scheme = (
            theirs.QuantizationScheme(targets=["Linear"], weights=WEIGHTS[name])
            if name in WEIGHTS
            else theirs.preset_name_to_scheme(name, ["Linear"])
        )
        model = AutoModelForCausalLM.from_pretrained(plain)
        compressor = compress(model, scheme, "naive-quantized" if "naive" in name else None, ignore)
        folder = shutil.copytree(plain, tmp_path_factory.mktemp("written") / name)
        save_file(model.state_dict(), folder / "model.safetensors")
        compressor.update_config(folder)
        compressor.decompress_model(model)
        return folder, model.state_dict()

    return write


@pytest.fixture
def copy(written, tmp_path):
    return lambda name: shutil.copytree(written(name)[0], tmp_path / name)


def edit_scheme(folder, weights=(), **changes):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    config["config_groups"]["group_0"]["weights"].update(weights)
    edit_config(folder, quantization_config=config | changes)


@pytest.mark.parametrize(
    ("name", "ours", "has_activations"),
    [
        ("W8A16", "int8", False),
        ("W4A16", "w4a16", False),
        ("int8-channel", "int8", False),
        ("int4-channel", "w4a16", False),
        ("int4-naive", "w4a16", False),
        ("fp8-channel", "fp8", False),
        ("W4A16_ASYM", "int8", False),
        ("int4-naive-asymmetric", "int8", False),
        ("int8-asymmetric", None, False),
        ("fp8-block", "fp8", False),
        ("W8A8", "int8", True),
        ("FP8", "fp8", True),
        ("FP8_DYNAMIC", "fp8", True),
    ],
)
def test_weights_are_those_that_the_package_reads(written, name, ours, has_activations):
    folder, weights = written(name)
    model = load(folder, quantization=ours if has_activations else None)
    assert model.quantization == ours
    assert_same_matrices(model, weights)


@pytest.mark.parametrize("ignored", [UP, "re:.*self_attn.*"])
def test_modules_on_the_ignore_list_keep_their_weights(written, ignored):
    folder, weights = written("FP8_DYNAMIC", ("lm_head", ignored))
    model = load(folder)
    assert_same_matrices(model, weights)
    assert re.search("dequantised to float32, since it leaves model.layers.*Activations stay", notices(model))
    with pytest.raises(InputError, match=r"it leaves model\.layers.* Leave out --quantize-activations"):
        load(folder, quantize_activations=True)


def test_a_quantised_head_is_dequantised(written):
    folder, weights = written("W4A16", ())
    model = load(folder)
    assert model.quantization == "w4a16"
    assert torch.equal(model.logits(torch.eye(128)), weights["lm_head.weight"].T)
    assert "LM head" in notices(model)


def test_reordered_groups_are_followed(written, copy):
    """The package no longer writes `weight_g_idx`, so this shuffles the inputs of what it wrote."""
    edit_scheme(folder := copy("int4-naive"), {"actorder": "group"})
    tensors = load_file(folder / "model.safetensors")
    expected = dict(written("int4-naive")[1])
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        order = torch.randperm(tensors[name].shape[1], generator=torch.Generator().manual_seed(0))
        tensors[name] = tensors[name][:, order]
        tensors[f"{name}_g_idx"] = order.int() // 32
        expected[name] = expected[name][:, order]
    replace_tensors(folder, tensors)
    assert_same_matrices(load(folder), expected)


@pytest.mark.parametrize(("name", "tolerance"), [("FP8_DYNAMIC", 1e-5), ("W8A8", 0.02)])
def test_activations_are_quantised_as_the_checkpoint_says(written, name, tolerance):
    """The package takes INT8 to 127.5, and vLLM's kernels and ours to 127."""
    folder, weights = written(name)
    x = torch.randn(5, 256, generator=torch.Generator().manual_seed(0)) * torch.logspace(-2, 2, 5)[:, None]
    scheme = theirs.preset_name_to_scheme(name, ["Linear"]).input_activations
    rounded = forward_quantize(SimpleNamespace(quantization_status=None), x[None], "input", scheme)[0]
    weight = weights["model.layers.0.mlp.down_proj.weight"]

    def error(model, inputs):
        expected = inputs @ weight.T
        return ((model.ops.linear(x, model.layers[0].down) - expected).norm(dim=1) / expected.norm(dim=1)).max()

    assert error(load(folder), rounded) < tolerance
    assert error(load(folder), x) > 1e-3
    assert error(load(folder, quantize_activations=False), x) < 1e-5


@pytest.mark.parametrize("name", ["W8A16", "int4-channel"])
def test_activations_cannot_be_quantised_for_groups_or_4_bits(copy, name):
    folder = copy(name)
    if name == "W8A16":
        edit_scheme(folder, {"strategy": "group", "group_size": 64})
    with pytest.raises(InputError, match="--quantize-activations needs int8 or fp8 weights with one scale"):
        load(folder, quantize_activations=True)


@pytest.mark.parametrize(("name", "ours"), [("int8-channel", None), ("fp8-channel", "fp8"), ("FP8", "fp8")])
def test_weights_that_are_taken_alone_keep_their_activations_on_a_gpu_too(written, name, ours):
    config = load(written(name)[0], quantization=ours).config
    assert activation_rule(Settings(quantization=ours), config) is False


def test_a_checkpoint_of_weights_alone_refuses_quantised_activations(written):
    with pytest.raises(InputError, match=r"for 16-bit activations\. Leave out --quantize-activations"):
        load(written("int8-channel")[0], quantize_activations=True)


def write_experts(plain, name):
    """Returns a checkpoint of experts in a preset, laid out as llm-compressor does, and a plain one of its weights."""
    scheme = theirs.preset_name_to_scheme(name, ["Linear"])
    weights = load_file(plain / "model.safetensors")
    # transformers fuses the experts, so each matrix is given a module under its stored name.
    keys = [key for key in weights if "_proj" in key or ".experts." in key]
    if name == "W4A16_ASYM":
        # This case quantises the routers too.
        keys += [key for key in weights if key.endswith(".gate.weight")]
    modules = torch.nn.Sequential(*(torch.nn.Linear(*weights[key].shape[::-1], bias=False) for key in keys))
    for key, module in zip(keys, modules, strict=True):
        module.weight.data = weights[key]
    compressor = compress(modules, scheme)
    tensors = {key: weight for key, weight in weights.items() if key not in keys}
    for key, module in zip(keys, modules, strict=True):
        tensors |= module.state_dict(prefix=key.removesuffix("weight"))
    compressed = shutil.copytree(plain, plain.with_name("compressed"))
    save_file(tensors, compressed / "model.safetensors")
    compressor.update_config(compressed)
    compressor.decompress_model(modules)
    weights |= {key: module.weight.data for key, module in zip(keys, modules, strict=True)}
    save_file(weights, plain / "model.safetensors", metadata={"format": "pt"})
    return compressed, plain


@pytest.mark.filterwarnings("ignore:The checkpoint")
@pytest.mark.parametrize(
    ("family", "name"), [("mixtral", "W4A16"), ("mixtral", "W4A16_ASYM"), ("qwen3", "FP8_DYNAMIC")]
)
def test_experts_give_transformers_tokens_on_the_weights_that_the_package_reads(tmp_path, family, name):
    plain = make_tiny_llama(tmp_path / "plain", **EXPERTS[family], hidden_size=128, intermediate_size=128)
    compressed, restored = write_experts(plain, name)
    llm = LLM(compressed, quantize_activations=False, attention_backend="reference", num_blocks=64)
    assert llm._engine.model.layers[0].down.scales.ndim == 3
    assert generated(llm, PROMPTS[3:], 8) == greedy_tokens(restored, PROMPTS[3:], 8)


def test_random_weights_take_the_configs_format(copy):
    edit_scheme(folder := copy("W4A16"), {"group_size": 32})
    model = load(folder / "config.json", load_format="dummy")
    assert (model.quantization, len(model.layers[0].down.scales)) == ("w4a16", 256 // 32)


@pytest.mark.parametrize("name", ["int8", "none"])
def test_a_flag_that_contradicts_the_checkpoint_is_refused(written, name):
    with pytest.raises(InputError, match=f"w4a16 already, so --quantization {name} cannot apply"):
        load(written("W4A16")[0], quantization=name)


def test_a_cache_that_calls_for_scales_is_fp8_only_on_request(copy):
    edit_scheme(folder := copy("W8A16"), kv_cache_scheme={"num_bits": 8, "type": "float"})
    model = load(folder, dtype="bfloat16")
    assert model.kv_dtype == torch.bfloat16
    assert "The KV cache stays in bfloat16" in notices(model)
    models = [load(folder, dtype="bfloat16", kv_cache_dtype=name) for name in ("auto", "fp8", "bfloat16")]
    assert [model.kv_dtype.itemsize for model in models] == [1, 1, 2]
    assert "KV scales are not applied" in notices(models[1], kv_cache_dtype="fp8")
    with pytest.raises(InputError, match="Add --dtype float16"):
        load(folder, kv_cache_dtype="float16")


def test_static_activation_scales_leave_activations_unquantised(written):
    folder, weights = written("FP8")
    model = load(folder)
    assert_same_matrices(model, weights)
    assert activation_rule(Settings(), model.config) is False
    assert "Activations stay in float32" in notices(model)


def test_a_scheme_is_refused_before_the_weights_are_fetched(hub, copy):  # noqa: F811
    edit_scheme(copy("FP8"), {"num_bits": 4})
    with pytest.raises(InputError, match=r"^--model org/FP8: .*4-bit float"):
        LLM("org/FP8")
    assert [path.name for path in hub.iterdir()] == ["config.json"]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"quant_method": "hqq"}, "quantised with hqq"),
        ({"weights": {"symmetric": False}}, "lack .*weight_zero_point"),
        ({"weights": {"actorder": "group"}}, "lack .*weight_g_idx"),
        ({"weights": {"num_bits": 3}}, "3-bit int"),
        ({"weights": {"type": "float"}}, "4-bit float"),
        ({"weights": {"type": "float", "num_bits": 8}}, "format pack-quantized"),
        ({"weights": {"strategy": "block"}}, "scales by block"),
        ({"weights": {"group_size": 16}}, "group_size of 16"),
        ({"weights": {"group_size": "128"}}, "group_size of 128"),
        ({"weights": {"group_size": 96}}, "128 inputs.* multiple of 96"),
        ({"weights": {"group_size": 64}}, r"weight_scale has shape \[256, 1\]"),
        ({"weights": {"num_bits": 8}}, "weight_packed has shape"),
        ({"weights": {"num_bits": [4]}}, "quantization_config is damaged"),
        ({"transform_config": {"config_groups": {}}}, "transform_config"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ({"config_groups": {}}, "no weights"),
        ({"config_groups": {"a": {"weights": None}}}, "no weights"),
        ({"config_groups": {"a": {"weights": {"num_bits": 4}}, "b": {"weights": {"num_bits": 8}}}}, "mix formats"),
        ({"config_groups": {"a": {}}}, "lacks 'weights'"),
        ({"config_groups": None}, "quantization_config is damaged"),
    ],
)
def test_a_scheme_that_is_unsupported_or_damaged_is_refused_by_name(copy, changes, named):
    edit_scheme(folder := copy("W4A16"), **changes)
    with pytest.raises(InputError, match=f"^--model .*{named}"):
        load(folder)


@pytest.mark.parametrize(
    ("name", "tensor", "change", "named"),
    [
        ("W4A16", f"{UP}.weight_scale", lambda tensor: None, f"lack {UP}.weight_scale"),
        ("W4A16", f"{UP}.weight_packed", lambda tensor: None, f"lack {UP}.weight_packed"),
        ("W4A16", f"{UP}.weight_packed", lambda tensor: tensor[1:], "weight_packed has shape"),
        ("W4A16", f"{UP}.weight_packed", lambda tensor: tensor.float(), "stored as F32"),
        ("W4A16", f"{UP}.weight_scale", lambda tensor: tensor / 0, "not finite"),
        ("W4A16", f"{UP}.weight_scale", lambda tensor: tensor.int(), "stored as I32"),
        ("W4A16", f"{UP}.weight_g_idx", lambda tensor: torch.arange(128).int(), "weight_g_idx names a group"),
        ("W4A16", "model.embed_tokens.weight_scale", lambda tensor: torch.ones(1), "embed_tokens is quantised"),
        ("int4-naive", f"{UP}.weight", lambda tensor: tensor * 2, "beyond the 4 bits"),
        ("fp8-channel", f"{UP}.weight", lambda tensor: (tensor.float() * torch.nan).to(tensor.dtype), "holds NaN"),
        ("fp8-channel", f"{UP}.weight", lambda tensor: tensor.to(torch.float8_e5m2), "stored as F8_E5M2"),
    ],
)
def test_damaged_weights_are_refused_by_name(copy, name, tensor, change, named):
    weights = load_file(path := copy(name) / "model.safetensors")
    weights[tensor] = change(weights.get(tensor))
    replace_tensors(path.parent, weights)
    with pytest.raises(InputError, match=f"^--model .*{named}"):
        load(path.parent)


def test_quantised_weights_without_their_config_are_refused(copy):
    edit_config(folder := copy("fp8-channel"), quantization_config=None)
    with pytest.raises(InputError, match="stored as F8_E4M3"):
        load(folder, quantization="fp8")
