"""A workload's requests as bodies: text of the stated length, which begins alike where the workload says so."""

import secrets
from typing import Any

import numpy as np

from testbed.results.records import REJECTED
from testbed.serving.remote.exchange import Exchange
from testbed.serving.remote.server import RemoteServer
from testbed.serving.words import WORDS
from testbed.workload.prompts import prompt_token_ids
from testbed.workload.workload import Workload

_SPACED = np.array([f" {word}" for word in WORDS], dtype=object)


class Prompter:
    """The words are new in every run, whatever its seed, so nothing that an earlier one left in a cache is hit.

    A chat template is the same in every run, and so by chance are very short prompts. A `cache_salt` hides those too.
    """

    def __init__(self, server: RemoteServer, workload: Workload) -> None:
        self._server, self._workload = server, workload
        self._salt = secrets.randbits(64)
        # By the row that goes on from them: a conversation's turns so far, and their tokens once it has its answer.
        self._histories: dict[int, tuple[list[str], int | None]] = {}

    def body(self, index: int) -> dict[str, Any]:
        server, workload = self._server, self._workload
        words = _SPACED[prompt_token_ids(workload, index, len(WORDS), self._salt)]
        turns, tokens = self._histories.pop(index, ([], None))
        turns, start = (turns, tokens + server.turn_tokens) if tokens else ([], server.prompt_tokens)
        start = min(start, len(words) - 1)
        count = max(1, round((len(words) - start) / server.word_tokens))
        turns = [*turns, "".join(words[(start + np.arange(count) * server.word_tokens).astype(np.intp)].tolist())]
        said = len(words) + workload.output_tokens.item(index)
        if workload.follows(index + 1) and workload.repeated_tokens(index + 1) >= said - 1:
            self._histories[index + 1] = turns, None
        body = server.body(turns, workload.output_tokens.item(index))
        if server.takes_cache_salt:
            body["cache_salt"] = f"{self._salt:016x}"
        if adapter := workload.adapter_of(index):
            body["model"] = adapter
        if server.takes_priority and workload.priority is not None:
            body["priority"] = workload.priority.item(index)
        if workload.tenant is not None:
            body["user"] = workload.tenant_names[workload.tenant.item(index)].encode(errors="replace").decode()
        return body

    def answered(self, index: int, exchange: Exchange) -> None:
        """The next turn repeats what the model really said."""
        if index + 1 in self._histories and exchange.text and exchange.ending < REJECTED:
            tokens = (exchange.input_tokens or self._workload.input_tokens.item(index)) + (
                exchange.output_tokens or len(exchange.text)
            )
            answer = "".join(exchange.text).encode(errors="replace").decode()
            self._histories[index + 1] = [*self._histories[index + 1][0], answer], tokens
        exchange.text = []
