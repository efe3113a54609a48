"""xgrammar: a model's tokens as it sees them, its compiler, and the constraint that follows one answer."""

import copy
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import xgrammar

from testbed.serving.reasoning import END_THINK, THINK
from testbed.serving.tools import END_TOOL_CALL, TOOL_CALL

# An ambiguous grammar gets slower with every token, and all requests would wait for it. An ordinary token takes 50 µs.
_MAX_SPARE_S = 0.5
_MATCHING_S_PER_TOKEN = 0.005
# A model that does not want to go on would pad its JSON for ever. xgrammar's own limit makes masks five times slower.
_MAX_WHITESPACE = 20
_DEAD_END = "The grammar leads to a point at which none of the model's tokens fits."
_CONTROL_BYTES = frozenset(range(32)) - {ord("\n")}


@dataclass(eq=False)
class Grammar:
    """A compiled grammar, which all the answers that follow it share."""

    compiled: xgrammar.CompiledGrammar
    vocabulary: "Vocabulary"
    holds_json: bool
    # A mask of the tokens that it may ever use.
    usable: np.ndarray
    # How much longer than their share its next tokens may take, over all the answers that follow it.
    spare_s: float = _MAX_SPARE_S


class Vocabulary:
    """The bytes of a model's tokens, and bitmasks of some classes of them. A token with no bytes is never allowed."""

    def __init__(self, token_bytes: list[bytes], eos_token_ids: list[int]) -> None:
        self.token_bytes = token_bytes
        self.eos_token_ids = eos_token_ids
        info = xgrammar.TokenizerInfo(token_bytes, stop_token_ids=eos_token_ids)
        self._compiler = xgrammar.GrammarCompiler(info, max_threads=1, cache_enabled=False)
        self.eos_mask = _pack_bits(np.isin(np.arange(len(token_bytes)), eos_token_ids))
        self.whitespace_mask = self._mask_where(bytes.isspace)
        self.newline_mask = self._mask_where(lambda token: token == b"\n")
        non_empty = self._mask_where(bool)
        self._text_mask = non_empty | self.eos_mask
        self._printable_mask = (non_empty & self._mask_where(_CONTROL_BYTES.isdisjoint)) | self.eos_mask

    @classmethod
    def from_tokenizer(cls, tokenizer: Any, vocab_size: int, eos_token_ids: Collection[int]) -> "Vocabulary":
        stop_ids = list(eos_token_ids)
        info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=vocab_size, stop_token_ids=stop_ids)
        token_bytes = list(map(bytes, info.decoded_vocab))
        for token_id, token in tokenizer.added_tokens_decoder.items():
            is_tag = token.content in (THINK, END_THINK, TOOL_CALL, END_TOOL_CALL)
            # Special tokens are left out of an answer's text, so a grammar must not take them for text.
            if token.special and not is_tag and token_id < vocab_size:
                token_bytes[token_id] = b""
        return cls(token_bytes, stop_ids)

    def compile(self, structural_tag: str, holds_json: bool, bounds_a_string: bool) -> Grammar:
        compiled = self._compiler.compile_structural_tag(structural_tag)
        # In a JSON string of bounded length, xgrammar lets control characters through, which JSON forbids.
        usable = self._printable_mask if bounds_a_string else self._text_mask
        return Grammar(compiled, self, holds_json, usable)

    def _mask_where(self, test: Callable[[bytes], bool]) -> np.ndarray:
        return _pack_bits(np.array(list(map(test, self.token_bytes))))


class GrammarConstraint:
    """Follows the tokens that are appended to `token_ids`. After an end-of-sequence token it starts afresh."""

    def __init__(self, grammar: Grammar, token_ids: list[int], greedy: bool = False) -> None:
        self._greedy = greedy
        self._grammar = grammar
        self._matcher = xgrammar.GrammarMatcher(grammar.compiled)
        self._token_ids = token_ids
        # How many of `token_ids` are prompt, or have been given to the matcher.
        self._num_consumed = len(token_ids)
        # The white space at the answer's end, in characters.
        self._trailing_whitespace = 0
        # Why it gave up. From then on it allows only the end.
        self.error: str | None = None

    def allowed(self) -> np.ndarray:
        vocabulary = self._grammar.vocabulary
        mask = np.empty_like(vocabulary.eos_mask)
        self._query_matcher(self._matcher.fill_next_token_bitmask, mask)
        mask &= self._grammar.usable
        # Where a line may break, it is not in a string.
        if self._trailing_whitespace >= _MAX_WHITESPACE and (mask & vocabulary.newline_mask).any():
            mask &= ~vocabulary.whitespace_mask
        if not self.error and not mask.any():
            self.error = _DEAD_END
        return vocabulary.eos_mask if self.error else mask

    def needs_no_mask(self, logits: np.ndarray) -> bool:
        """Tries the likeliest token. It mostly fits, and that takes a fraction of the time of a mask."""
        if not self._greedy:
            return False
        token_id = int(logits.argmax())
        word = self._grammar.usable.item(token_id // 32)
        is_usable = bool((word >> (token_id % 32)) & 1)
        return is_usable and self._query_matcher(self._would_accept, token_id)

    def after(self, token_id: int) -> "GrammarConstraint":
        advanced = copy.copy(self)
        advanced._matcher = self._matcher.fork()
        advanced._token_ids = [*self._token_ids[self._num_consumed :], token_id]
        advanced._num_consumed = 0
        return advanced

    def _would_accept(self, token_id: int) -> bool:
        if self._trailing_whitespace >= _MAX_WHITESPACE or not self._matcher.accept_token(token_id):
            return False
        self._matcher.rollback()
        return True

    def _query_matcher(self, query: Callable[[Any], bool], argument: Any) -> bool:
        """Gives the matcher the answer's new tokens, and then returns `query(argument)`, or False after an error.

        The time of both is charged to the grammar.
        """
        if self.error:
            return False
        matcher = self._matcher
        grammar = self._grammar
        began_s = time.thread_time()
        for token_id in self._token_ids[self._num_consumed :]:
            if not matcher.accept_token(token_id):
                self.error = _DEAD_END
                return False
            if matcher.is_terminated():
                matcher.reset()
            if grammar.holds_json:
                token = grammar.vocabulary.token_bytes[token_id]
                if token.isspace():
                    self._trailing_whitespace += len(token)
                else:
                    self._trailing_whitespace = 0
            self._num_consumed += 1
            grammar.spare_s += _MATCHING_S_PER_TOKEN
        result = query(argument)
        spare_s = grammar.spare_s - (time.thread_time() - began_s)
        grammar.spare_s = min(max(spare_s, _MATCHING_S_PER_TOKEN), _MAX_SPARE_S)
        if spare_s < 0:
            self.error = "The grammar takes too long to follow. Make it less ambiguous."
        return result and not self.error


def _pack_bits(allowed: np.ndarray) -> np.ndarray:
    """Packs one boolean a token into int32 words."""
    padded = np.pad(allowed, (0, -len(allowed) % 32))
    return np.packbits(padded, bitorder="little").view(np.int32)
