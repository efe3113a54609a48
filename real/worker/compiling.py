"""Lets `torch.compile` make the dense part of a layer from the reference operations, and keeps it if it is faster."""

import time
from collections.abc import Callable
from functools import partial

import torch

from testbed.kernels import reference
from testbed.real.models.decoder import FeedForward, Model, feed_forward
from testbed.real.worker.transfers import download

_ROUNDS, _CALLS = 3, 5
# Less than this gain is within the noise of so short a trial.
_WORTH_IT = 0.97


@torch.inference_mode()
def try_compiling(model: Model, tokens: int, compiler: Callable[..., FeedForward] = torch.compile) -> str | None:
    """The two take turns on a step of so many tokens. Returns a warning if the compiler fails."""
    # From the reference operations the compiler would widen whole matrices, which is what quantised kernels avoid.
    # It cannot trace experts or other devices.
    if model.quantization or model.config.experts or model.whole != model.config:
        return None
    config, layer = model.config, model.layers[0]
    # The compiler would take a length that equals some width to be that width for good. No width is odd.
    tokens -= 1 - tokens % 2
    mixed = torch.randn(tokens, config.num_heads * config.head_dim, dtype=model.dtype, device=model.device)
    residual = mixed.new_zeros(tokens, config.hidden_size)

    def seconds(candidate: FeedForward) -> float:
        download([], model.device)()
        began = time.perf_counter()
        for _ in range(_CALLS):
            candidate(mixed, residual, layer)
        download([], model.device)()
        return time.perf_counter() - began

    try:
        compiled = compiler(partial(feed_forward, reference), dynamic=True, fullgraph=True)
        compiled(mixed[2:].clone(), residual[2:].clone(), model.layers[-1])
        times = [(seconds(compiled), seconds(partial(feed_forward, model.ops))) for _ in range(_ROUNDS)]
    # The compiler fails with the errors of whichever tool it lacks.
    except Exception as error:
        return f"torch.compile failed, so the engine does without it: {str(error).strip().splitlines()[0]}"
    theirs, ours = map(min, zip(*times, strict=True))
    model.compiled_feed_forward = compiled if theirs < _WORTH_IT * ours else None
    return None
