"""Drafts what followed when the text last ended as it does now."""

from collections.abc import Sequence

from torch import Tensor

from testbed.real.output_processor import RequestState
from testbed.real.speculation.proposer import Part, Proposer


class Ngram(Proposer):
    method = "ngram"

    def __init__(self, count: int, shortest: int, longest: int) -> None:
        self._count = count
        self._lengths = range(longest, shortest - 1, -1)
        # The last step's requests, with a character for each token, since nothing searches as fast as `str.find`.
        self._texts: dict[RequestState, str] = {}

    def after(self, parts: Sequence[Part], cache: tuple[Tensor, ...], states: Tensor) -> None:
        earlier, self._texts = self._texts, {}
        for chunk, generation, _ in parts:
            if chunk.samples:
                text = earlier.get(generation, "")
                text = self._texts[generation] = text + "".join(map(chr, generation.token_ids[len(text) :]))
                generation.drafts = list(map(ord, self._sequel(text)))
                chunk.request.drafts_found = len(generation.drafts)

    def _sequel(self, text: str) -> str:
        """The longest ending wins, and of its places the first, as in vLLM."""
        for length in self._lengths:
            if (at := text.find(text[-length:], 0, len(text) - 1)) >= 0:
                return text[at + length :][: self._count]
        return ""
