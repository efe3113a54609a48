"""xgrammar: a model's tokens as it sees them, its compiler, and the constraint that follows one answer."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import xgrammar

from testbed.serving.reasoning import END_THINK, THINK
from testbed.serving.tools import END_TOOL_CALL, TOOL_CALL

# An ambiguous grammar gets slower with every token, and all requests would wait for it. An ordinary token takes 50 µs.
_FREE_MATCHING_S = 0.5
_MATCHING_S_A_TOKEN = 0.005
# A model that does not want to go on would pad its JSON for ever. xgrammar's own limit makes masks five times slower.
_MAX_WHITESPACE = 20
_DEAD_END = "The grammar leads to a point at which none of the model's tokens fits."
_CONTROLS = frozenset(range(32)) - {ord("\n")}


@dataclass(eq=False)
class Grammar:
    compiled: xgrammar.CompiledGrammar
    vocabulary: "Vocabulary"
    holds_json: bool
    # A mask of the tokens that it may ever use.
    usable: np.ndarray
    # How much longer than their share its next tokens may take, over all the answers that follow it.
    spare_s: float = _FREE_MATCHING_S


class Vocabulary:
    def __init__(self, pieces: list[bytes], end_ids: list[int]) -> None:
        """A token with no bytes is never allowed."""
        self.pieces, self.end_ids = pieces, end_ids
        info = xgrammar.TokenizerInfo(pieces, stop_token_ids=end_ids)
        self._compiler = xgrammar.GrammarCompiler(info, max_threads=1, cache_enabled=False)
        self.ending = _packed(np.isin(np.arange(len(pieces)), end_ids))
        self.blank = _packed(np.array(list(map(bytes.isspace, pieces))))
        self.line_break = _packed(np.array([piece == b"\n" for piece in pieces]))
        self._written = _packed(np.array(list(map(bool, pieces)))) | self.ending
        self._printable = self._written & _packed(np.array(list(map(_CONTROLS.isdisjoint, pieces)))) | self.ending

    @classmethod
    def of(cls, tokenizer: Any, vocab_size: int, end_ids: Collection[int]) -> "Vocabulary":
        """Special tokens are left out of an answer's text, so a grammar must not take them for text."""
        info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=vocab_size, stop_token_ids=list(end_ids))
        pieces = list(map(bytes, info.decoded_vocab))
        for token_id, token in tokenizer.added_tokens_decoder.items():
            is_tag = token.content in (THINK, END_THINK, TOOL_CALL, END_TOOL_CALL)
            if token.special and not is_tag and token_id < vocab_size:
                pieces[token_id] = b""
        return cls(pieces, list(end_ids))

    def compile(self, structural_tag: str, holds_json: bool, bounds_a_string: bool) -> Grammar:
        """In a JSON string of bounded length, xgrammar lets control characters through, which JSON forbids."""
        compiled = self._compiler.compile_structural_tag(structural_tag)
        return Grammar(compiled, self, holds_json, self._printable if bounds_a_string else self._written)


class GrammarConstraint:
    """Follows the tokens that are appended to `token_ids`. After an end-of-sequence token it starts afresh."""

    def __init__(self, grammar: Grammar, token_ids: list[int], greedy: bool = False) -> None:
        self._greedy = greedy
        self._grammar, self._matcher = grammar, xgrammar.GrammarMatcher(grammar.compiled)
        self._token_ids, self._followed = token_ids, len(token_ids)
        # The white space at the answer's end, in characters.
        self._blanks = 0
        # Why it gave up. From then on it allows only the end.
        self.fault: str | None = None

    def allowed(self) -> np.ndarray:
        vocabulary = self._grammar.vocabulary
        self._ask(self._matcher.fill_next_token_bitmask, mask := np.empty_like(vocabulary.ending))
        mask &= self._grammar.usable
        # Where a line may break, it is not in a string.
        if self._blanks >= _MAX_WHITESPACE and (mask & vocabulary.line_break).any():
            mask &= ~vocabulary.blank
        if not (self.fault or mask.any()):
            self.fault = _DEAD_END
        return vocabulary.ending if self.fault else mask

    def needs_no_mask(self, logits: np.ndarray) -> bool:
        """The likeliest token mostly fits, and trying it takes a fraction of the time of a mask."""
        if not self._greedy:
            return False
        token_id = int(logits.argmax())
        return bool(self._grammar.usable.item(token_id >> 5) >> (token_id & 31) & 1) and self._ask(self._fits, token_id)

    def _fits(self, token_id: int) -> bool:
        if fits := self._blanks < _MAX_WHITESPACE and self._matcher.accept_token(token_id):
            self._matcher.rollback()
        return bool(fits)

    def _ask(self, question: Callable[[Any], bool], about: Any) -> bool:
        """Catches up with the answer first, and counts the time of both. It is False once there is a fault."""
        if self.fault:
            return False
        matcher, grammar, began_s = self._matcher, self._grammar, time.thread_time()
        for token_id in self._token_ids[self._followed :]:
            if not matcher.accept_token(token_id):
                self.fault = _DEAD_END
                return False
            if matcher.is_terminated():
                matcher.reset()
            if grammar.holds_json:
                piece = grammar.vocabulary.pieces[token_id]
                self._blanks = self._blanks + len(piece) if piece.isspace() else 0
            self._followed += 1
            grammar.spare_s += _MATCHING_S_A_TOKEN
        answer = question(about)
        spare_s = grammar.spare_s - (time.thread_time() - began_s)
        grammar.spare_s = min(max(spare_s, _MATCHING_S_A_TOKEN), _FREE_MATCHING_S)
        if spare_s < 0:
            self.fault = "The grammar takes too long to follow. Make it less ambiguous."
        return answer and not self.fault


def _packed(allowed: np.ndarray) -> np.ndarray:
    return np.packbits(np.pad(allowed, (0, -len(allowed) % 32)), bitorder="little").view(np.int32)
