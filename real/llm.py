"""Offline generation, with the interface that vLLM's users know."""

import os
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, count, repeat
from typing import Any, cast

from tqdm import tqdm

from testbed.config.settings import parse_settings
from testbed.errors import InputError, choices_hint
from testbed.real.engine import Engine
from testbed.real.output_processor import RequestState
from testbed.real.runner.pooling import embedding_of
from testbed.real.structured.grammars import Grammars, constraint_for, fault_of
from testbed.serving.answers import check_logit_bias, check_prompt, requests_for
from testbed.serving.chat_templates import Conversation
from testbed.serving.detokenizer import Detokenizer
from testbed.serving.generation_config import SamplingDefaults
from testbed.serving.outputs import CompletionOutput, EmbeddingOutput, EmbeddingRequestOutput, Logprob, RequestOutput
from testbed.serving.params import PROMPT_ONLY, SamplingParams
from testbed.serving.prompts import Prompt, PromptInput, encode_chat, encode_prompt
from testbed.serving.token_text import AnswerTokenText, TokenBytes
from testbed.serving.tokenizer import load_tokenizer

Params = SamplingParams | Sequence[SamplingParams] | None
# A name from `lora_modules` or None, or one of those for each prompt.
Adapters = str | Sequence[str | None] | None


class LLM:
    """A model on the real engine. The prefix cache lasts from one call to the next."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        """Keyword arguments are the flags' names, as in `dtype="float32"`. Raises `InputError`."""
        parsed = parse_settings("llm", {"model": model, **settings})
        self._engine = Engine(parsed)
        self._adapter_names = list(parsed.lora_modules or ())
        self._grammars = Grammars(self._engine)
        self._tokenizer = load_tokenizer(folder) if (folder := self._engine.folder) else None
        self._token_bytes = None if self._tokenizer is None else TokenBytes(self._tokenizer)
        self._defaults = SamplingDefaults.load(parsed, folder)
        self._ids = count()
        for notice in self._engine.warnings:
            warnings.warn(notice, stacklevel=2)

    def close(self) -> None:
        """Ends the workers of a parallel engine now, and not only when it is collected."""
        self._engine.close()

    def get_tokenizer(self) -> Any:
        return self._tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the settings of a call that gives none, which follow the model's generation_config.json."""
        return SamplingParams(**self._defaults.values)

    def reset_prefix_cache(self) -> None:
        self._engine.reset()

    def generate(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: Params = None,
        *,
        lora_request: Adapters = None,
        priority: Sequence[int] | None = None,
        use_tqdm: bool = False,
    ) -> list[RequestOutput]:
        """Completes the prompts as one batch, and returns them in order.

        Raises `InputError`, before any is run, if one is empty or too long, or its grammar does not compile.
        """
        encoded = self._encode(prompts)
        return list(map(self._output, encoded, self._run(encoded, sampling_params, lora_request, priority, use_tqdm)))

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        lora_request: Adapters = None,
        add_generation_prompt: bool = True,
        use_tqdm: bool = False,
    ) -> list[RequestOutput]:
        """Answers one conversation, or a list of them, through the model's chat template."""
        is_batch = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations = cast(Sequence[Conversation], messages if is_batch else [messages])
        prompts = [encode_chat(each, self._tokenizer, add_generation_prompt) for each in conversations]
        return list(map(self._output, prompts, self._run(prompts, sampling_params, lora_request, None, use_tqdm)))

    def embed(
        self, prompts: PromptInput | Sequence[PromptInput], *, lora_request: Adapters = None, use_tqdm: bool = False
    ) -> list[EmbeddingRequestOutput]:
        """The final state of each prompt's last token, scaled to a length of 1."""
        encoded = self._encode(prompts)
        return [
            EmbeddingRequestOutput(
                str(own.request.id),
                EmbeddingOutput(embedding_of(own).tolist()),
                prompt.token_ids,
                own.request.cached_tokens,
            )
            for prompt, (own,) in zip(
                encoded, self._run(encoded, PROMPT_ONLY, lora_request, None, use_tqdm), strict=True
            )
        ]

    def _encode(self, prompts: PromptInput | Sequence[PromptInput]) -> list[Prompt]:
        listed = [prompts] if isinstance(prompts, str | Mapping) else prompts
        return [encode_prompt(prompt, self._tokenizer) for prompt in listed]

    def _adapters(self, given: Adapters, count: int) -> list[str]:
        names: Sequence[Any] = given if isinstance(given, list | tuple) else [given] * count
        if len(names) != count or not all(isinstance(name, str | None) for name in names):
            raise InputError(f"lora_request must be a name from lora_modules, or one for each of the {count} prompts.")
        for name in names:
            if name and name not in self._adapter_names:
                hint = choices_hint(name, self._adapter_names) if self._adapter_names else "None were given."
                raise InputError(f"lora_request: {name} is not among the lora_modules. {hint}")
        return [name or "" for name in names]

    def _run(
        self, prompts: list[Prompt], params: Params, adapters: Adapters, priority: Sequence[int] | None, use_tqdm: bool
    ) -> list[list[RequestState]]:
        if not isinstance(params, Sequence):
            params = [params or self.get_default_sampling_params()] * len(prompts)
        if priority is None:
            priority = [0] * len(prompts)
        for name, values, kind in (("sampling_params", params, SamplingParams), ("priority", priority, int)):
            if (
                not isinstance(values, Sequence)
                or len(values) != len(prompts)
                or not all(isinstance(value, kind) for value in values)
            ):
                raise InputError(f"{name} must hold one {kind.__name__} for each of the {len(prompts)} prompts.")
        names = self._adapters(adapters, len(prompts))
        families = [self._generations(*each) for each in zip(prompts, params, priority, names, strict=True)]
        self._constrain([own for family in families for own in family])
        engine, total = self._engine, sum(map(len, families))
        try:
            for first, *forks in families:
                engine.add(first, time.perf_counter_ns(), forks)
            with engine.serving(), tqdm(total=total, desc="Processed prompts", disable=not use_tqdm) as bar:
                while engine.scheduler.has_work:
                    bar.update(len(engine.step(time.perf_counter_ns(), time.perf_counter_ns)[2]))
        except BaseException:
            # An interrupted step leaves keys on blocks that were never filled.
            engine.reset()
            raise
        return families

    def _constrain(self, generations: list[RequestState]) -> None:
        """The grammars compile side by side."""
        shaped = [(own, shape) for own in generations if (shape := own.params.structured_outputs)]
        futures = {shape: self._grammars.compile_params(shape) for shape in {shape for _, shape in shaped}}
        for generation, shape in shaped:
            generation.constraint = constraint_for(futures[shape].result(), generation)

    def _generations(self, prompt: Prompt, params: SamplingParams, priority: int, adapter: str) -> list[RequestState]:
        config = self._engine.config
        vocab_size = self._engine.model.config.vocab_size
        check_prompt(prompt.token_ids, config.max_model_len, vocab_size)
        check_logit_bias(params, vocab_size)
        if (params.stop or params.structured_outputs) and self._tokenizer is None:
            raise InputError("stop strings and structured_outputs need a tokenizer, and this model's folder has none.")
        generations = []
        family = requests_for(prompt.token_ids, params, prompt.cache_salt, priority, config, self._ids, adapter)
        for index, (request, token_ids) in enumerate(family):
            detokenizer = None if self._tokenizer is None else Detokenizer(self._tokenizer, token_ids, params)
            generations.append(
                RequestState(request, token_ids, params, detokenizer, index, pools=params is PROMPT_ONLY)
            )
        return generations

    def _output(self, prompt: Prompt, family: list[RequestState]) -> RequestOutput:
        first, answers = family[0].request, list(map(self._answer, family))
        preemptions = sum(own.request.preemptions for own in family)
        return RequestOutput(str(first.id), prompt.text, prompt.token_ids, answers, first.cached_tokens, preemptions)

    def _answer(self, generation: RequestState) -> CompletionOutput:
        request, detokenizer = generation.request, generation.detokenizer
        token_ids, logprobs, wanted = (
            generation.token_ids[request.prompt_tokens :],
            generation.logprobs,
            generation.params.logprobs is not None,
        )
        if detokenizer and self._token_bytes:
            generation.spell()
            detokenizer.finish()
            logprobs = _with_text(logprobs, token_ids, detokenizer.token_texts, self._token_bytes)
        return CompletionOutput(
            index=generation.index,
            text=detokenizer.text if detokenizer else "",
            token_ids=token_ids,
            finish_reason="error" if fault_of(generation) else str(request.finish_reason),
            stop_reason=fault_of(generation) or generation.stop_reason,
            logprobs=logprobs if wanted else None,
            cumulative_logprob=sum(each[token].logprob for each, token in zip(logprobs, token_ids, strict=True))
            if wanted
            else None,
        )


def _with_text(
    logprobs: list[dict[int, Logprob]], token_ids: list[int], pieces: list[str], token_bytes: TokenBytes
) -> list[dict[int, Logprob]]:
    """Fills in each candidate's `decoded_token`. A stop token that is not in the text has no piece."""
    answer = AnswerTokenText(token_bytes)
    decoded = []
    for candidates, token_id, piece in zip(logprobs, token_ids, chain(pieces, repeat(None)), strict=False):
        texts = answer.advance(token_id, piece, candidates)
        decoded.append({key: replace(entry, decoded_token=texts[key].text) for key, entry in candidates.items()})
    return decoded
