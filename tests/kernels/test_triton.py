"""The Triton kernels: their values on a GPU, or else under the interpreter, and their builds for GPUs."""

import re
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from testbed.kernels.quantization import CACHE_DTYPES, WEIGHT_DTYPES
from testbed.real.models.attention.base import FusedDecoder
from testbed.real.models.rope import rotation_at
from tests.kernels import hopper_cases, latent_cases
from tests.kernels.cases import (
    CASES,
    Case,
    check_against_reference,
    check_blocks_past_32_bit_offsets,
    check_dense,
    grouped_product_differs,
    process_with,
)
from tests.kernels.product_cases import check_candidates, check_expert_products, check_quantizer
from tests.kernels.quantized_cases import check_fp8_cache, check_quantized_products
from tests.real.test_models import load, poisoned_kv, step
from tests.real.tiny import make_tiny_llama

pytest.importorskip("triton")

from tests.kernels.triton_builds import (
    build_candidates,
    build_grouped_launches,
    build_launches,
    build_quantized_launches,
)

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
# The interpreter's tl.dot is wrong in bfloat16.
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if HAS_GPU else [])]
SMALLEST_AMPERE_SHARED_BYTES = 99 * 1024
HOPPER_SHARED_BYTES = 227 * 1024
STEPS = [((1, 40), (1, 9)), ((1, 900), (1, 9)), ((40, 40), (1, 9))]
# The cases in which a type's range, or its rounding when parts are merged, matters most.
IN_EVERY_TYPE = ("decodes", "scores-that-overflow-exp", "split-decodes")
KERNELS = {"attention", "merge", "rotate_and_store", "add_rms_norm", "silu_and_multiply"}


@pytest.fixture(scope="module")
def runner():
    with process_with(TRITON_INTERPRET="0" if HAS_GPU else "1") as process:
        yield process


@pytest.fixture(scope="module")
def compiler():
    with process_with(TRITON_INTERPRET="0") as process:
        yield process


def typed_cases():
    """The interpreter is slow, so there the cases take turns at the types. A GPU runs every pair."""
    for index, name in enumerate(CASES):
        if HAS_GPU or name in IN_EVERY_TYPE:
            yield from ((name, dtype) for dtype in DTYPES)
        else:
            yield name, DTYPES[index % len(DTYPES)]


@pytest.mark.parametrize(("name", "dtype"), list(typed_cases()), ids=str)
def test_matches_reference(runner, name, dtype):
    runner.submit(check_against_reference, "triton", CASES[name], dtype, DEVICE).result()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_latent_attention_matches_the_reference(runner, dtype):
    assert runner.submit(latent_cases.wrong_kernels, dtype, DEVICE).result() == []


def test_latent_attention_compiles_without_spills_and_within_shared_memory(compiler):
    builds = compiler.submit(latent_cases.build_kernels, 80).result()
    assert {build.name for build in builds} == {"latent_store_kernel", "latent_attention_kernel"}
    assert_fit(builds, 80)


def test_reaches_blocks_past_32_bit_offsets(runner):
    runner.submit(check_blocks_past_32_bit_offsets, "triton", DEVICE).result()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("tokens", "width"), [(1, 576), (3, 2500)])
def test_dense_operations_match_the_reference(runner, tokens, width, dtype):
    runner.submit(check_dense, "triton", tokens, width, dtype, DEVICE).result()


@pytest.mark.parametrize("capability", [80, 90, 100])
@pytest.mark.parametrize(("head_dim", "window"), [(64, 0), (128, 0), (128, 512), (256, 0)])
def test_every_launch_compiles_without_spills_and_within_shared_memory(compiler, head_dim, window, capability):
    cases = [Case(8, 2, head_dim, 16, lengths, window=window) for lengths in STEPS]

    builds = compiler.submit(build_launches, cases, torch.bfloat16, capability).result()

    assert {build.name.removesuffix("_kernel") for build in builds} == KERNELS
    assert_fit(builds, capability)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", WEIGHT_DTYPES)
def test_quantized_products_match_exact_ones(runner, name, dtype):
    # Each tiling, with tiles that end early in every direction, and more tiles of rows than run together.
    shapes = [(1, 70, 288, None), (17, 33, 256, 64), (3, 40, 192, 96), (140, 40, 32, 32)]
    runner.submit(check_quantized_products, "triton", name, dtype, shapes, DEVICE).result()


@pytest.mark.parametrize("name", ["fp8_e4m3", "fp8_e5m2"])
def test_an_fp8_cache_matches_the_reference(runner, name):
    cases = [CASES["head-100"], CASES["padded"]]
    runner.submit(check_fp8_cache, "triton", CACHE_DTYPES[name], DTYPES[-1], cases, DEVICE).result()


