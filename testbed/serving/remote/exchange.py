"""One request to a server, and what its stream showed."""

import json
from array import array
from typing import Any

import msgspec

from testbed.results.records import BROKEN, LENGTH, SERVER_ERROR, STOP

_CONTENT = ("content", "reasoning_content", "reasoning", "tool_calls", "refusal")
_MAX_TOKENS = 1 << 40


class Exchange:
    """Times are `time.perf_counter_ns`."""

    def __init__(self, sent_ns: int) -> None:
        self.sent_ns = self.ended_ns = sent_ns
        self.status = 0
        # One of the records' endings, and what went wrong if anything did.
        self.ending = BROKEN
        self.fault = "the stream ended before the answer did"
        self.text: list[str] = []
        # From the usage, if the server gives it.
        self.input_tokens: int | None = None
        self.output_tokens: int | None = None
        self.cached_tokens: int | None = None
        # When the chunks with content came, and those with none, less any that only named the role.
        self._full_ns, self._empty_ns = array("q"), array("q")

    def end(self, ending: int, fault: str = "") -> None:
        self.ending, self.fault = ending, fault

    def take(self, kind: bytes, data: bytes, now_ns: int) -> bool:
        """Returns whether the stream is over. Raises `ValueError` for an event that is not a chunk."""
        if kind == b"error":
            self.end(SERVER_ERROR, error_message(data))
            return True
        if kind != b"message" or not (data := data.strip()):
            return False
        if data == b"[DONE]":
            if self.fault and (self._full_ns or self._empty_ns):
                self.end(STOP)
            return True
        try:
            return self._take_chunk(_decode(data), data, now_ns)
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise ValueError(f"an event is not a completion chunk: {error_message(data)}") from None

    def token_times_ns(self) -> list[int]:
        """When its tokens came, from the first with content on. A chunk that holds several has one time.

        A chunk without content counts only from a server that sends one for every token, as vLLM does for special ones.
        """
        full, empty = self._full_ns.tolist(), self._empty_ns.tolist()
        tokens = self.output_tokens or len(full) or 1
        if not full:
            full, empty = empty, []
        elif len(full) < tokens <= len(full) + len(empty):
            full = sorted(full + [own for own in empty[: tokens - len(full)] if own >= full[0]])
        return full if len(full) <= tokens else [full[0], *full[len(full) - tokens + 1 :]]

    def _take_chunk(self, chunk: dict[str, Any], data: bytes, now_ns: int) -> bool:
        if chunk.get("error") or chunk.get("object") == "error":
            self.end(SERVER_ERROR, error_message(data))
            return True
        if usage := chunk.get("usage"):
            self.input_tokens, self.output_tokens = (
                _count(usage.get("prompt_tokens")),
                _count(usage.get("completion_tokens")),
            )
            self.cached_tokens = _count((usage.get("prompt_tokens_details") or {}).get("cached_tokens"), 0)
        for choice in chunk.get("choices") or ():
            delta, reason = choice.get("delta") or {}, choice.get("finish_reason")
            if reason in ("error", "abort"):
                self.end(SERVER_ERROR, f"the answer ended with finish_reason {reason}")
                return True
            if text := choice.get("text") or delta.get("content"):
                self.text.append(str(text))
            if text or any(map(delta.get, _CONTENT)):
                self._full_ns.append(now_ns)
            elif reason or "role" not in delta or self._full_ns:
                self._empty_ns.append(now_ns)
            if reason:
                self.end(LENGTH if reason == "length" else STOP)
        return False


def error_message(body: bytes) -> str:
    """From a body in any of the usual forms."""
    try:
        found = _decode(body)
    except (ValueError, RecursionError):
        found = body.decode(errors="replace")
    for key in ("error", "message", "detail"):
        found = found.get(key) or found if isinstance(found, dict) else found
    return " ".join("".join(own if own.isprintable() else " " for own in str(found)[:4096]).split())


def _decode(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError):
        # Half a character, or -Infinity.
        return json.loads(data.decode(errors="replace"))


def _count(value: Any, least: int = 1) -> int | None:
    return int(value) if isinstance(value, int | float) and least <= value < _MAX_TOKENS else None
