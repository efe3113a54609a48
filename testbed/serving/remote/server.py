"""Finds out, with a few small requests, what a server serves and how it counts a prompt."""

import asyncio
import json
import math
import random
import secrets
import time
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from testbed.config.engines.vllm_releases import nearest_version
from testbed.errors import InputError, choices_hint
from testbed.serving.remote.cache_info import CacheInfo, read_cache_info
from testbed.serving.remote.connection import PATHS, Connection
from testbed.serving.remote.exchange import Exchange, error_message
from testbed.serving.remote.gauges import read_gauges
from testbed.serving.remote.metrics_page import fetch_metrics_page
from testbed.serving.words import WORDS

_LISTING_S = 15
_FEW_WORDS = 8
# No model begins an answer like this unless it is made to.
_FORCED_ANSWER = "QZXJ"
_KEY_HINT = " Give its key with --api-key or TESTBED_API_KEY."
# Left out, these would take the defaults of the model's generation_config.json, and add work to every step.
_NO_PENALTIES = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}
# Fields that not every server takes, and what it costs to give one up.
_OPTIONAL: dict[str, tuple[Any, str]] = {
    "ignore_eos": (True, "answers may be shorter than the load says"),
    "stream_options": ({"include_usage": True}, "it may give no usage"),
}


@dataclass
class RemoteServer:
    # In requests, and the checkpoint behind that if the server tells.
    name: str
    model: str
    endpoint: str
    simulated: bool = False
    # The `owned_by` of its model, which names the engine, and all the names that it lists.
    owner: str | None = None
    listed_names: tuple[str, ...] = ()
    cache: CacheInfo | None = None
    speculates: bool = False
    # Those of `max_model_len`, `num_blocks`, `block_size` and `engine_version` that it tells.
    limits: dict[str, Any] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)
    # That it takes a field does not show that it acts on it.
    takes_priority: bool = False
    takes_cache_salt: bool = False
    # Tokens for each word, those that the server adds to a prompt, and those that it adds for each further turn.
    word_tokens: float = 1.0
    prompt_tokens: float = 0.0
    turn_tokens: float = 0.0
    warnings: list[str] = field(default_factory=list)

    @property
    def replicas(self) -> int:
        return self.cache.replicas if self.cache else 1

    def body(self, turns: list[str], max_tokens: int) -> dict[str, Any]:
        """`turns` are what the user and the model said in turn."""
        messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
        prompt = {"messages": messages} if self.endpoint == "chat" else {"prompt": "".join(turns)}
        return {"model": self.name, **prompt, "max_tokens": max_tokens, "temperature": 0, "stream": True, **self.extras}


async def probe_server(
    connection: Connection,
    model: str | None,
    name: str | None,
    timeout_s: float,
    structured_outputs: dict[str, Any] | None = None,
) -> RemoteServer:
    """`model`, `name` and `structured_outputs` are those that the user gave. Raises `InputError`."""
    server = await _listed(connection, model, name)
    metrics = await fetch_metrics_page(connection)
    server.cache = read_cache_info(metrics, sums_blocks=server.owner != "testbed")
    if server.cache:
        server.limits |= {"num_blocks": server.cache.num_blocks, "block_size": server.cache.block_size}
    server.speculates = not math.isnan(read_gauges(metrics)["total_drafts"])
    if server.owner in (None, "vllm") and (version := await _vllm_version(connection)):
        server.limits["engine_version"] = version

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
    if server.speculates:
        server.warnings.append("The server speculates on prompts of random words, so drafts fare as on no real text.")
    if few.fault:
        mend = {401: _KEY_HINT, 403: _KEY_HINT, 404: " Check the URL, --model and --endpoint."}
        raise InputError(f"--url {connection.root}{PATHS[server.endpoint]}: {few.fault}.{mend.get(few.status, '')}")
    if not (await ask(_FEW_WORDS, **_NO_PENALTIES)).fault:
        server.extras |= _NO_PENALTIES
    server.takes_priority = not (await ask(_FEW_WORDS, priority=1)).fault
    server.takes_cache_salt = not (await ask(_FEW_WORDS, cache_salt=secrets.token_hex(16))).fault
    if few.input_tokens and (many := (await ask(len(WORDS))).input_tokens) and many > few.input_tokens:
        server.word_tokens = (many - few.input_tokens) / (len(WORDS) - _FEW_WORDS)
        server.prompt_tokens = max(0.0, few.input_tokens - _FEW_WORDS * server.word_tokens)
        if server.endpoint == "chat" and (three := (await ask(*[_FEW_WORDS] * 3)).input_tokens):
            server.turn_tokens = three - few.input_tokens - 2 * _FEW_WORDS * server.word_tokens
    if structured_outputs:
        forced = await ask(_FEW_WORDS, structured_outputs={"choice": [_FORCED_ANSWER]})
        if not _FORCED_ANSWER.startswith("".join(forced.text).strip()):
            # It is not refused, since a reasoning model keeps to a shape only once it has finished thinking.
            server.warnings.append(
                "A probe's answer did not keep to its structured_outputs, so --structured-outputs may have no effect."
            )
        # This also has the server compile it, which is then no part of the measurement.
        server.extras["structured_outputs"] = structured_outputs
        if fault := (await ask(_FEW_WORDS)).fault:
            raise InputError(f"--structured-outputs: the server does not take it: {fault}")
    return server


async def _vllm_version(connection: Connection) -> str | None:
    """Returns the known release nearest to the one that the server gives at `/version`."""
    _, body = await connection.page("/version", _LISTING_S)
    try:
        version = str(json.loads(body)["version"])
        # That is what a build without git tags calls itself.
        return None if version.startswith("0.1.dev") else nearest_version(version)
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


async def _listed(connection: Connection, model: str | None, name: str | None) -> RemoteServer:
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
    return RemoteServer(
        name,
        model or str(entry.get("root") or name),
        connection.endpoint,
        simulated=entry.get("simulated") is True,
        owner=entry.get("owned_by"),
        listed_names=tuple(listed),
        limits=limits,
    )
