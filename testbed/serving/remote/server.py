"""Finds out, with a few small requests, what a server serves and how it counts a prompt."""

import asyncio
import json
import random
import time
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from testbed.errors import InputError, choices_hint
from testbed.serving.remote.connection import PATHS, Connection
from testbed.serving.remote.exchange import Exchange, error_message
from testbed.serving.remote.gauges import fetch_page, read_pool
from testbed.serving.words import WORDS

_LISTING_S = 15
_FEW_WORDS = 8
_KEY_HINT = " Give its key with --api-key or TESTBED_API_KEY."
# Fields that not every server takes, and what it costs to give one up.
_OPTIONAL: dict[str, tuple[Any, str]] = {
    "ignore_eos": (True, "answers may be shorter than the load says"),
    "stream_options": ({"include_usage": True}, "it may give no usage"),
}


@dataclass
class Server:
    # In requests, and the checkpoint behind that if the server tells.
    name: str
    model: str
    endpoint: str
    simulated: bool = False
    # Those of `max_model_len`, `num_blocks` and `block_size` that it tells.
    limits: dict[str, int] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)
    takes_priority: bool = False
    # Tokens for each word, those that the server adds to a prompt, and those that it adds for each further turn.
    word_tokens: float = 1.0
    prompt_tokens: float = 0.0
    turn_tokens: float = 0.0
    warnings: list[str] = field(default_factory=list)

    def body(self, turns: list[str], max_tokens: int) -> dict[str, Any]:
        """`turns` are what the user and the model said in turn."""
        messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
        prompt = {"messages": messages} if self.endpoint == "chat" else {"prompt": "".join(turns)}
        return {"model": self.name, **prompt, "max_tokens": max_tokens, "temperature": 0, "stream": True, **self.extras}


async def meet(
    connection: Connection,
    model: str | None,
    name: str | None,
    timeout_s: float,
    structured_outputs: dict[str, Any] | None = None,
) -> Server:
    """`model`, `name` and `structured_outputs` are those that the user gave. Raises `InputError`."""
    server = await _listed(connection, model, name)
    server.limits |= read_pool(await fetch_page(connection))

    async def ask(*counts: int, **fields: Any) -> Exchange:
        turns = ["".join(f" {word}" for word in random.sample(WORDS, count)) for count in counts]
        exchange = Exchange(time.perf_counter_ns())
        try:
            await asyncio.wait_for(connection.ask(server.body(turns, 1) | fields, exchange), timeout_s)
        except TimeoutError:
            raise InputError(f"--url {connection.root}: a short request got no answer within --timeout.") from None
        return exchange

    for refused in ((), *combinations(_OPTIONAL, 1), _OPTIONAL):
        server.extras = {key: value for key, (value, _) in _OPTIONAL.items() if key not in refused}
        server.warnings = [f"The server does not take {key}, so {_OPTIONAL[key][1]}." for key in refused]
        if (few := await ask(_FEW_WORDS)).status not in (400, 422):
            break
    if few.fault:
        mend = {401: _KEY_HINT, 403: _KEY_HINT, 404: " Check the URL, --model and --endpoint."}
        raise InputError(f"--url {connection.root}{PATHS[server.endpoint]}: {few.fault}.{mend.get(few.status, '')}")
    server.takes_priority = not (await ask(_FEW_WORDS, priority=1)).fault
    if few.input_tokens and (many := (await ask(len(WORDS))).input_tokens) and many > few.input_tokens:
        server.word_tokens = (many - few.input_tokens) / (len(WORDS) - _FEW_WORDS)
        server.prompt_tokens = max(0.0, few.input_tokens - _FEW_WORDS * server.word_tokens)
        if server.endpoint == "chat" and (three := (await ask(*[_FEW_WORDS] * 3)).input_tokens):
            server.turn_tokens = three - few.input_tokens - 2 * _FEW_WORDS * server.word_tokens
    if structured_outputs:
        # This also has the server compile it, which is then no part of the measurement.
        server.extras["structured_outputs"] = structured_outputs
        if fault := (await ask(_FEW_WORDS)).fault:
            raise InputError(f"--structured-outputs: the server does not take it: {fault}")
    return server


async def _listed(connection: Connection, model: str | None, name: str | None) -> Server:
    status, body = await connection.page("/v1/models", _LISTING_S)
    cause = connection.without_key(error_message(body))
    if not status:
        raise InputError(f"--url {connection.root}: {cause}. Check that the server is up.")
    if status in (401, 403):
        raise InputError(f"--url {connection.root}: status {status}: {cause}.{_KEY_HINT}")
    try:
        listed = {str(entry["id"]): entry for entry in json.loads(body)["data"]} if status == 200 else {}
    except (ValueError, LookupError, TypeError, RecursionError):
        listed = {}
    if name is None:
        fitting = [own for own, entry in listed.items() if model in (None, own, entry.get("root"))]
        # An adapter is listed with its model as its parent.
        fitting = [own for own in fitting if not listed[own].get("parent")] or fitting
        if model and (model in listed or not listed):
            name = model
        elif len(fitting) == 1:
            name = fitting[0]
        elif listed:
            hint = choices_hint(model or "", list(listed)[:20])
            raise InputError(f"--url {connection.root}: say which of its models with --served-model-name. {hint}")
        else:
            raise InputError(f"--url {connection.root}: it lists no models at /v1/models. Check it, or give --model.")
    entry = listed.get(name, {})
    limits = {"max_model_len": own} if type(own := entry.get("max_model_len")) is int and own > 1 else {}
    return Server(
        name, model or str(entry.get("root") or name), connection.endpoint, entry.get("simulated") is True, limits
    )
