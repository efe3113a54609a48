"""Limits on one request, so that it can neither stall the others nor take much memory."""

from collections.abc import Sequence
from typing import Any

import msgspec

from testbed.serving.params import SamplingParams
from testbed.serving.server.api.errors import ApiError

# Parsing holds the interpreter's lock, and builds a Python object for each.
MAX_JSON_CONTAINERS = 250_000
# For any field but those that hold the prompt.
MAX_FIELD_BYTES = 1 << 20
_PROMPT_FIELDS = ("prompt", "input", "messages", "tokens")
MAX_MESSAGES = 10_000
MAX_CACHE_SALT_CHARACTERS = 1024
# The scheduler walks a prompt's blocks once for each of its `n` answers, all in one step.
MAX_TOKENS_OVER_N = 1 << 19
# The core keeps a copy of the prompt for each answer.
MAX_TOKENS_OVER_ANSWERS = 1 << 23
MAX_LOGPROBS_PER_STEP = 2048
MAX_UNWRITTEN_LOGPROB_BYTES = 64 << 20
# `/tokenize` and `/detokenize` take this many, or `max_model_len` if that is more.
MAX_TOKENIZED = 1 << 18
# Tokenising takes over 100 bytes of memory for each byte of text. Ordinary text has about 4 bytes a token.
_MAX_BYTES_PER_TOKEN = 16
_MIN_TEXT_LIMIT_BYTES = 1 << 20
_SLICE_CHARACTERS = 1 << 14
# More than cutting a text in two ever adds to its tokens.
_TOKENS_PER_CUT = 64


def check_json_size(raw: bytes) -> None:
    """Refuses a body with too many lists, objects and strings, which it counts without parsing."""
    strings = (raw.count(b'"') - raw.count(b'\\"')) // 2
    if raw.count(b"[") + raw.count(b"{") + strings > MAX_JSON_CONTAINERS:
        raise ApiError(400, f"A body can have {MAX_JSON_CONTAINERS:,} lists, objects and strings. Send less at once.")


def check_field_sizes(body: dict[str, Any]) -> None:
    """Refuses huge schemas, tools and lists before slower code walks them."""
    for name, value in body.items():
        if name not in _PROMPT_FIELDS and len(msgspec.json.encode(value)) > MAX_FIELD_BYTES:
            raise ApiError(400, f"{name[:80]} can have {MAX_FIELD_BYTES >> 20} MiB of JSON. Shorten it.", name[:80])


def check_answers(prompt_lengths: Sequence[int], params: SamplingParams, max_model_len: int, field: str) -> None:
    """Refuses a request whose answers are too large together."""
    limit = max(MAX_TOKENS_OVER_N, max_model_len)
    if max(prompt_lengths) * params.n > limit:
        raise ApiError(400, f"n times a prompt's tokens can be {limit:,}. Lower n, and send several requests.", "n")
    limit = max(MAX_TOKENS_OVER_ANSWERS, max_model_len)
    if sum(prompt_lengths) * params.n > limit:
        raise ApiError(400, f"n times the tokens of every {field} can be {limit:,}. Send several requests.", field)
    if params.logprobs is not None and len(prompt_lengths) * params.n * (params.logprobs + 1) > MAX_LOGPROBS_PER_STEP:
        problem = f"A request's answers times (logprobs + 1) can be {MAX_LOGPROBS_PER_STEP:,}."
        raise ApiError(400, f"{problem} Send several requests.", "logprobs")


def is_clearly_too_long(text: str, tokenizer: Any, max_tokens: int) -> bool:
    """Tells, in little time and memory, whether a text is far over `max_tokens`. If not, it is safe to tokenise."""
    unread_bytes = len(text.encode())
    if unread_bytes > max(_MAX_BYTES_PER_TOKEN * max_tokens, _MIN_TEXT_LIMIT_BYTES):
        return True
    tokens = 0
    for start in range(0, len(text), _SLICE_CHARACTERS):
        # Even at a token for each byte, the whole text would cost little more than one that fits.
        if tokens + unread_bytes <= 2 * max_tokens + 4 * _SLICE_CHARACTERS:
            return False
        part = text[start : start + _SLICE_CHARACTERS]
        tokens += len(tokenizer.encode(part, add_special_tokens=False, verbose=False)) - _TOKENS_PER_CUT
        unread_bytes -= len(part.encode())
        if tokens > max_tokens:
            return True
    return False
