"""xgrammar: a model's tokens as it sees them, its compiler, and the constraint that follows one answer."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import xgrammar

from testbed.serving.reasoning import END_THINK, THINK
from testbed.serving.tools import END_TOOL_CALL, TOOL_CALL

# An ambiguous grammar gets slower with every token, and all requests would wait for it. An ordinary token takes 50 µs.
_FREE_MATCHING_S = 0.5
_MATCHING_S_A_TOKEN = 0.005
_CONTROLS = frozenset(range(32)) - {ord("\n")}


@dataclass(eq=False)
class Grammar:
    compiled: xgrammar.CompiledGrammar
    # Masks: of the tokens that it may ever use, if not all, and of those that end an answer.
    usable: np.ndarray | None
    ending: np.ndarray
    # How much longer than their share its next tokens may take, over all the answers that follow it.
    spare_s: float = _FREE_MATCHING_S


class Vocabulary:
    def __init__(self, pieces: list[bytes], end_ids: list[int]) -> None:
        """A token with no bytes is never allowed."""
        self.pieces, self.end_ids = pieces, end_ids
        info = xgrammar.TokenizerInfo(pieces, stop_token_ids=end_ids)
        self._compiler = xgrammar.GrammarCompiler(info, max_threads=1, cache_enabled=False)
        self._ending = _packed(np.isin(np.arange(len(pieces)), end_ids))
        self._printable = _packed(np.array(list(map(_CONTROLS.isdisjoint, pieces)))) | self._ending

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

    def compile(self, structural_tag: str, bounds_a_string: bool) -> Grammar:
        """In a JSON string of bounded length, xgrammar lets control characters through, which JSON forbids."""
        compiled = self._compiler.compile_structural_tag(structural_tag)
        return Grammar(compiled, self._printable if bounds_a_string else None, self._ending)


class GrammarConstraint:
    """Follows the tokens that are appended to `token_ids`. After an end-of-sequence token it starts afresh."""

    def __init__(self, grammar: Grammar, token_ids: list[int]) -> None:
        self._grammar, self._matcher = grammar, xgrammar.GrammarMatcher(grammar.compiled)
        self._token_ids, self._followed = token_ids, len(token_ids)
        # Why it gave up. From then on it allows only the end.
        self.fault: str | None = None

    def allowed(self) -> np.ndarray:
        if not self.fault:
            began_s = time.thread_time()
            mask = self._advance()
            spare_s = self._grammar.spare_s + _MATCHING_S_A_TOKEN - (time.thread_time() - began_s)
            self._grammar.spare_s = min(max(spare_s, 0), _FREE_MATCHING_S)
            if spare_s < 0:
                self.fault = "The grammar takes too long to follow. Make it less ambiguous."
            elif mask is not None and mask.any():
                return mask
            else:
                self.fault = "The grammar leads to a point at which none of the model's tokens fits."
        return self._grammar.ending

    def _advance(self) -> np.ndarray | None:
        matcher, grammar = self._matcher, self._grammar
        for token_id in self._token_ids[self._followed :]:
            if not matcher.accept_token(token_id):
                return None
            if matcher.is_terminated():
                matcher.reset()
        self._followed = len(self._token_ids)
        matcher.fill_next_token_bitmask(mask := np.empty_like(grammar.ending))
        return mask if grammar.usable is None else mask & grammar.usable


def _packed(allowed: np.ndarray) -> np.ndarray:
    return np.packbits(np.pad(allowed, (0, -len(allowed) % 32)), bitorder="little").view(np.int32)
