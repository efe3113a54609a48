"""Writes an answer's log-probabilities in the form of each of OpenAI's two APIs."""

from operator import itemgetter
from typing import Any

import msgspec

from testbed.serving.server.engine.messages import Candidate
from testbed.serving.token_text import AnswerTokenText, TokenBytes, TokenText

# JSON has no infinity, and this is what OpenAI gives in its place.
_MIN_LOGPROB = -9999.0
_logprob_of = itemgetter(1)
_rank_of = itemgetter(2)
_encode = msgspec.json.Encoder().encode


class CompletionLogprobs:
    """Collects one choice's `logprobs` for `/v1/completions`.

    Each position is encoded as it arrives, so that writing a long answer is a copy and holds up no stream.
    """

    def __init__(self, token_bytes: TokenBytes, top_count: int) -> None:
        self._texts = AnswerTokenText(token_bytes)
        self._top_count = top_count
        self._positions: list[Any] = []
        self.unwritten_bytes = 0

    def add(self, candidates: list[Candidate], text: str | None, text_offset: int) -> None:
        """Adds a position. The sampled token is the first candidate, and `text` is what it added to the answer."""
        token_ids, logprobs, _ = zip(*candidates, strict=True)
        if min(logprobs) < _MIN_LOGPROB:
            candidates = [(token_id, max(logprob, _MIN_LOGPROB), rank) for token_id, logprob, rank in candidates]
        self._add_position(candidates, self._texts.advance(token_ids[0], text, token_ids), text_offset)

    def take(self) -> dict[str, Any] | None:
        """Returns the positions that were added since the last call, if there are any."""
        positions = self._positions
        self._positions = []
        self.unwritten_bytes = 0
        return self._to_json(positions) if positions else None

    def _add_position(self, candidates: list[Candidate], texts: dict[int, TokenText], text_offset: int) -> None:
        sampled_id, sampled_logprob, _ = candidates[0]
        # Of two tokens with the same text, the likelier counts.
        ascending = sorted(candidates, key=_logprob_of)
        top = {texts[token_id].text: logprob for token_id, logprob, _ in ascending}
        self._positions.append((text_offset, texts[sampled_id].text, sampled_logprob, self._encode_and_count(top)))

    def _to_json(self, positions: list[Any]) -> dict[str, Any]:
        names = ("text_offset", "tokens", "token_logprobs", "top_logprobs")
        return dict(zip(names, zip(*positions, strict=True), strict=True))

    def _encode_and_count(self, value: Any) -> msgspec.Raw:
        encoded = _encode(value)
        self.unwritten_bytes += len(encoded)
        return msgspec.Raw(encoded)


class ChatLogprobs(CompletionLogprobs):
    """Collects one choice's `logprobs` for `/v1/chat/completions`."""

    def _add_position(self, candidates: list[Candidate], texts: dict[int, TokenText], text_offset: int) -> None:
        def entry(candidate: Candidate) -> dict[str, Any]:
            token_id, logprob, _ = candidate
            return {"token": texts[token_id].text, "logprob": logprob, "bytes": list(texts[token_id].utf8)}

        likeliest = sorted(candidates, key=_rank_of)[: self._top_count]
        self._positions.append(
            self._encode_and_count(entry(candidates[0]) | {"top_logprobs": list(map(entry, likeliest))})
        )

    def _to_json(self, positions: list[Any]) -> dict[str, Any]:
        return {"content": positions}
