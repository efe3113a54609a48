"""Writes requests as bodies: text of the stated length, with shared prefixes where the workload has them."""

import secrets
from typing import Any, NamedTuple

import numpy as np

from testbed.results.records import REJECTED
from testbed.serving.remote.exchange import Exchange
from testbed.serving.remote.server import RemoteServer
from testbed.serving.words import WORDS
from testbed.workload.prompts import prompt_token_ids
from testbed.workload.workload import Workload

_SPACED_WORDS = np.array([f" {word}" for word in WORDS], dtype=object)


class _History(NamedTuple):
    """A conversation so far."""

    turns: list[str]
    # None until the last prompt has had its answer.
    tokens: int | None


class Prompter:
    """Makes the request bodies of one run.

    The words are new in every run, whatever its seed, so nothing that an earlier one left in a cache is hit.

    A chat template is the same in every run, and so by chance are very short prompts. A `cache_salt` hides those too.
    """

    def __init__(self, server: RemoteServer, workload: Workload) -> None:
        self._server = server
        self._workload = workload
        self._salt = secrets.randbits(64)
        # By the row that continues the conversation.
        self._histories: dict[int, _History] = {}

    def body(self, index: int) -> dict[str, Any]:
        """Returns the body for a row of the workload."""
        server = self._server
        workload = self._workload
        body = server.body(self._turns(index), workload.output_tokens.item(index))
        if server.takes_cache_salt:
            body["cache_salt"] = f"{self._salt:016x}"
        if adapter := workload.adapter_of(index):
            body["model"] = adapter
        if server.takes_priority and workload.priority is not None:
            body["priority"] = workload.priority.item(index)
        if workload.tenant is not None:
            body["user"] = workload.tenant_names[workload.tenant.item(index)].encode(errors="replace").decode()
        return body

    def record_answer(self, index: int, exchange: Exchange) -> None:
        """Keeps what the model really said if a next turn repeats it, and frees the exchange's text."""
        history = self._histories.get(index + 1)
        if history and exchange.text and exchange.ending < REJECTED:
            input_tokens = exchange.input_tokens or self._workload.input_tokens.item(index)
            output_tokens = exchange.output_tokens or len(exchange.text)
            answer = "".join(exchange.text).encode(errors="replace").decode()
            self._histories[index + 1] = _History([*history.turns, answer], input_tokens + output_tokens)
        exchange.text = []

    def _turns(self, index: int) -> list[str]:
        """Returns the earlier turns, and a new one with the words that bring the prompt to its stated length."""
        server = self._server
        workload = self._workload
        # One word for each token of the whole prompt.
        words = _SPACED_WORDS[prompt_token_ids(workload, index, len(WORDS), self._salt)]
        history = self._histories.pop(index, None)
        if history and history.tokens:
            earlier_turns = history.turns
            used_tokens = history.tokens + server.turn_tokens
        else:
            earlier_turns = []
            used_tokens = server.prompt_tokens
        used_tokens = min(used_tokens, len(words) - 1)
        num_words = max(1, round((len(words) - used_tokens) / server.word_tokens))
        positions = (used_tokens + np.arange(num_words) * server.word_tokens).astype(np.intp)
        turns = [*earlier_turns, "".join(words[positions].tolist())]
        total_tokens = len(words) + workload.output_tokens.item(index)
        if workload.follows(index + 1) and workload.repeated_tokens(index + 1) >= total_tokens - 1:
            self._histories[index + 1] = _History(turns, None)
        return turns
