"""Reads request bodies. A field is honoured or refused: none is dropped."""

from dataclasses import fields, replace
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from testbed.errors import InputError
from testbed.serving.answers import check_prompt, check_token_ids
from testbed.serving.params import SamplingParams
from testbed.serving.prompts import Prompt, chat_text
from testbed.serving.server.calls import Question
from testbed.serving.server.errors import ApiError
from testbed.serving.server.messages import Ready

MOST_N = 64
MOST_CHOICES = 1024
# Of the lists that every step of a request goes through.
MOST_ITEMS = {"stop": 64, "stop_token_ids": 1024, "logit_bias": 1024}
LONGEST_STOP = 1024
_SAMPLING = [field.name for field in fields(SamplingParams)]
# Fields that we lack, with the values that ask for nothing.
_IDLE: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "store": (False,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "response_format": ({"type": "text"},),
    "tools": ([],),
    "tool_calls": ([],),
    "annotations": ([],),
    "tool_choice": ("none",),
    "continue_final_message": (False,),
}
Json = dict[str, Any]
Shape = TypeVar("Shape", bound=Struct)


class _StreamOptions(Struct):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class _Terms(Struct):
    stream: bool = False
    stream_options: Json | None = None
    cache_salt: Annotated[str, Meta(min_length=1)] | None = None
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] = 0
    # The tenant, for policies that go by it.
    user: Annotated[str, Meta(max_length=256)] = ""


class _Text(Struct):
    prompt: str | list[Any]
    add_special_tokens: bool = True


class _Chat(Struct):
    messages: list[Json]
    add_generation_prompt: bool = True
    # The template has put them in.
    add_special_tokens: bool = False


class _ChatSampling(Struct):
    logprobs: bool = False
    top_logprobs: int | None = None
    max_completion_tokens: int | None = None


class _Message(Struct):
    role: str
    content: str | list[Json]
    name: str | None = None


class _Tokens(Struct):
    tokens: list[int]


class Reader:
    """Every method raises `ApiError` or `InputError`."""

    def __init__(self, tokenizer: Any, ready: Ready, model_name: str) -> None:
        self._tokenizer, self._ready, self._model_name = tokenizer, ready, model_name
        # No text with more characters fits, which is quicker to see than to find by tokenising it.
        self._longest_text = ready.config.max_model_len * max(map(len, tokenizer.get_vocab()))

    def completion(self, raw: bytes) -> Question:
        body = self._body(raw, nullable="max_tokens")
        terms, text, sampling = _take(body, _Terms), _take(body, _Text), _take_sampling(body)
        _refuse_the_rest(body)
        given = text.prompt
        prompts = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
        params = _params(sampling)
        if len(prompts) * params.n > MOST_CHOICES:
            raise ApiError(400, f"A request can have {MOST_CHOICES:,} answers over all its prompts.", "prompt")
        return self._question([self._encode(own, text.add_special_tokens) for own in prompts], params, terms, "prompt")

    def chat(self, raw: bytes) -> Question:
        body = self._body(raw)
        terms, chat, own = _take(body, _Terms), _take(body, _Chat), _take(body, _ChatSampling)
        sampling = {"max_tokens": None} | _take_sampling(body)
        _refuse_the_rest(body)
        if own.top_logprobs and not own.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        if own.logprobs:
            sampling["logprobs"] = own.top_logprobs or 0
        if own.max_completion_tokens is not None:
            sampling["max_tokens"] = own.max_completion_tokens
        return self._question([self._encode_chat(chat)], _params(sampling), terms, "messages")

    def tokenize(self, raw: bytes) -> Json:
        body = self._body(raw)
        given = _take(body, _Chat) if "messages" in body else _take(body, _Text)
        _refuse_the_rest(body)
        if isinstance(given, _Text) and not isinstance(given.prompt, str):
            raise ApiError(400, "prompt must be text.", "prompt")
        prompt = (
            self._encode_chat(given)
            if isinstance(given, _Chat)
            else self._encode(given.prompt, given.add_special_tokens)
        )
        tokens = prompt.token_ids
        return {"count": len(tokens), "max_model_len": self._ready.config.max_model_len, "tokens": tokens}

    def detokenize(self, raw: bytes) -> Json:
        body = self._body(raw)
        tokens = _take(body, _Tokens).tokens
        _refuse_the_rest(body)
        check_token_ids("tokens", tokens, self._ready.vocab_size)
        return {"prompt": self._tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=False)}

    def _body(self, raw: bytes, nullable: str = "") -> Json:
        try:
            body = msgspec.json.decode(raw, type=Json)
        except (ValueError, RecursionError, msgspec.MsgspecError) as error:
            raise ApiError(400, f"The body is not a JSON object: {error}.") from None
        if (model := body.pop("model", None)) not in (None, "", self._model_name):
            raise ApiError(404, f"There is no model {str(model)[:80]!r} here, only {self._model_name!r}.", "model")
        return {name: value for name, value in body.items() if value is not None or name == nullable}

    def _encode(self, prompt: Any, add_special_tokens: bool) -> Prompt:
        if not isinstance(prompt, str):
            try:
                return Prompt(None, msgspec.convert(prompt, list[int]))
            except msgspec.ValidationError:
                raise ApiError(400, "prompt must be text or token ids, or a list of either.", "prompt") from None
        if len(prompt) > self._longest_text:
            limit = self._ready.config.max_model_len
            raise ApiError(
                400, f"A prompt of {len(prompt):,} characters is longer than max_model_len {limit}.", "prompt"
            )
        return Prompt(prompt, self._tokenizer.encode(prompt, add_special_tokens=add_special_tokens, verbose=False))

    def _encode_chat(self, chat: _Chat) -> Prompt:
        text = chat_text(list(map(_message, chat.messages)), self._tokenizer, chat.add_generation_prompt)
        return self._encode(text, chat.add_special_tokens)

    def _question(self, prompts: list[Prompt], params: SamplingParams, terms: _Terms, field: str) -> Question:
        if terms.stream_options is not None and not terms.stream:
            raise ApiError(400, "stream_options needs stream to be true.", "stream_options")
        options = _take(rest := dict(terms.stream_options or {}), _StreamOptions)
        _refuse_the_rest(rest)
        if terms.priority and not self._ready.reads_priority:
            raise ApiError(400, "priority does nothing unless the server has --scheduling-policy priority.", "priority")
        for prompt in prompts:
            try:
                if prompt.text == "":
                    raise InputError("A prompt is empty.")
                check_prompt(prompt.token_ids, params, self._ready.config.max_model_len, self._ready.vocab_size)
            except InputError as error:
                raise ApiError(400, str(error), "logit_bias" if "logit_bias" in str(error) else field) from None
        prompts = [replace(prompt, text=None, cache_salt=terms.cache_salt) for prompt in prompts]
        usage = options.include_usage, options.continuous_usage_stats
        return Question(prompts, params, terms.priority, terms.user, terms.stream, *usage)


