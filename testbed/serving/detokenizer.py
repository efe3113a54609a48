"""Turns one request's tokens into text as they arrive, and watches that text for stop strings."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

from testbed.serving.params import SamplingParams

_CONTEXT_TOKENS = 8
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """Builds `text`, the output so far, in whole characters. `tokenizer` is one of transformers'.

    Once a stop string has matched, `text` is final and further tokens are ignored.
    """

    def __init__(self, tokenizer: Any, prompt_token_ids: Sequence[int], params: SamplingParams) -> None:
        self.text = ""
        # What each token added to the text, before a stop string cut it. Kept only for log-probabilities.
        self.token_texts: list[str] = []
        self._tokenizer = tokenizer.backend_tokenizer
        self._params = params
        self._held_ids: list[int] = []
        self._stopped = False
        self._stream = self._stream_after(prompt_token_ids)

    def push(self, token_id: int, may_stop: bool = True) -> str | None:
        """Adds a token. Returns the stop string that it completes, if any, having cut `text` there."""
        if self._stopped:
            return None
        self._held_ids.append(token_id)
        if self._params.logprobs is not None:
            self.token_texts.append("")
        try:
            new_text = self._stream.step(self._tokenizer, token_id)
        except Exception as error:  # The library raises nothing narrower.
            if "Invalid prefix" not in str(error):
                raise
            # A stray byte has made a byte-fallback decoder disown characters that it already gave us.
            new_text = self._decode(self._held_ids)
            self._stream = self._stream_after(self._held_ids)
        if new_text is None:
            return None
        return self._append_text(new_text, may_stop)

    def finish(self) -> str | None:
        """Adds what was held back for a character that never ended. Returns a stop string as `push` does."""
        if not self._held_ids:
            return None
        return self._append_text(self._decode(self._held_ids))

    def _decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids, skip_special_tokens=self._params.skip_special_tokens)

    def _stream_after(self, token_ids: Sequence[int]) -> DecodeStream:
        """Returns a stream that knows what came before, since that decides whether a word keeps its leading space."""
        context = list(token_ids[-_CONTEXT_TOKENS:])
        # Given part of a character, the stream would hold the context back and later emit it as output.
        while _REPLACEMENT in self._decode(context):
            del context[0]
        return DecodeStream(ids=context, skip_special_tokens=self._params.skip_special_tokens)

    def _append_text(self, new_text: str, may_stop: bool = True) -> str | None:
        """Adds text. Returns the earliest stop string that ends in it, if any, having cut `text` there."""
        self._held_ids = []
        old_length = len(self.text)
        self.text += new_text
        if self.token_texts:
            self.token_texts[-1] += new_text
        matches = []
        for stop in self._params.stop:
            if stop[-1] in new_text:
                start = self.text.find(stop, max(0, old_length - len(stop) + 1))
                if start >= 0:
                    matches.append((start, stop))
        if not (matches and may_stop):
            return None
        start, stop = min(matches)
        self.text = self.text[:start]
        if self._params.include_stop_str_in_output:
            self.text += stop
        self._stopped = True
        return stop
