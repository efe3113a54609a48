"""Reads request bodies. A field is honoured or refused: none is dropped."""

from array import array
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from testbed.config.settings import Settings
from testbed.errors import InputError
from testbed.serving.answers import check_logit_bias, check_prompt, check_token_ids
from testbed.serving.generation_config import SamplingDefaults
from testbed.serving.params import DEFAULT_MAX_TOKENS, PROMPT_ONLY, SamplingParams
from testbed.serving.reasoning import Thinking
from testbed.serving.server.api import limits
from testbed.serving.server.api.bodies import Json, refuse_the_rest, take, take_all
from testbed.serving.server.api.chats import Chat, ChatReader
from testbed.serving.server.api.errors import ApiError
from testbed.serving.server.api.formats import take_format
from testbed.serving.server.api.output_collector import ParsedRequest
from testbed.serving.server.engine.messages import EngineCoreReady
from testbed.serving.structured import GrammarFormat, grammar_text

MAX_N = 64
MAX_CHOICES = 1024
# Of the lists that every step of a request goes through.
MAX_ITEMS = {"stop": 64, "stop_token_ids": 1024, "logit_bias": 1024}
MAX_STOP_CHARACTERS = 1024
# The core gets a copy with each prompt.
_MAX_GRAMMAR_BYTES = 16 << 20
_SAMPLING = [field.name for field in fields(SamplingParams)]
_NEEDS_WEIGHTS = "needs a model's weights, and this server only simulates its engine."


class _StreamOptions(Struct):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class _Terms(Struct):
    stream: bool = False
    stream_options: Json | None = None
    cache_salt: Annotated[str, Meta(min_length=1, max_length=limits.MAX_CACHE_SALT_CHARACTERS)] | None = None
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] = 0
    # The tenant, for policies that go by it.
    user: Annotated[str, Meta(max_length=256)] = ""
    return_token_ids: bool = False


class _Text(Struct):
    prompt: str | list[Any]
    add_special_tokens: bool = True


class _Input(Struct):
    input: str | list[Any]
    add_special_tokens: bool = True
    encoding_format: Literal["float", "base64"] = "float"


class _ChatSampling(Struct):
    logprobs: bool = False
    top_logprobs: int | None = None
    max_completion_tokens: int | None = None


class _TokenizeOptions(Struct):
    return_token_strs: bool = False


class _Tokens(Struct):
    tokens: list[int]