@pytest.mark.parametrize(("capability", "turn"), [(80, 0), (90, 1), (100, 2)])
def test_quantized_launches_compile_without_spills_and_within_shared_memory(compiler, capability, turn):
    """Each format and each tiling on each GPU, in pairs that differ from one GPU to the next."""
    rows = (1, 64, 512, 1, 64)[turn:]
    products = list(zip(("int8", "fp8", "w4a16"), (None, None, 128), rows, strict=False))
    kv_dtypes = (torch.uint8, torch.int8, torch.uint8)[turn % 2 :]
    cases = [(Case(8, 2, 128, 16, lengths), kv_dtype) for lengths, kv_dtype in zip(STEPS[::2], kv_dtypes, strict=False)]

    builds = compiler.submit(build_quantized_launches, products, cases, capability).result()

    assert Counter(build.name for build in builds) == {
        "quantized_linear_kernel": 3,
        "attention_kernel": 2,
        "rotate_and_store_kernel": 2,
    }
    assert_fit(builds, capability)


@pytest.mark.parametrize("capability", [80, 90, 100])
def test_the_experts_launches_compile_without_spills_and_within_shared_memory(compiler, capability):
    builds = compiler.submit(build_grouped_launches, capability).result()
    assert ["mma" in build.ptx for build in builds] == [True, True]
    assert_fit(builds, capability)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_grouped_products_match_the_reference(runner, dtype):
    assert not runner.submit(grouped_product_differs, "triton", dtype, DEVICE).result()


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=["int8", "fp8"])
def test_activations_are_quantised_to_the_references_bits(runner, dtype):
    runner.submit(check_quantizer, dtype, DEVICE).result()


@pytest.mark.parametrize(
    ("name", "outputs", "inputs", "group", "range_index", "rows", "count"),
    [
        ("w4a16", 7, 4224, 128, 0, 1, 3),
        ("w4a16", 70, 512, 32, 1, 4, 1),
        ("w4a16", 33, 96, None, 4, 3, 1),
        ("int8", 48, 1024, None, 1, 3, 3),
        ("int8", 40, 72, None, 3, 4, 2),
        ("fp8", 16, 1024, None, 2, 2, 4),
        ("fp8", 16, 144, None, 4, 5, 3),
        ("fp8", 16, 128, 64, 1, 2, 1),
    ],
)
def test_candidate_products_match_exact_ones(runner, name, outputs, inputs, group, range_index, rows, count):
    checked = runner.submit(check_candidates, name, outputs, inputs, group, range_index, rows, DEVICE).result()
    assert len(checked) == count or HAS_GPU


@pytest.mark.parametrize(
    ("name", "inputs", "group", "bounds"),
    [("int8", 136, None, [1, 2, 2, 20]), ("fp8", 64, None, [0, 3, 5]), ("w4a16", 192, 64, [3, 70, 72])],
)
def test_quantised_experts_match_exact_products(runner, name, inputs, group, bounds):
    runner.submit(check_expert_products, name, inputs, group, bounds, DEVICE).result()


@pytest.mark.parametrize(
    ("capability", "product", "instruction"),
    [
        (90, ("fp8", 0, 4, "W8A8 in Triton"), r"wgmma.mma_async\S*e4m3.e4m3"),
        (80, ("int8", 2, 0, "W8A8 in Triton"), r"mma.sync\S*s8.s8"),
        (100, ("w4a16", 0, 0, "vector by 4 outputs"), r"fma.rn.f32"),
    ],
)
def test_a_candidate_compiles_once_for_its_range_of_rows(compiler, capability, product, instruction):
    builds = compiler.submit(build_candidates, [product], capability).result()
    assert_fit(builds, capability)
    assert len({build.ptx for build in builds}) == len(builds) // 2
    assert re.search(instruction, builds[-1].ptx)
    # The vector product's codes are subnormals, which this would flush to zero.
    assert not re.search(r"(fma|mul)\S*\.ftz", builds[-1].ptx)


def assert_fit(builds, capability):
    for build in builds:
        assert (build.name, build.spilled_bytes) == (build.name, 0)
        assert build.shared_bytes <= (SMALLEST_AMPERE_SHARED_BYTES if capability == 80 else HOPPER_SHARED_BYTES)
        assert f".target sm_{capability}" in build.ptx
        assert build.name not in ("attention_kernel", "quantized_linear_kernel") or "mma" in build.ptx


