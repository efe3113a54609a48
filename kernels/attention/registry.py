"""Which attention back end runs each kind of layer, for each value of `--attention-backend`."""

from pkgutil import resolve_name

from testbed.errors import InputError
from testbed.kernels.attention.base import AttentionBackend, AttentionSpec

# Classes are given by path, so that only the chosen one's library (Numba, Triton) is imported.
_PAGED = {
    "reference": "testbed.kernels.attention.reference:ReferenceAttention",
    "cpu": "testbed.kernels.attention.cpu:CpuAttention",
    "triton": "testbed.kernels.attention.triton:TritonAttention",
}
# By layer kind, and then by the name of the kernel back end.
ATTENTION_BACKENDS = {"full": _PAGED, "sliding": _PAGED}


def create_attention_backend(backend_name: str, spec: AttentionSpec) -> AttentionBackend:
    """Returns the attention back end for layers with this spec. Raises `InputError` if there is none."""
    class_path = ATTENTION_BACKENDS.get(spec.kind, {}).get(backend_name)
    if class_path is None:
        raise InputError(f"--attention-backend {backend_name} cannot run this model's {spec.kind} attention layers.")
    return resolve_name(class_path)(spec)