class RequestParser:
    """Every method raises `ApiError` or `InputError`."""

    def __init__(
        self, tokenizer: Any, ready: EngineCoreReady, model_name: str, settings: Settings, defaults: SamplingDefaults
    ) -> None:
        self._tokenizer, self._ready, self._simulated = tokenizer, ready, settings.simulate
        # By the name in a request.
        self._adapters = {model_name: ""} | {name: name for name in settings.lora_modules or ()}
        self._chats = ChatReader(tokenizer, settings)
        self._defaults = defaults
        self._max_tokenized = max(limits.MAX_TOKENIZED, ready.config.max_model_len)

    def completion(self, raw: bytes) -> ParsedRequest:
        body, adapter = self._body(raw, nullable="max_tokens")
        terms, text, asked, sampling = take(body, _Terms), take(body, _Text), take_format(body), _take_sampling(body)
        refuse_the_rest(body)
        params = _params(self._defaults.fill(sampling, DEFAULT_MAX_TOKENS))
        prompts = self._encode_each(text.prompt, text.add_special_tokens, params.n, "prompt")
        question = self._question(prompts, params, terms, adapter, "prompt")
        return self._constrained(question, *asked) if asked else question

    def embeddings(self, raw: bytes) -> ParsedRequest:
        body, adapter = self._body(raw)
        if self._simulated:
            raise ApiError(400, f"An embedding {_NEEDS_WEIGHTS}")
        terms, given = take(body, _Terms), take(body, _Input)
        refuse_the_rest(body | {"stream": terms.stream or None, "return_token_ids": terms.return_token_ids or None})
        prompts = self._encode_each(given.input, given.add_special_tokens, 1, "input")
        question = self._question(prompts, PROMPT_ONLY, terms, adapter, "input")
        return replace(question, embedding_format=given.encoding_format)

    def chat(self, raw: bytes) -> ParsedRequest:
        body, adapter = self._body(raw)
        terms, chat, own = take(body, _Terms), take(body, Chat), take(body, _ChatSampling)
        asked, toolbox = take_format(body), self._chats.take_toolbox(body, chat)
        sampling = _take_sampling(body)
        refuse_the_rest(body)
        if own.top_logprobs and not own.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        if own.logprobs:
            sampling["logprobs"] = own.top_logprobs or 0
        if own.max_completion_tokens is not None:
            sampling["max_tokens"] = own.max_completion_tokens
        text = self._chats.text(chat)
        thinking = Thinking.after(text, self._chats.reasoning_parser)
        if self._chats.tags_are_special and (toolbox or thinking is not Thinking.NOT):
            sampling["skip_special_tokens"] = False
        prompts = self._encode_each(text, chat.add_special_tokens, 1, "messages")
        question = self._question(prompts, _params(self._defaults.fill(sampling, None)), terms, adapter, "messages")
        question = replace(question, is_chat=True, thinking=thinking, toolbox=toolbox)
        field, shape = asked or ("tools", None)
        if toolbox:
            if asked and toolbox.choice != "auto":
                raise ApiError(400, f"tool_choice forces a call, so {field} would do nothing. Leave one out.", field)
            shape = toolbox.format(shape)
        return self._constrained(question, field, thinking.before(shape)) if shape else question

    def tokenize(self, raw: bytes) -> Json:
        body, _ = self._body(raw)
        given = take(body, Chat) if "messages" in body else take(body, _Text)
        options = take(body, _TokenizeOptions)
        refuse_the_rest(body)
        text = self._chats.text(given) if isinstance(given, Chat) else given.prompt
        if not isinstance(text, str):
            raise ApiError(400, "prompt must be text.", "prompt")
        if limits.is_clearly_too_long(text, self._tokenizer, self._max_tokenized):
            raise ApiError(400, f"The prompt is too long: this route takes {self._max_tokenized:,} tokens.", "prompt")
        tokens = self._tokenizer.encode(text, add_special_tokens=given.add_special_tokens, verbose=False)
        return {
            "count": len(tokens),
            "max_model_len": self._ready.config.max_model_len,
            "tokens": tokens,
            "token_strs": self._tokenizer.convert_ids_to_tokens(tokens) if options.return_token_strs else None,
        }

    def detokenize(self, raw: bytes) -> Json:
        tokens = take_all(self._body(raw)[0], _Tokens).tokens
        if len(tokens) > self._max_tokenized:
            raise ApiError(400, f"tokens can hold {self._max_tokenized:,} ids, not {len(tokens):,}.", "tokens")
        check_token_ids("tokens", tokens, self._ready.vocab_size)
        # Unlike `decode`, this lets other threads run.
        (text,) = self._tokenizer.backend_tokenizer.decode_batch([tokens], skip_special_tokens=False)
        return {"prompt": text}

    def _body(self, raw: bytes, nullable: str = "") -> tuple[Json, str]:
        """With the adapter that its model names, if it names one."""
        limits.check_json_size(raw)
        try:
            body = msgspec.json.decode(raw, type=Json)
            limits.check_field_sizes(body)
        except (ValueError, RecursionError, msgspec.MsgspecError) as error:
            raise ApiError(400, f"The body is not a JSON object: {error}.") from None
        if (model := body.pop("model", None)) not in (None, "", *self._adapters):
            known = ", ".join(map(repr, self._adapters))
            raise ApiError(404, f"There is no model {str(model)[:80]!r} here, only {known}.", "model")
        body = {name: value for name, value in body.items() if value is not None or name == nullable}
        return body, self._adapters.get(model, "")

    def _encode_each(self, given: str | list[Any], add_special_tokens: bool, n: int, field: str) -> list[Sequence[int]]:
        prompts = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
        if len(prompts) * n > MAX_CHOICES:
            raise ApiError(400, f"A request can have {MAX_CHOICES:,} answers over all its prompts.", field)
        return [self._encode(own, add_special_tokens, field) for own in prompts]

    def _encode(self, prompt: Any, add_special_tokens: bool, field: str) -> Sequence[int]:
        """Checks each prompt at once, so that no more are tokenised for a request that will be refused."""
        limit = self._ready.config.max_model_len
        if prompt == "":
            raise ApiError(400, "A prompt is empty.", field)
        if isinstance(prompt, str):
            if limits.is_clearly_too_long(prompt, self._tokenizer, limit):
                raise ApiError(
                    400, f"A prompt of {len(prompt):,} characters is too long for max_model_len {limit}.", field
                )
            prompt = self._tokenizer.encode(prompt, add_special_tokens=add_special_tokens, verbose=False)
        try:
            token_ids = msgspec.convert(prompt, list[int])
            check_prompt(token_ids, limit, self._ready.vocab_size)
        except msgspec.ValidationError:
            raise ApiError(400, f"{field} must be text or token ids, or a list of either.", field) from None
        except InputError as error:
            raise ApiError(400, str(error), field) from None
        return array("i", token_ids)

    def _constrained(self, question: ParsedRequest, field: str, shape: GrammarFormat) -> ParsedRequest:
        try:
            if self._simulated:
                raise InputError(f"Keeping to {field} {_NEEDS_WEIGHTS}")
            question.params.check_constrainable()
            if len(grammar := grammar_text(shape)) * len(question.prompts) > _MAX_GRAMMAR_BYTES:
                raise InputError(f"{field} is too long for so many prompts. Send them in several requests.")
            return replace(question, grammar=grammar, grammar_field=field)
        except InputError as error:
            raise ApiError(400, str(error), field) from None

    def _question(
        self, prompts: Sequence[Sequence[int]], params: SamplingParams, terms: _Terms, adapter: str, field: str
    ) -> ParsedRequest:
        if terms.stream_options is not None and not terms.stream:
            raise ApiError(400, "stream_options needs stream to be true.", "stream_options")
        options = take_all(terms.stream_options or {}, _StreamOptions)
        if terms.priority and not self._ready.reads_priority:
            raise ApiError(400, "priority does nothing unless the server has --scheduling-policy priority.", "priority")
        try:
            check_logit_bias(params, self._ready.vocab_size)
        except InputError as error:
            raise ApiError(400, str(error), "logit_bias") from None
        limits.check_answers(list(map(len, prompts)), params, self._ready.config.max_model_len, field)
        return ParsedRequest(
            prompts=prompts,
            params=params,
            priority=terms.priority,
            tenant=terms.user,
            stream=terms.stream,
            final_usage=options.include_usage,
            running_usage=options.continuous_usage_stats,
            adapter=adapter,
            gives_token_ids=terms.return_token_ids,
            cache_salt=terms.cache_salt,
        )


def _take_sampling(body: Json) -> Json:
    return {name: body.pop(name) for name in _SAMPLING if name in body}


def _params(sampling: Json) -> SamplingParams:
    for name, most in MAX_ITEMS.items():
        if isinstance(items := sampling.get(name), list | dict) and len(items) > most:
            raise ApiError(400, f"{name} can hold {most:,} items, not {len(items):,}.", name)
    if isinstance(n := sampling.get("n"), int) and not 1 <= n <= MAX_N:
        raise ApiError(400, f"n must be from 1 to {MAX_N}.", "n")
    try:
        params = SamplingParams(**sampling)
    except (ValueError, OverflowError) as error:
        raise ApiError(
            400, str(error), next((word for word in str(error).split() if word in _SAMPLING), None)
        ) from None
    if max(map(len, params.stop), default=0) > MAX_STOP_CHARACTERS:
        raise ApiError(400, f"A stop string can have {MAX_STOP_CHARACTERS:,} characters.", "stop")
    return params