def test_float32_is_not_rounded_to_tf32(compiler):
    builds = compiler.submit(build_launches, [Case(6, 2, 24, 5, STEPS[0])], torch.float32, 80).result()
    (ptx,) = (build.ptx for build in builds if build.name == "attention_kernel")
    assert "fma.rn.f32" in ptx
    assert ".tf32" not in ptx


# Each has a prefix hit, a decode, and a chunk that ends within a tile.
CHUNKS = ((50, 150), (1, 70), (21, 21))


@pytest.mark.parametrize(
    ("case", "loop", "dtype", "kv_dtype"),
    [
        (Case(6, 2, 24, 5, CHUNKS), "separate", torch.float32, torch.float32),
        (Case(1, 1, 16, 4, CHUNKS, window=100), "separate", torch.float16, torch.float16),
        (Case(2, 1, 16, 4, CHUNKS, window=19), "single", torch.float16, torch.uint8),
        (Case(2, 1, 16, 16, CHUNKS, query_gain=40.0, window=70), "staggered", torch.float32, torch.float32),
    ],
    ids=str,
)
def test_prefill_over_copied_contexts_matches_the_reference(runner, case, loop, dtype, kv_dtype):
    runner.submit(hopper_cases.check_prefill, case, (64, 32, 4, 2, loop), dtype, kv_dtype, DEVICE).result()


def test_prefill_compiles_once_for_all_steps_and_uses_hoppers_own_instructions(compiler):
    builds = compiler.submit(hopper_cases.build_prefills, (64, 64, 4, 3, "staggered"), 90).result()

    copy, attention, *later = builds
    assert later == [copy, attention] * 2
    assert "wgmma.mma_async" in attention.ptx
    assert "cp.async.bulk.tensor" in attention.ptx
    assert_fit(builds, 90)


@pytest.mark.parametrize(
    "overrides",
    [
        {"attention_bias": True, "mlp_bias": True},
        {"family": "qwen3", "head_dim": 16, "num_hidden_layers": 1},
        {"family": "mistral", "sliding_window": 140, "num_hidden_layers": 1},
    ],
    ids=["biases", "head-norms", "window"],
)
def test_fused_layers_give_the_logits_of_transformers(runner, tmp_path, overrides):
    sizes = {"hidden_size": 48, "intermediate_size": 24, "num_attention_heads": 3, "num_key_value_heads": 1}
    folder = make_tiny_llama(tmp_path, **sizes | overrides)
    # The first is long enough to be split.
    contexts = {tuple(range(150)): range(63, 20, -1), (5, 9, 200): [3]}
    model = load(folder, attention_backend="reference")
    kv = poisoned_kv(model)
    step(model, kv, [(tokens[:-1], 0, table) for tokens, table in contexts.items()])
    weights = (model.weights.layers, model.weights.attention[0])
    frequencies = torch.tensor(model.config.attention[0].rope_frequencies, device=model.device)

    def run_elsewhere(*arguments):
        results = runner.submit(hopper_cases.run_fused_layers, weights, *arguments, DEVICE).result()
        return [result.to(model.device) for result in results]

    layers = SimpleNamespace(takes=lambda tokens: True, run=mock.Mock(side_effect=run_elsewhere))
    model.use_fused_layers(FusedDecoder(layers, lambda positions: rotation_at(frequencies, positions)))
    logits = step(model, kv, [(tokens, len(tokens) - 1, table) for tokens, table in contexts.items()], wanted=[1, 0])

    layers.run.assert_called_once()
    oracle = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    expected = [oracle(torch.tensor([tokens])).logits[0, -1] for tokens in reversed(contexts)]
    torch.testing.assert_close(logits, torch.stack(expected), atol=2e-4, rtol=2e-4)


def test_the_check_of_fused_layers_finds_a_fault_in_any_kernel(runner):
    verdicts = runner.submit(hopper_cases.fused_check_verdicts, DEVICE).result()
    assert [fault for fault, is_right in verdicts.items() if is_right] == ["none"]


def test_a_fused_layer_is_five_launches_that_read_only_weights_before_they_wait(compiler):
    builds = compiler.submit(hopper_cases.build_fused_layer, 1, (4, 1024, 4, True), 90).result()

    assert len(builds) == 5
    assert_fit(builds, 90)
    for build in builds:
        before_wait, _ = build.ptx.split("griddepcontrol.wait")
        accesses = re.findall(r"\b(?:ld|st|atom)\.global\S*", before_wait)
        assert all("evict_first" in access and access.startswith("ld") for access in accesses)
        assert accesses or build.name == "decode_attention_kernel"
