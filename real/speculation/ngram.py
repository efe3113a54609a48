"""Drafts what followed when the text last ended as it does now."""

from collections.abc import Sequence

from torch import Tensor

from testbed.real.output_processor import RequestState
from testbed.real.speculation.proposer import Proposer, ScheduledRequest


class Ngram(Proposer):
    """Prompt lookup, which needs no weights."""

    method = "ngram"

    def __init__(self, num_drafts: int, min_length: int, max_length: int) -> None:
        self._num_drafts = num_drafts
        self._ngram_lengths = range(max_length, min_length - 1, -1)
        # The last step's requests, with a character for each token, since nothing searches as fast as `str.find`.
        self._texts: dict[RequestState, str] = {}

    def after_step(
        self, requests: Sequence[ScheduledRequest], cache: tuple[Tensor, ...], hidden_states: Tensor
    ) -> None:
        previous_texts = self._texts
        self._texts = {}
        for chunk, state, _ in requests:
            if not chunk.samples:
                continue
            text = previous_texts.get(state, "")
            text += "".join(map(chr, state.token_ids[len(text) :]))
            self._texts[state] = text
            state.drafts = list(map(ord, self._continuation(text)))
            chunk.request.drafts_found = len(state.drafts)

    def _continuation(self, text: str) -> str:
        """Returns what followed the text's ending. The longest n-gram wins, and its first match, as in vLLM."""
        for length in self._ngram_lengths:
            match_start = text.find(text[-length:], 0, len(text) - 1)
            if match_start >= 0:
                match_end = match_start + length
                return text[match_end : match_end + self._num_drafts]
        return ""
