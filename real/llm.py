"""Offline generation, with the interface that vLLM's users know."""

import os
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, count, repeat
from typing import Any, cast

from tqdm import tqdm

from testbed.config.settings import parse_settings
from testbed.config.units import NS_PER_S
from testbed.errors import InputError, choices_hint
from testbed.real.beam_search import BeamSearch
from testbed.real.engine import Engine
from testbed.real.output_processor import RequestState
from testbed.real.runner.pooling import embedding_of
from testbed.real.structured.grammars import GrammarManager, constraint_for, grammar_error
from testbed.serving.answers import check_logit_bias, check_prompt, requests_for
from testbed.serving.chat_templates import Conversation
from testbed.serving.detokenizer import Detokenizer
from testbed.serving.generation_config import SamplingDefaults
from testbed.serving.outputs import (
    BeamSearchOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    RequestOutput,
)
from testbed.serving.params import PROMPT_ONLY, BeamSearchParams, SamplingParams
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
        self._grammars = GrammarManager(self._engine)
        folder = self._engine.folder
        self._tokenizer = load_tokenizer(folder) if folder else None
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
        answers = self._run(encoded, sampling_params, lora_request, priority, use_tqdm)
        return list(map(self._request_output, encoded, answers))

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
        prompts = [encode_chat(chat, self._tokenizer, add_generation_prompt) for chat in conversations]
        answers = self._run(prompts, sampling_params, lora_request, None, use_tqdm)
        return list(map(self._request_output, prompts, answers))

    def beam_search(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        params: BeamSearchParams,
        lora_request: Adapters = None,
        use_tqdm: bool = False,
        concurrency_limit: int | None = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[BeamSearchOutput]:
        """Returns each prompt's best beams. It searches `concurrency_limit` prompts at a time, or else all at once.

        Raises `InputError`, before any is run, if one is empty or too long.
        """
        if not isinstance(params, BeamSearchParams):
            raise InputError(f"params must be a BeamSearchParams, not a {type(params).__name__}.")
        if concurrency_limit is not None and not (type(concurrency_limit) is int and concurrency_limit > 0):
            raise InputError(f"concurrency_limit must be None or an integer, 1 or more, not {concurrency_limit!r}.")
        encoded = self._encode(prompts)
        if priority is None or isinstance(priority, int):
            priority = [priority or 0] * len(encoded)
        _check_one_per_prompt("priority", priority, int, len(encoded))
        adapter_names = self._adapter_per_prompt(lora_request, len(encoded))
        searches = list(map(partial(BeamSearch, self._engine, self._ids, params), encoded, priority, adapter_names))
        if searches:
            self._run_searches(searches, concurrency_limit or len(searches), use_tqdm)
        return [self._beam_search_output(search, params) for search in searches]

    def embed(
        self, prompts: PromptInput | Sequence[PromptInput], *, lora_request: Adapters = None, use_tqdm: bool = False
    ) -> list[EmbeddingRequestOutput]:
        """Returns the final state of each prompt's last token, scaled to a length of 1."""
        encoded = self._encode(prompts)
        answers = self._run(encoded, PROMPT_ONLY, lora_request, None, use_tqdm)
        outputs = []
        for prompt, (state,) in zip(encoded, answers, strict=True):
            request = state.request
            embedding = EmbeddingOutput(embedding_of(state).tolist())
            outputs.append(EmbeddingRequestOutput(str(request.id), embedding, prompt.token_ids, request.cached_tokens))
        return outputs

    def _encode(self, prompts: PromptInput | Sequence[PromptInput]) -> list[Prompt]:
        is_one = isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable)
        listed = cast(Iterable[PromptInput], [prompts] if is_one else prompts)
        return [encode_prompt(prompt, self._tokenizer) for prompt in listed]

    def _adapter_per_prompt(self, given: Adapters, count: int) -> list[str]:
        """Returns each prompt's adapter, with "" for the base model. Raises `InputError`."""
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
        """Checks the arguments and runs the prompts to their ends. Returns each prompt's `n` answers."""
        if not isinstance(params, Sequence):
            params = [params or self.get_default_sampling_params()] * len(prompts)
        if priority is None:
            priority = [0] * len(prompts)
        _check_one_per_prompt("sampling_params", params, SamplingParams, len(prompts))
        _check_one_per_prompt("priority", priority, int, len(prompts))
        adapter_names = self._adapter_per_prompt(adapters, len(prompts))
        answers = list(map(self._new_states, prompts, params, priority, adapter_names))
        self._add_constraints(list(chain.from_iterable(answers)))
        total = sum(map(len, answers))
        with self._serving(), tqdm(total=total, desc="Processed prompts", disable=not use_tqdm) as bar:
            self._run_engine(answers, bar)
        return answers

    def _run_searches(self, searches: list[BeamSearch], group_size: int, use_tqdm: bool) -> None:
        """Runs the searches to their ends, a group at a time. Those of a group take each round together."""
        total = sum(search.max_rounds for search in searches)
        with self._serving(), tqdm(total=total, desc="Beam search", unit="token", disable=not use_tqdm) as bar:
            for start in range(0, len(searches), group_size):
                group = searches[start : start + group_size]
                while group := [search for search in group if not search.is_done]:
                    self._run_engine([[state] for search in group for state in search.next_round()])
                    for search in group:
                        search.advance()
                    bar.update(len(group))

    @contextmanager
    def _serving(self) -> Iterator[None]:
        """Surrounds the steps of one call, and leaves the engine usable if that is interrupted."""
        try:
            with self._engine.serving():
                yield
        except BaseException:
            # An interrupted step leaves keys on blocks that were never filled.
            self._engine.reset()
            raise

    def _run_engine(self, answers: list[list[RequestState]], bar: Any = None) -> None:
        """Adds each prompt's answers, and steps until all have ended. A progress bar counts them."""
        engine = self._engine
        for first, *forks in answers:
            engine.add(first, time.perf_counter_ns(), forks)
        while engine.scheduler.has_work:
            plan, _, finished = engine.step(time.perf_counter_ns(), time.perf_counter_ns)
            if not plan.tokens:
                time.sleep(max(0, engine.scheduler.next_wakeup_ns - time.perf_counter_ns()) / NS_PER_S)
            if bar is not None:
                bar.update(len(finished))

    def _add_constraints(self, states: list[RequestState]) -> None:
        """Gives a constraint to each request with structured outputs. Their grammars compile side by side."""
        futures = {}
        for state in states:
            structure = state.params.structured_outputs
            if structure and structure not in futures:
                futures[structure] = self._grammars.compile_params(structure)
        for state in states:
            if structure := state.params.structured_outputs:
                state.constraint = constraint_for(futures[structure].result(), state)

    def _new_states(self, prompt: Prompt, params: SamplingParams, priority: int, adapter: str) -> list[RequestState]:
        """Returns a state for each of a prompt's `n` answers. Raises `InputError`."""
        config = self._engine.config
        vocab_size = self._engine.model.config.vocab_size
        check_prompt(prompt.token_ids, config, vocab_size)
        check_logit_bias(params, vocab_size)
        if (params.stop or params.structured_outputs) and self._tokenizer is None:
            raise InputError("stop strings and structured_outputs need a tokenizer, and this model's folder has none.")
        states = []
        siblings = requests_for(prompt.token_ids, params, prompt.cache_salt, priority, config, self._ids, adapter)
        for index, (request, token_ids) in enumerate(siblings):
            detokenizer = None if self._tokenizer is None else Detokenizer(self._tokenizer, token_ids, params)
            states.append(RequestState(request, token_ids, params, detokenizer, index, pools=params is PROMPT_ONLY))
        return states

    def _request_output(self, prompt: Prompt, states: list[RequestState]) -> RequestOutput:
        first = states[0].request
        completions = list(map(self._completion_output, states))
        preemptions = sum(state.request.preemptions for state in states)
        return RequestOutput(
            str(first.id), prompt.text, prompt.token_ids, completions, first.cached_tokens, preemptions
        )

    def _beam_search_output(self, search: BeamSearch, params: BeamSearchParams) -> BeamSearchOutput:
        beams = search.best_beams()
        if self._tokenizer is None:
            return BeamSearchOutput(beams)
        decode = partial(self._tokenizer.decode, skip_special_tokens=params.skip_special_tokens)
        return BeamSearchOutput([replace(beam, text=decode(beam.tokens)) for beam in beams])

    def _completion_output(self, state: RequestState) -> CompletionOutput:
        token_ids = state.token_ids[state.request.prompt_tokens :]
        logprobs = state.logprobs
        detokenizer = state.detokenizer
        if detokenizer and self._token_bytes:
            state.detokenize()
            detokenizer.finish()
            logprobs = _with_text(logprobs, token_ids, detokenizer.token_texts, self._token_bytes)
        cumulative_logprob = None
        wants_logprobs = state.params.logprobs is not None
        if wants_logprobs:
            positions = zip(logprobs, token_ids, strict=True)
            cumulative_logprob = sum(candidates[token_id].logprob for candidates, token_id in positions)
        error = grammar_error(state)
        return CompletionOutput(
            index=state.index,
            text=detokenizer.text if detokenizer else "",
            token_ids=token_ids,
            finish_reason="error" if error else str(state.request.finish_reason),
            stop_reason=error or state.stop_reason,
            logprobs=logprobs if wants_logprobs else None,
            cumulative_logprob=cumulative_logprob,
        )


def _check_one_per_prompt(name: str, values: Any, value_type: type, count: int) -> None:
    has_count = isinstance(values, Sequence) and len(values) == count
    if not has_count or not all(isinstance(value, value_type) for value in values):
        raise InputError(f"{name} must hold one {value_type.__name__} for each of the {count} prompts.")


def _with_text(
    logprobs: list[dict[int, Logprob]], token_ids: list[int], token_texts: list[str], token_bytes: TokenBytes
) -> list[dict[int, Logprob]]:
    """Fills in each candidate's `decoded_token`. A stop token that is not in the answer has no text."""
    answer = AnswerTokenText(token_bytes)
    decoded = []
    for candidates, token_id, text in zip(logprobs, token_ids, chain(token_texts, repeat(None)), strict=False):
        texts = answer.advance(token_id, text, candidates)
        decoded.append({key: replace(entry, decoded_token=texts[key].text) for key, entry in candidates.items()})
    return decoded
