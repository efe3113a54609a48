"""AWQ, GPTQ and FP8 checkpoints that their own libraries packed, against what those libraries make of them."""

import json
import shutil
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from testbed import LLM, InputError
from testbed.config.settings import Settings
from testbed.real.models.loader import find_model, load_weights
from testbed.real.models.quantizing import activation_rule
from testbed.real.models.shard import Shard
from tests.real.oracle import greedy_tokens
from tests.real.packed.write import SHAPES, digest
from tests.real.quantized import assert_same_matrices, load, notices, replace_tensors
from tests.real.test_llm import PROMPTS
from tests.real.test_loader import edit_config
from tests.real.tiny import DEEPSEEK, generated, make_tiny_llama

PACKED = Path(__file__).with_name("packed")
UP = "model.layers.0.mlp.up_proj"
# The format that each is held in, and what its notice says.
HELD = {
    "awq": ("int8", "widened to int8"),
    "gptq": ("w4a16", ""),
    "gptq-asymmetric": ("int8", "widened to int8"),
    "gptq-act-order": (None, "dequantised to float32, since its groups are reordered"),
    "gptq-8-bit": ("int8", ""),
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return make_tiny_llama(tmp_path_factory.mktemp("plain"), intermediate_size=128, num_hidden_layers=1)


@pytest.fixture
def packed(plain, tmp_path):
    """Gives a checkpoint with the matrices of a file in PACKED, and the digests of their weights."""

    def write(name, **changes):
        with safe_open(PACKED / f"{name}.safetensors", "pt") as file:
            metadata = file.metadata()
        folder = shutil.copytree(plain, tmp_path / name)
        others = {key: value for key, value in load_file(plain / "model.safetensors").items() if "_proj" not in key}
        replace_tensors(folder, others | load_file(PACKED / f"{name}.safetensors"))
        edit_config(folder, quantization_config=json.loads(metadata["quantization_config"]) | changes)
        return folder, json.loads(metadata["digests"])

    return write


def matrices(folder, tp_size=1):
    """Returns the first layer's weights as the kernels multiply by them, put together from all ranks."""
    settings = Settings(model=str(folder), attention_backend="reference")
    config, _ = find_model(settings)
    by_rank = []
    for rank in range(tp_size):
        weights, ops = load_weights(settings, Shard(config, tp_size, rank=rank), folder, torch.device("cpu"))
        stacks = (weights.attention[0].qkv, weights.attention[0].out, weights.layers.gate_up, weights.layers.down)
        widths = (64, 64 // tp_size, 64, 128 // tp_size)
        qkv, out, gate_up, down = (
            ops.linear(torch.eye(width), stack.of_layer(0)).T for width, stack in zip(widths, stacks, strict=True)
        )
        by_rank.append([*qkv.split([rows // tp_size for rows in (64, 32, 32)]), out, *gate_up.chunk(2), down])
    return {
        name: torch.cat(parts, dim=int(name.endswith(("o_proj", "down_proj"))))
        for name, *parts in zip(SHAPES, *by_rank, strict=True)
    }


def digests(folder, tp_size=1):
    return {name: digest(weight) for name, weight in matrices(folder, tp_size).items()}


def edit_tensors(folder, suffix, change):
    tensors = load_file(folder / "model.safetensors")
    replace_tensors(folder, tensors | {key: change(value) for key, value in tensors.items() if key.endswith(suffix)})


@pytest.mark.parametrize("name", HELD)
def test_weights_are_those_that_the_library_dequantises_on_one_rank_and_on_two(packed, name):
    folder, expected = packed(name)
    assert digests(folder) == expected
    assert digests(folder, tp_size=2) == expected
    held_as, notice = HELD[name]
    model = load(folder)
    assert model.quantization == load(folder, load_format="dummy").quantization == held_as
    assert notice in notices(model)
    assert bool(notice) == bool(notices(model))


def test_two_ranks_give_transformers_tokens_and_warn_of_widening(packed, plain, tmp_path):
    folder, _ = packed("awq")
    restored = shutil.copytree(plain, tmp_path / "restored")
    weights = {f"model.layers.0.{name}.weight": weight.contiguous() for name, weight in matrices(folder).items()}
    replace_tensors(restored, load_file(plain / "model.safetensors") | weights)
    with pytest.warns(UserWarning, match="widened to int8"):
        llm = LLM(folder, tensor_parallel_size=2, attention_backend="reference", num_blocks=64)
    with closing(llm):
        assert generated(llm, PROMPTS[3:], 8) == greedy_tokens(restored, PROMPTS[3:], 8)


def test_gptq_v2_stores_zero_points_as_they_are(packed):
    folder, expected = packed("gptq-asymmetric", checkpoint_format="gptq_v2")
    edit_tensors(folder, "qzeros", lambda words: words + 0x11111111)
    assert digests(folder) == expected


def test_autoawqs_own_config_file_is_read(packed):
    folder, expected = packed("awq")
    edit_config(folder, quantization_config=None)
    (folder / "quant_config.json").write_text('{"w_bit": 4, "q_group_size": 32, "zero_point": true, "version": "GEMM"}')
    assert digests(folder) == expected


def test_a_module_that_was_not_converted_keeps_its_weights(packed, plain):
    folder, expected = packed("awq", modules_to_not_convert=["up_proj"])
    weight = load_file(plain / "model.safetensors")[f"{UP}.weight"]
    others = {key: value for key, value in load_file(folder / "model.safetensors").items() if UP not in key}
    replace_tensors(folder, others | {f"{UP}.weight": weight})
    assert digests(folder, tp_size=2) == expected | {"mlp.up_proj": digest(weight)}


def write_fp8(folder, block, **sizes):
    """Writes a checkpoint with the quantiser of transformers, and returns the weights that transformers reads."""
    make_tiny_llama(folder, **{"num_hidden_layers": 1} | sizes)
    config = FineGrainedFP8Config(weight_block_size=block)
    quantizer = SimpleNamespace(quantization_config=config)
    tensors = load_file(folder / "model.safetensors")
    expected = {}
    for name in [name for name in tensors if "_proj" in name]:
        rows = len(tensors[name])
        # transformers quantises only whole blocks, and DeepSeek's kv_a_proj_with_mqa ends in part of one.
        padded = torch.nn.functional.pad(tensors[name], (0, 0, 0, -rows % block[0] if block else 0))
        tensors |= Fp8Quantize(quantizer).convert({name: padded})
        stored = {"weight": tensors[name], "weight_scale_inv": tensors[f"{name}_scale_inv"]}
        expected[name] = Fp8Dequantize(quantizer).convert(stored, name)[name][:rows]
        tensors[name] = tensors[name][:rows]
    replace_tensors(folder, tensors)
    edit_config(folder, quantization_config=config.to_dict())
    return expected


def test_fp8_in_blocks_of_128_by_128(tmp_path):
    expected = write_fp8(tmp_path, (128, 128), hidden_size=256, intermediate_size=384)
    model = load(tmp_path)
    assert model.quantization == "fp8"
    assert_same_matrices(model, expected)
    assert "Activations stay in float32" in notices(model)
    assert "scales are rounded to bfloat16" in notices(load(tmp_path, dtype="bfloat16"))


@pytest.mark.filterwarnings("ignore:Activations stay")
def test_deepseek_v3_in_fp8_blocks_gives_transformers_tokens(tmp_path):
    sizes = DEEPSEEK["v3"] | {"q_lora_rank": 64, "moe_intermediate_size": 32, "num_hidden_layers": 2}
    weights = write_fp8(tmp_path / "fp8", (32, 32), **sizes)
    restored = make_tiny_llama(tmp_path / "restored", **sizes)
    replace_tensors(restored, load_file(restored / "model.safetensors") | weights)
    llm = LLM(tmp_path / "fp8", attention_backend="reference", num_blocks=64)
    assert llm._engine.model.quantization == "fp8"
    assert generated(llm, PROMPTS[3:], 4) == greedy_tokens(restored, PROMPTS[3:], 4)


@pytest.mark.parametrize("block", [None, (32, 32)])
def test_fp8_on_two_ranks(tmp_path, block):
    expected = write_fp8(tmp_path, block, intermediate_size=128)
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": block})
    assert activation_rule(Settings(), load(tmp_path).config) is (block is None)
    # Quantised activations would round the identity that reads the weights out.
    edit_config(
        tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": block, "activation_scheme": "static"}
    )
    assert digests(tmp_path, 2) == {name: digest(expected[f"model.layers.0.{name}.weight"]) for name in SHAPES}


def test_fp8_as_autofp8_names_it_with_scales_for_activations_and_kv(tmp_path):
    expected = write_fp8(tmp_path, None)
    tensors = {"model.layers.0.self_attn.kv_scale": torch.tensor(0.02), f"{UP}.input_scale": torch.tensor(0.1)}
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        tensors[name.removesuffix("_inv")] = tensor.squeeze()
    replace_tensors(tmp_path, tensors)
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", "activation_scheme": "static"})
    model = load(tmp_path)
    assert_same_matrices(model, expected)
    assert model.kv_dtype == torch.float32
    assert "KV scales are not applied" in notices(model, kv_cache_dtype="fp8")


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("awq", {"version": "gemv"}, "version gemv"),
        ("awq", {"bits": 3}, "3-bit AWQ"),
        ("awq", {"zero_point": False}, "without a zero_point"),
        ("awq", {"group_size": 64}, "scales has shape"),
        ("gptq", {"bits": 3}, "3-bit GPTQ"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format marlin"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "qzeros is not symmetric"),
        ("gptq", {"dynamic": {"+:.*mlp.*": {"bits": 8}}}, "mix formats"),
        ("gptq", {"quant_method": "fp8", "weight_block_size": [128]}, "blocks of"),
        ("gptq-asymmetric", {"sym": True}, "qzeros is not symmetric"),
        ("gptq-act-order", {"desc_act": False}, "g_idx reorders groups"),
    ],
)
def test_a_config_that_is_unsupported_or_contradicts_its_tensors_is_refused_by_name(packed, name, changes, named):
    with pytest.raises(InputError, match=f"^--model .*{named}"):
        load(packed(name, **changes)[0])
