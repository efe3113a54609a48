"""Which attention back end runs standard attention, for each value of `--attention-backend`."""

from pkgutil import resolve_name

from testbed.kernels.attention.base import AttentionBackend, AttentionSpec

# Classes are given by path, so that only the chosen one's library (Numba, Triton) is imported.
ATTENTION_BACKENDS = {
    "reference": "testbed.kernels.attention.reference:ReferenceAttention",
    "cpu": "testbed.kernels.attention.cpu:CpuAttention",
    "triton": "testbed.kernels.attention.triton:TritonAttention",
}
# More kernels for the paged cache. On a GPU they may take over steps from the `triton` back end's own.
ATTENTION_LIBRARIES = {
    "triton_tma": "testbed.kernels.attention.triton_tma:TritonTma",
    "torch_flash": "testbed.kernels.attention.torch_flash:TorchFlash",
    "cudnn": "testbed.kernels.attention.cudnn:Cudnn",
    "flash_attn": "testbed.kernels.attention.flash_attn:FlashAttention",
    "flashinfer": "testbed.kernels.attention.flashinfer:FlashInfer",
}


def create_attention_backend(backend_name: str, spec: AttentionSpec) -> AttentionBackend:
    """Returns the attention back end of that name, for layers with this spec."""
    return resolve_name(ATTENTION_BACKENDS[backend_name])(spec)
