"""Runs and builds the prefill kernel and the fused layers, in a process that `cases.process_with` gives.

That process sets how Triton runs only after it has started, so each function imports what uses Triton.
"""

from dataclasses import replace
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

from testbed.kernels import reference
from testbed.kernels.attention.base import AttentionSpec
from testbed.kernels.attention.library import AttentionSetup
from testbed.kernels.attention.tma_settings import PrefillSettings
from testbed.kernels.attention.triton_tma import TritonTma
from testbed.kernels.check import copy_to
from testbed.kernels.interface import AttentionWeights, HostLengths, Layers, Matrix, Rotation
from testbed.kernels.quantization import to_cache
from tests.kernels.cases import Case, assert_close, make_inputs


def prefill(case, settings, dtype, kv_dtype, device="cpu"):
    """Gives the library's attention and the inputs, whose unwritten slots hold NaN."""
    inputs = make_inputs(case, dtype, device)
    batch = replace(inputs.batch, host=HostLengths(inputs.batch.query_start.tolist(), inputs.batch.seq_lens.tolist()))
    spec = AttentionSpec(case.num_heads, case.num_kv_heads, case.head_dim, case.window)
    setup = AttentionSetup(spec, dtype, kv_dtype, case.block_size, 1024, torch.device(device))
    library = TritonTma(setup, PrefillSettings(*settings))
    return library.prepare_prefill(batch)(inputs.query, *to_cache(inputs.written_caches(), kv_dtype)), inputs


def check_prefill(case, settings, dtype, kv_dtype, device):
    actual, inputs = prefill(case, settings, dtype, kv_dtype, device)
    assert_close(actual, inputs.attend(reference, kv_dtype), case)


def run_fused_layers(weights, x, residual, rotation, kv, batch, wanted, device):
    """Takes and gives tensors on the host. The tiles are wide, since the interpreter runs one program at a time."""
    from testbed.kernels.triton.fused_layers import FewTokenLayers, ProductSettings

    weights, *tensors, wanted = tree_map_only(
        torch.Tensor, lambda tensor: tensor.to(device, copy=True), (weights, x, residual, rotation, kv, wanted)
    )
    layers = FewTokenLayers(*weights, {len(x): ProductSettings(16, 32, 1, overlaps=False)})
    return tuple(result.cpu() for result in layers.run(*tensors, copy_to(batch, device), wanted))


def layer_weights(hidden, intermediate, case, dtype, device="cpu"):
    """Of one layer, and uninitialised."""

    def matrix(outputs, inputs):
        return Matrix(torch.empty(1, outputs, inputs, dtype=dtype, device=device), None, outputs)

    norm = torch.empty(1, hidden, dtype=dtype, device=device)
    layers = Layers(norm, norm, matrix(2 * intermediate, hidden), matrix(hidden, intermediate), None, (0,), 1e-5, None)
    qkv = matrix((case.num_heads + 2 * case.num_kv_heads) * case.head_dim, hidden)
    return layers, AttentionWeights(qkv, None, None, matrix(hidden, case.num_heads * case.head_dim), 1e-5)


def fused_check_verdicts(device):
    """What the start-up check says of the kernels with an FP8 cache, and then with a fault put into each."""
    from testbed.kernels.triton import fused_check

    case = Case(2, 1, 8, 16, ())
    check = fused_check.FusedCheck(
        *layer_weights(16, 8, case, torch.float16, device), fused_check.CacheLayout(1, 16, 8, torch.uint8)
    )
    settings = fused_check.ProductSettings(16, 32, 1, overlaps=False)

    def is_right():
        return check.products_are_right(2, settings) and check.attention_is_right(overlaps=False)

    with mock.patch.object(fused_check, "_DECODES", ((1, 130), (1, 0))):
        verdicts = {"none": is_right()}
        for name in ("gated_product", "rotated_product", "decode_attention"):
            kernel = getattr(fused_check, name)
            with mock.patch.object(fused_check, name, lambda *given, kernel=kernel: 1.02 * kernel(*given)):
                verdicts[name] = is_right()
        with mock.patch.object(fused_check, "add_product"):
            verdicts["add_product"] = is_right()
    return verdicts


def build_prefills(settings, capability, window=0):
    """At Llama-3.1-8B's sizes, for steps whose numbers Triton would tell apart: 1, multiples of 16, and others."""
    from tests.kernels.triton_builds import only_compiling

    with only_compiling(capability) as builds:
        for lengths in (((64, 256),), ((3, 5),) * 16, ((70, 200), (1, 33), (9, 9))):
            prefill(Case(32, 8, 128, 16, lengths, window=window), settings, torch.bfloat16, torch.bfloat16)
    return builds


def build_fused_layer(tokens, settings, capability):
    """At Llama-3.1-8B's sizes."""
    from testbed.kernels.triton.fused_layers import FewTokenLayers, ProductSettings
    from tests.kernels.triton_builds import only_compiling

    case = Case(32, 8, 128, 16, ((1, 300),) * tokens)
    inputs = make_inputs(case, torch.bfloat16)
    layers = FewTokenLayers(*layer_weights(4096, 14336, case, torch.bfloat16), {tokens: ProductSettings(*settings)})
    x, residual = torch.empty(2, tokens, 4096, dtype=torch.bfloat16)
    with only_compiling(capability) as builds:
        layers.run(
            x, residual, Rotation(*torch.empty(2, tokens, 64)), inputs.written_caches()[None], inputs.batch, None
        )
    return builds