def _take(body: Json, shape: type[Shape]) -> Shape:
    """Removes a shape's fields from a body."""
    given = {name: value for name in shape.__struct_fields__ if (value := body.pop(name, None)) is not None}
    try:
        return msgspec.convert(given, shape)
    except msgspec.ValidationError as error:
        param = next(
            (name for name in shape.__struct_fields__ if f"`$.{name}" in str(error) or f"`{name}`" in str(error)), None
        )
        raise ApiError(400, f"{param}: {str(error).partition(' - at ')[0]}.", param) from None


def _take_sampling(body: Json) -> Json:
    return {name: body.pop(name) for name in _SAMPLING if name in body}


def _refuse_the_rest(body: Json) -> None:
    for name, value in body.items():
        if value is not None and value not in _IDLE.get(name, ()):
            why = "A client cannot supply or change a chat template." if "chat_template" in name else "Leave it out."
            raise ApiError(400, f"The field {name[:80]} is not supported. {why}", name[:80])


def _params(sampling: Json) -> SamplingParams:
    for name, most in MOST_ITEMS.items():
        if isinstance(items := sampling.get(name), list | dict) and len(items) > most:
            raise ApiError(400, f"{name} can hold {most:,} items, not {len(items):,}.", name)
    if isinstance(n := sampling.get("n"), int) and not 1 <= n <= MOST_N:
        raise ApiError(400, f"n must be from 1 to {MOST_N}.", "n")
    try:
        params = SamplingParams(**sampling)
    except (ValueError, OverflowError) as error:
        raise ApiError(
            400, str(error), next((word for word in str(error).split() if word in _SAMPLING), None)
        ) from None
    if max(map(len, params.stop), default=0) > LONGEST_STOP:
        raise ApiError(400, f"A stop string can have {LONGEST_STOP:,} characters.", "stop")
    return params


def _message(given: Json) -> dict[str, str]:
    message = _take(given, _Message)
    _refuse_the_rest(given)
    content = message.content
    if not isinstance(content, str):
        for part in content:
            if part.get("type") != "text" or not isinstance(part.get("text"), str):
                raise ApiError(
                    400, f"Content of type {str(part.get('type'))[:40]} is not supported, only text.", "messages"
                )
            _refuse_the_rest({name: value for name, value in part.items() if name not in ("type", "text")})
        content = "\n".join(part["text"] for part in content)
    return {"role": message.role, "content": content} | ({"name": message.name} if message.name else {})
