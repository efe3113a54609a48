"""Checks that a step waits for the GPU only for its results, under every sampling option and with every proposer."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from experiments.gpu.features import ENGINE, HAS_GRAMMARS, PROMPTS, drawn
from experiments.gpu.target import Target, print_agreement
from testbed import LLM
from tests.real.tiny import make_tiny_llama

OPTIONS = [
    drawn(temperature=0, logprobs=2, logit_bias={9: 2}, min_tokens=4),
    drawn(seed=1, top_k=5, top_p=0.9, min_p=0.05),
    drawn(seed=2, temperature=0.3, repetition_penalty=1.2, presence_penalty=0.5, frequency_penalty=0.5),
    drawn(temperature=0),
]
WITH_GRAMMAR = [*OPTIONS[:-1], drawn(seed=3, structured_outputs={"regex": "([a-c]{4}-)+"})]


@contextmanager
def only_waits_for_events(target: Target) -> Iterator[None]:
    """Makes torch raise on any wait for the GPU but for an event, which is how a step fetches its results."""
    if target.is_rehearsal:
        yield
        return
    synchronize = torch.cuda.Event.synchronize

    def synchronize_unchecked(event: torch.cuda.Event) -> None:
        torch.cuda.set_sync_debug_mode("default")
        synchronize(event)
        torch.cuda.set_sync_debug_mode("error")

    torch.cuda.set_sync_debug_mode("error")
    try:
        with mock.patch.object(torch.cuda.Event, "synchronize", synchronize_unchecked):
            yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def no_hidden_waits(target: Target) -> None:
    # A grammar's compiler takes seconds to start.
    options = WITH_GRAMMAR if HAS_GRAMMARS and not target.is_rehearsal else OPTIONS

    def answers(model: Path, **settings: object) -> list[list[int]]:
        llm = LLM(model, **ENGINE, device=target.device_name, load_format="dummy", **settings)
        llm._engine.runner.runs_ahead = True
        # Compiling a kernel may wait.
        llm.generate(PROMPTS, options)
        with only_waits_for_events(target):
            return [output.outputs[0].token_ids for output in llm.generate(PROMPTS, options)]

    def notices_a_wait() -> bool | str:
        if target.is_rehearsal:
            return "a CPU never waits"
        try:
            with only_waits_for_events(target):
                torch.ones(1, device=target.device).item()
        except RuntimeError:
            return True
        return False

    def plain() -> bool:
        expected.extend(answers(model))
        return all(expected)

    def drafts(method: str) -> bool:
        config = {"prompt_lookup_max": 1} if method == "ngram" else {"model": model}
        config |= {"method": method, "num_speculative_tokens": 3}
        return answers(model, speculative_config=config, async_scheduling=False) == expected

    expected: list[list[int]] = []
    with tempfile.TemporaryDirectory() as folder:
        model = make_tiny_llama(folder)
        checks = {"The check notices `.item()`": notices_a_wait, "No drafts": plain}
        for method in ("ngram", "draft_model", "medusa", "eagle"):
            checks[f"`{method}`, with the same tokens"] = partial(drafts, method)
        print_agreement("Steps with no hidden wait", checks)
