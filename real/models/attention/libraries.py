"""Lets other libraries' attention kernels take over a model's steps, as `--attention-backend` says."""

from testbed.config.engines.defaults import real_block_size
from testbed.config.settings import Settings
from testbed.errors import InputError
from testbed.kernels.attention.library import AttentionSetup
from testbed.kernels.attention.paged import PagedAttention
from testbed.kernels.attention.registry import ATTENTION_LIBRARIES
from testbed.kernels.attention.selection import select_routes
from testbed.real.models.attention.standard import StandardMetadataBuilder
from testbed.real.models.decoder import Model


def select_attention_libraries(model: Model, settings: Settings) -> None:
    """Gives each paged back end its routes, unless the flag names kernels of our own. Raises `InputError`."""
    name = settings.attention_backend
    if name and name not in ATTENTION_LIBRARIES:
        return
    backends = paged_backends(model)
    if name and not backends:
        raise InputError(f"--attention-backend {name} runs only standard attention. Leave the flag out.")
    max_model_len = settings.max_model_len or model.config.max_position_embeddings
    for backend in backends:
        setup = AttentionSetup(
            backend.spec, model.dtype, model.kv_dtype, real_block_size(settings), max_model_len, model.device
        )
        backend.routes = select_routes(setup, model.ops.NAME, backend.prepare_own, name)


def attention_scratch_bytes(model: Model, tokens: int) -> int:
    """Returns what the libraries allocate in a step of so many tokens. A profiled step of padding runs none."""
    routes = [backend.routes for backend in paged_backends(model) if backend.routes]
    scratch_bytes = sum(own.scratch_bytes(tokens) for own in routes)
    if not scratch_bytes:
        return 0
    # The results of a step's parts are held while they are joined.
    widest = max(backend.spec.num_heads * backend.spec.head_dim for backend in paged_backends(model))
    return scratch_bytes + tokens * widest * model.dtype.itemsize


def paged_backends(model: Model) -> list[PagedAttention]:
    """Returns the back ends that run the model's standard attention, one for each spec."""
    builders = [builder for builder in model.metadata_builders if isinstance(builder, StandardMetadataBuilder)]
    backends = [backend for builder in builders for backend in builder.backends]
    return [backend for backend in backends if isinstance(backend, PagedAttention) and backend.takes_routes]
