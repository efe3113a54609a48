"""Compares CUDA graphs with eager steps, on two layers of the model's own sizes.

The engine has the settings that its format is timed with later, so this also compiles the kernels for that, while
other parts run beside it.
"""

import json
import tempfile
from pathlib import Path

import torch

from experiments.gpu.target import Target, WrongResultError
from testbed import LLM, SamplingParams
from testbed.config.settings import Settings
from testbed.models.catalog import find_config

_LAYERS = 2
_REQUESTS = 11


def in_bfloat16(target: Target) -> None:
    _against_eager(target, target.settings)


def in_fp8(target: Target) -> None:
    _against_eager(target, target.small_settings("fp8"))


def in_4_bits(target: Target) -> None:
    _against_eager(target, target.small_settings("w4a16"))


def _against_eager(target: Target, settings: Settings) -> None:
    config = find_config(target.model) | {"num_hidden_layers": _LAYERS}
    if config.get("layer_types"):
        config["layer_types"] = config["layer_types"][:_LAYERS]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        flags = {name: getattr(settings, name) for name in settings.model_fields_set}
        flags |= {"model": folder, "num_blocks": 10_000 // target.shrink, "gpu_memory_utilization": None}
        if settings.quantization == "fp8":
            # By default only large products have W8A8, and this model's graphs would hold none.
            flags["quantize_activations"] = True
        graphs = _log_probabilities(LLM(**flags))
        eager = _log_probabilities(LLM(**flags | {"enforce_eager": True}))
    worst = (graphs - eager).abs().max()
    print(
        f"Graphs and eager steps differ by at most {worst:.3g} in {len(eager)} log-probabilities, "
        f"whose spread is {eager.std():.3g}."
    )
    if not worst < eager.std() / 5:
        raise WrongResultError


def _log_probabilities(llm: LLM) -> torch.Tensor:
    """Returns those of a batch of answers. A bias fixes the tokens, so that rounding cannot change the inputs."""
    prompts = [{"prompt_token_ids": list(range(3 + index, 10 + 9 * index))} for index in range(_REQUESTS)]
    params = [
        SamplingParams(temperature=0, max_tokens=4 + index, logprobs=0, logit_bias={9 + index: 100})
        for index in range(_REQUESTS)
    ]
    # The first few have so few tokens that their prompts run in a graph too.
    outputs = llm.generate(prompts[:3], params[:3]) + llm.generate(prompts, params)
    steps = [step for output in outputs for step in output.outputs[0].logprobs]
    return torch.tensor([entry.logprob for step in steps for entry in step.values()])
