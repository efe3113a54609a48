"""Compares drafts, adapters, grammars and more with the plain engine or a CPU.

It makes a small random model of its own, in float32, so that tokens can be compared and a grammar has a tokenizer.
"""

import json
import re
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from experiments.gpu.target import Target, print_agreement
from testbed import LLM, SamplingParams, StructuredOutputsParams
from tests.real.tiny import DEEPSEEK, FAMILIES, make_tiny_llama

ENGINE = {"num_blocks": 40, "max_model_len": 128, "max_num_batched_tokens": 64, "max_num_seqs": 8}
REFERENCE = {"device": "cpu", "attention_backend": "reference"}
PROMPTS = ["the north wind and the sun " * count for count in (1, 2, 3)] + ["an inn on the river"]
HAS_GRAMMARS = bool(find_spec("xgrammar") and find_spec("jsonschema"))


def drawn(**settings: Any) -> SamplingParams:
    return SamplingParams(max_tokens=24, ignore_eos=True, **settings)


GREEDY = drawn(temperature=0)


def tokens(llm: LLM, params: SamplingParams = GREEDY, **options: Any) -> list[list[int]]:
    return [output.outputs[0].token_ids for output in llm.generate(PROMPTS, params, **options)]


def checks(model: Path, target: Target, group: str) -> dict[str, Callable[[], bool | str]]:
    def engine(**settings: Any) -> LLM:
        return LLM(model, **ENGINE | {"device": target.device_name} | settings)

    def drafts(method: str) -> bool:
        config = {"prompt_lookup_max": 1} if method == "ngram" else {"model": model}
        dummy = {"load_format": "dummy", "async_scheduling": False}
        drafting = engine(speculative_config=config | {"method": method, "num_speculative_tokens": 3}, **dummy)
        return tokens(drafting) == tokens(engine(**dummy)) and drafting._engine.tally["draft_tokens"] > 0

    def preemption(mode: str) -> bool:
        outputs = engine(num_blocks=8, preemption_mode=mode).generate(PROMPTS, drawn(n=3, top_k=1))
        answers = [[answer.token_ids for answer in output.outputs] for output in outputs]
        return answers == [[expected] * 3 for expected in tokens(plain)] and any(
            output.num_preemptions for output in outputs
        )

    def sampling() -> bool:
        """Each filter at its tightest leaves only the likeliest token."""
        greedy = tokens(plain)
        seeded = tokens(plain, drawn(seed=1))
        penalized = drawn(temperature=0, repetition_penalty=1.5, frequency_penalty=1, presence_penalty=1)
        return (
            all(tokens(plain, drawn(**setting)) == greedy for setting in ({"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}))
            and tokens(plain, drawn(seed=1)) == seeded != greedy
            and tokens(plain, penalized) == tokens(engine(**REFERENCE), penalized) != greedy
        )

    def adapters() -> bool:
        module = "base_model.model.model.layers.0.mlp.down_proj"
        factors = {f"{module}.lora_A.weight": torch.randn(4, 96), f"{module}.lora_B.weight": torch.randn(64, 4) / 20}
        save_file(factors, model / "adapter_model.safetensors")
        (model / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "lora_alpha": 4}))
        given = {"lora_modules": {"a": model, "b": 8}, "max_loras": 2}
        ours, theirs = (
            tokens(engine(**backend, **given), lora_request=["a", "b", None, "a"]) for backend in ({}, REFERENCE)
        )
        return ours == theirs != tokens(plain)

    def grammars() -> bool | str:
        if not HAS_GRAMMARS:
            return "it needs xgrammar and jsonschema"
        shape = StructuredOutputsParams(regex=(pattern := "[a-c]{4}-[0-9]{3}"))
        outputs = plain.generate(PROMPTS, SamplingParams(structured_outputs=shape))
        return all(re.fullmatch(pattern, output.outputs[0].text) for output in outputs)

    def embeddings() -> bool:
        ours, theirs = (
            [output.outputs.embedding for output in llm.embed(PROMPTS)] for llm in (plain, engine(**REFERENCE))
        )
        return torch.allclose(torch.tensor(ours), torch.tensor(theirs), atol=1e-3)

    def quantized(name: str) -> bool:
        # A CPU takes long to compile its fused layers again for each format, and the engine's tests run those.
        eager = target.is_rehearsal
        return tokens(engine(quantization=name, enforce_eager=eager)) == tokens(engine(quantization=name, **REFERENCE))

    def sleep() -> bool:
        before = tokens(plain)
        plain._engine.sleep()
        plain._engine.wake_up()
        return tokens(plain) == before

    if group == "drafts":
        return {
            f"Drafts by {method}": partial(drafts, method) for method in ("ngram", "draft_model", "medusa", "eagle")
        }
    if group == "formats":
        return {f"A model in {name}": partial(quantized, name) for name in ("int8", "fp8", "w4a16")}
    plain = engine()
    named = {"Sampling": sampling}
    for mode in ("recompute", "swap"):
        named[f"Forks, preempted by {mode}"] = partial(preemption, mode)
    return named | {"Adapters": adapters, "Grammars": grammars, "Embeddings": embeddings, "Sleep and waking": sleep}


def of_requests(target: Target) -> None:
    _print_group(target, "requests")


def of_drafts(target: Target) -> None:
    _print_group(target, "drafts")


def of_formats(target: Target) -> None:
    _print_group(target, "formats")


def of_families(target: Target) -> None:
    configs = FAMILIES | DEEPSEEK

    def agrees(name: str) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            model = make_tiny_llama(folder, **configs[name])
            return tokens(LLM(model, **ENGINE, device=target.device_name)) == tokens(LLM(model, **ENGINE | REFERENCE))

    print_agreement("Family", {name: partial(agrees, name) for name in configs})


def _print_group(target: Target, group: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        print_agreement("Feature", checks(make_tiny_llama(folder, head_dim=64), target, group))
