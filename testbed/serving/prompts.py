"""Turns what callers give as a prompt into token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from testbed.errors import InputError
from testbed.serving.chat_templates import Conversation, chat_text

PromptInput = str | Mapping[str, Any]
_KEYS = {"prompt", "prompt_token_ids", "cache_salt"}


@dataclass(frozen=True)
class Prompt:
    """A tokenised prompt. `text` is None if it was given as token ids."""

    text: str | None
    token_ids: list[int]
    cache_salt: str | None = None

    def as_mapping(self) -> dict[str, Any]:
        """Returns what it has, under vLLM's keys."""
        fields = {"prompt": self.text, "prompt_token_ids": self.token_ids, "cache_salt": self.cache_salt}
        return {key: value for key, value in fields.items() if value is not None}


def encode_prompt(prompt: PromptInput, tokenizer: Any) -> Prompt:
    """Encodes text, or a mapping with `prompt` or `prompt_token_ids` and perhaps `cache_salt`."""
    fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
    if not isinstance(fields, Mapping) or ("prompt" in fields) == ("prompt_token_ids" in fields):
        raise InputError(f'A prompt is text or {{"prompt_token_ids": [...]}}, not {str(prompt)[:60]}.')
    if unknown := set(fields) - _KEYS:
        raise InputError(f"The prompt key {unknown.pop()!r} is not supported, only {', '.join(sorted(_KEYS))}.")
    text = fields.get("prompt")
    salt = fields.get("cache_salt")
    if not isinstance(salt, str | None):
        raise InputError(f"cache_salt must be text, not {salt!r}.")
    if "prompt" in fields:
        if not isinstance(text, str):
            raise InputError(f"prompt must be text, not {str(text)[:60]}.")
        return Prompt(text, _require_tokenizer(tokenizer).encode(text), salt)
    token_ids = fields["prompt_token_ids"]
    if hasattr(token_ids, "tolist"):
        token_ids = token_ids.tolist()
    if not isinstance(token_ids, Sequence) or not all(isinstance(token, Integral) for token in token_ids):
        raise InputError("prompt_token_ids must be a list of whole numbers.")
    return Prompt(None, [int(token) for token in token_ids], salt)


def encode_chat(messages: Conversation, tokenizer: Any, add_generation_prompt: bool) -> Prompt:
    """Encodes a conversation through the model's chat template."""
    text = chat_text(messages, _require_tokenizer(tokenizer), add_generation_prompt)
    # The template has put in the special tokens.
    return Prompt(text, tokenizer.encode(text, add_special_tokens=False))


def _require_tokenizer(tokenizer: Any) -> Any:
    if tokenizer is None:
        raise InputError("This model's folder has no tokenizer, so prompts must be given as prompt_token_ids.")
    return tokenizer
