"""The text and the bytes of single tokens, as log-probabilities report them."""

import codecs
import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# A byte-level vocabulary writes these bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHER_BYTES = [byte for byte in range(256) if byte not in _PRINTABLE_BYTES]
_BYTE_BY_CHARACTER = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(0x100 + index): byte for index, byte in enumerate(_OTHER_BYTES)
}


class TokenText(NamedTuple):
    """One token, as text and as bytes."""

    # Empty for part of a character. The token that completes the character has all of it.
    text: str
    utf8: bytes


class TokenBytes:
    """Gives the bytes that each token adds in the middle of a text. `tokenizer` is one of transformers'."""

    def __init__(self, tokenizer: Any) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._added = {token_id: token.content for token_id, token in tokenizer.added_tokens_decoder.items()}
        self.special_ids = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
        decoder = self._backend.decoder
        steps = _decoder_steps(json.loads(decoder.__getstate__())) if decoder else set()
        self._is_byte_level = "ByteLevel" in steps
        self._has_byte_fallback = "ByteFallback" in steps
        self._cache: dict[int, TokenText] = {}

    def text_of(self, token_id: int) -> TokenText:
        """Returns a token as it reads after a whole character."""
        if token_id not in self._cache:
            utf8 = self._look_up(token_id)
            self._cache[token_id] = TokenText(_whole_characters(utf8), utf8)
        return self._cache[token_id]

    def _look_up(self, token_id: int) -> bytes:
        entry = self._backend.id_to_token(token_id)
        # A model may have more logits than its tokenizer has tokens.
        if entry is None:
            return b""
        if token_id in self.special_ids:
            return str(self._added[token_id]).encode()
        if self._is_byte_level and all(character in _BYTE_BY_CHARACTER for character in entry):
            return bytes(_BYTE_BY_CHARACTER[character] for character in entry)
        if self._has_byte_fallback and (match := _FALLBACK_BYTE.fullmatch(entry)):
            return bytes.fromhex(match[1])
        # Decoders strip the space that begins a text, so the token is decoded after another.
        if decoder := self._backend.decoder:
            return str(decoder.decode(["a", entry])).removeprefix("a").encode()
        return f" {entry}".encode()


class AnswerTokenText:
    """Follows one answer, since what a token reads as depends on the unfinished character before it."""

    def __init__(self, token_bytes: TokenBytes) -> None:
        self._token_bytes = token_bytes
        self._unfinished = b""

    def advance(self, sampled_id: int, emitted: str | None, candidate_ids: Iterable[int]) -> dict[int, TokenText]:
        """Returns the text of the next position's sampled token and of its other candidates, by id.

        `emitted` is what the detokenizer made of the sampled token, so that tokens join to the answer's text. It is
        None for a stop token that was left out.
        """
        text_of = self._after_unfinished if self._unfinished else self._token_bytes.text_of
        texts = {token_id: text_of(token_id) for token_id in (sampled_id, *candidate_ids)}
        if sampled_id in self._token_bytes.special_ids:
            return texts
        utf8 = texts[sampled_id].utf8
        if emitted is not None:
            # The very first word of a text loses its space.
            if emitted and utf8 == f" {emitted}".encode():
                utf8 = utf8[1:]
            texts[sampled_id] = TokenText(emitted, utf8)
        pending = self._unfinished + utf8
        _, used = codecs.utf_8_decode(pending, "replace", False)
        self._unfinished = pending[used:]
        return texts

    def _after_unfinished(self, token_id: int) -> TokenText:
        token = self._token_bytes.text_of(token_id)
        if token_id in self._token_bytes.special_ids:
            return token
        return TokenText(_whole_characters(self._unfinished + token.utf8), token.utf8)


def _whole_characters(utf8: bytes) -> str:
    """Decodes bytes, less an unfinished character at their end."""
    return codecs.utf_8_decode(utf8, "replace", False)[0]


def _decoder_steps(decoder: dict[str, Any]) -> set[str]:
    """Returns the types of a tokenizer's decoder and of all that are nested in it."""
    return {decoder["type"]}.union(*map(_decoder_steps, decoder.get("decoders", ())))
