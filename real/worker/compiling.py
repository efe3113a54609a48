"""Lets `torch.compile` make the dense part of a layer from the reference operations, and keeps it if it is faster."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from testbed.kernels import reference
from testbed.kernels.choosing import choose
from testbed.kernels.interface import Layers
from testbed.real.models.decoder import FeedForward, Model, feed_forward

# Of the error, as a share of the result's length. The compiler rounds at other places than the kernels do.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
_COMPILED = "torch.compile"


@torch.inference_mode()
def try_compiling(model: Model, tokens: int, compiler: Callable[..., FeedForward] = torch.compile) -> None:
    """Sets `model.compiled_feed_forward` if that agrees with the kernels and beats them on a step of so many tokens."""
    # From the reference operations the compiler would widen whole matrices, which is what quantised kernels avoid.
    # It cannot trace experts or other devices.
    if model.quantization or model.config.experts or model.whole != model.config:
        return
    config = model.config
    # The compiler would take a length that equals some width to be that width for good. No width is odd.
    if tokens % 2 == 0:
        tokens -= 1
    generator = torch.Generator().manual_seed(0)
    attended = torch.randn(tokens, config.hidden_size, generator=generator).to(model.device, model.dtype)
    kernels = partial(feed_forward, model.ops)
    # Only a trial imports the compiler, which takes seconds.
    get_compiled = cache(lambda: compiler(partial(feed_forward, reference), dynamic=True, fullgraph=True))

    def compiled(attended: Tensor, residual: Tensor, layer: Layers) -> Tensor:
        return get_compiled()(attended, residual, layer)

    def results(candidate: FeedForward) -> list[Tensor]:
        # Another length and layer than those that are timed, so that the compiler specialises on neither.
        x = attended[2:].clone()
        residual = x.flip(0)
        return [candidate(x, residual, model.layers[-1]).float(), residual.float()]

    def is_right(candidate: FeedForward) -> bool:
        pairs = zip(results(candidate), results(kernels), strict=True)
        return all(
            torch.dist(actual, expected) <= _TOLERANCE[model.dtype] * expected.norm() for actual, expected in pairs
        )

    candidates: dict[str, FeedForward] = {"kernels": kernels, _COMPILED: compiled}
    picked = choose(
        "the MLP of long prefills",
        candidates,
        is_right=is_right,
        workloads=lambda candidate: [partial(candidate, attended, torch.zeros_like(attended), model.layers[0])],
        device=model.device,
        sizes=(tokens, config.hidden_size, config.intermediate_size, model.dtype, model.ops.NAME),
    )
    model.compiled_feed_forward = get_compiled() if picked == _COMPILED else None
