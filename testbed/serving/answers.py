"""From a prompt to the scheduler's requests, one for each of its answers."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from testbed.config.engine import EngineConfig
from testbed.errors import InputError
from testbed.policy.kv_cache.keys import TokenKeys
from testbed.policy.request import Request
from testbed.serving.params import SamplingParams

# The requests for one prompt, each with the list that its keys read.
SiblingRequests = Sequence[tuple[Request, list[int]]]


def check_prompt(token_ids: Sequence[int], max_model_len: int, vocab_size: int) -> None:
    """Raises `InputError` if an engine could not run it."""
    if not 0 < len(token_ids) < max_model_len:
        raise InputError(
            f"A prompt has {len(token_ids)} tokens. "
            f"With max_model_len {max_model_len} it needs 1 to {max_model_len - 1}."
        )
    check_token_ids("A prompt", token_ids, vocab_size)


def check_logit_bias(params: SamplingParams, vocab_size: int) -> None:
    check_token_ids("logit_bias", [token for token, _ in params.logit_bias], vocab_size)


def check_token_ids(owner: str, token_ids: Sequence[int], vocab_size: int) -> None:
    if token_ids and (min(token_ids) < 0 or max(token_ids) >= vocab_size):
        raise InputError(f"{owner} has a token id outside the vocabulary, which runs from 0 to {vocab_size - 1}.")


def adapter_salt(adapter: str, salt: str | None = None) -> str | None:
    """The salt for a request's `TokenKeys`. An adapter changes the KV, and no two pairs give the same salt."""
    return json.dumps([adapter, salt]) if adapter or salt is not None else None


def requests_for(
    prompt: Sequence[int],
    params: SamplingParams,
    salt: str | None,
    priority: int,
    config: EngineConfig,
    ids: Iterator[int],
    adapter: str = "",
) -> SiblingRequests:
    """Each request's tokens are to be appended to its list."""
    numbers = [next(ids) for _ in range(params.n)]
    # With the prefix cache off, several answers to one prompt still look for its blocks. Only they may find them.
    salt = adapter_salt(adapter, salt if config.enable_prefix_caching or params.n == 1 else f"alone {numbers[0]}")
    wanted, lists = params.max_tokens or config.max_model_len, [list(prompt) for _ in numbers]
    terms: dict[str, Any] = {"priority": priority, "has_siblings": params.n > 1, "adapter": adapter}
    return [
        (Request(number, len(prompt), wanted, TokenKeys(own, salt), **terms), own)
        for number, own in zip(numbers, lists, strict=True)
    ]
