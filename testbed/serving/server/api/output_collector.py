"""One HTTP request that is being answered: its choices, and what of them has not been written yet."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any

from testbed.serving.detokenizer import Detokenizer
from testbed.serving.server.api.errors import ApiError
from testbed.serving.server.api.limits import MAX_UNWRITTEN_LOGPROB_BYTES
from testbed.serving.server.api.logprobs import ChatLogprobs, CompletionLogprobs
from testbed.serving.server.api.parsed_request import ParsedRequest
from testbed.serving.server.engine.messages import EngineCoreOutput
from testbed.serving.token_text import TokenBytes


class Choice:
    """One answer to one prompt, which is detokenised as its tokens come."""

    def __init__(self, collector: "OutputCollector", index: int, prompt: Sequence[int], tokenizer: Any) -> None:
        self.collector = collector
        # Among the choices of all prompts.
        self.index = index
        self.prompt_tokens = len(prompt)
        self._params = params = collector.parsed.params
        self._detokenizer = Detokenizer(tokenizer, prompt, params)
        # The end of the text may yet turn out to be the start of a stop string.
        self._held_characters = 0
        if params.stop and not params.include_stop_str_in_output:
            self._held_characters = max(map(len, params.stop)) - 1
        self._written_characters = 0
        self._logprobs: CompletionLogprobs | None = None
        if params.logprobs is not None:
            writer_class = ChatLogprobs if collector.parsed.is_chat else CompletionLogprobs
            self._logprobs = writer_class(collector.token_bytes, params.logprobs)
        self.unwritten_ids: list[int] = []
        self.tokens = self.cached_tokens = self.preemptions = 0
        self.admitted_ns = self.first_token_ns = self.last_token_ns = 0
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self.embedding = b""

    def add_output(self, output: EngineCoreOutput, time_ns: int) -> None:
        """Adds a step's tokens. Those after a stop string are dropped."""
        params = self._params
        detokenizer = self._detokenizer
        self.admitted_ns = output.admitted_ns
        self.cached_tokens = output.cached_tokens
        self.preemptions = output.preemptions
        self.first_token_ns = self.first_token_ns or time_ns
        self.last_token_ns = time_ns
        self.embedding = output.embedding
        hides_stop_token = output.finish_reason == "stop" and not params.include_stop_str_in_output
        stop_string = None
        text_offsets = []
        for position, token_id in enumerate(output.new_token_ids):
            self.tokens += 1
            if self.collector.parsed.return_token_ids:
                self.unwritten_ids.append(token_id)
            text_offsets.append(len(detokenizer.text))
            if hides_stop_token and position == len(output.new_token_ids) - 1:
                break
            stop_string = detokenizer.push(token_id, may_stop=self.tokens > params.min_tokens)
            if stop_string:
                break
        if output.finish_reason and not stop_string:
            stop_string = detokenizer.finish()
        if stop_string:
            self.finish_reason = "stop"
            self.stop_reason = stop_string
        else:
            self.finish_reason = output.finish_reason
            self.stop_reason = output.stop_token
        if self._logprobs:
            self._add_logprobs(self._logprobs, output, text_offsets)

    def take_unwritten(self) -> tuple[str, dict[str, Any] | None]:
        """Returns the text and the log-probabilities that are new since the last call."""
        text = self._detokenizer.text
        start = self._written_characters
        end = len(text) if self.finish_reason else max(start, len(text) - self._held_characters)
        self._written_characters = end
        if not self._logprobs:
            return text[start:end], None
        self.collector.count_logprob_bytes(-self._logprobs.unwritten_bytes)
        return text[start:end], self._logprobs.take()

    def _add_logprobs(self, writer: CompletionLogprobs, output: EngineCoreOutput, text_offsets: list[int]) -> None:
        bytes_before = writer.unwritten_bytes
        token_texts = self._detokenizer.token_texts[self.tokens - len(text_offsets) :]
        # A hidden stop token has no text.
        for candidates, text, offset in zip(output.new_logprobs, [*token_texts, None], text_offsets, strict=False):
            writer.add(candidates, text, offset)
        self.collector.count_logprob_bytes(writer.unwritten_bytes - bytes_before)


class OutputCollector:
    """Holds one HTTP request's choices between the output handler and the response.

    Nothing waits for its reader. One that is slow gets several steps' tokens in one chunk.
    """

    def __init__(self, parsed: ParsedRequest, arrival_ns: int, tokenizer: Any, token_bytes: TokenBytes) -> None:
        self.parsed = parsed
        self.arrival_ns = arrival_ns
        self.token_bytes = token_bytes
        self._tokenizer = tokenizer
        self._unwritten_logprob_bytes = 0
        # The first prompt's `n`, then the second's, and so on.
        self.choices = [self._new_choice(index) for index in range(len(parsed.prompts) * parsed.params.n)]
        # The id of each prompt's `EngineCoreRequest`.
        self.request_ids: list[int] = []
        # An ordered set.
        self._changed: dict[Choice, None] = {}
        self._error: ApiError | None = None
        self._ready = asyncio.Event()

    def choices_of(self, prompt_index: int) -> list[Choice]:
        n = self.parsed.params.n
        return self.choices[prompt_index * n : (prompt_index + 1) * n]

    def stream_has_begun(self, prompt_index: int) -> bool:
        """Returns whether the client may have been sent tokens of an answer to this prompt."""
        return self.parsed.stream and any(choice.tokens for choice in self.choices_of(prompt_index))

    def reset_choices(self, prompt_index: int) -> list[Choice]:
        """Gives one prompt new choices, and returns them."""
        for old in self.choices_of(prompt_index):
            self._changed.pop(old, None)
            self.choices[old.index] = self._new_choice(old.index)
        return self.choices_of(prompt_index)

    def count_logprob_bytes(self, change: int) -> None:
        """Fails the request if too much of its log-probabilities waits to be written."""
        self._unwritten_logprob_bytes += change
        if self._unwritten_logprob_bytes > MAX_UNWRITTEN_LOGPROB_BYTES:
            problem = f"Over {MAX_UNWRITTEN_LOGPROB_BYTES >> 20} MiB of logprobs wait to be sent."
            self.fail(ApiError(400, f"{problem} Read the answer as a stream, or ask for fewer.", "logprobs"))

    def mark_changed(self, choice: Choice) -> None:
        self._changed[choice] = None
        self._ready.set()

    def fail(self, error: ApiError) -> None:
        self._error = error
        self._ready.set()

    async def wait_for_output(self) -> None:
        """Returns once there is something to write. Raises `ApiError`."""
        await self._ready.wait()
        if self._error:
            # A copy, since an error that many requests shared would collect all their frames.
            raise ApiError(self._error.status, str(self._error), self._error.param)

    async def changes(self) -> AsyncIterator[list[Choice]]:
        """Yields the choices with something new, until all have finished. Raises `ApiError`."""
        while self._changed or not all(choice.finish_reason for choice in self.choices):
            await self.wait_for_output()
            self._ready.clear()
            changed = list(self._changed)
            self._changed = {}
            if self.parsed.params.n > 1:
                changed = self._hold_back_early(changed)
            yield changed

    def usage(self) -> dict[str, Any]:
        """Returns the response's `usage`, in which each prompt counts once."""
        first_choices = self.choices[:: self.parsed.params.n]
        prompt_tokens = sum(choice.prompt_tokens for choice in first_choices)
        completion_tokens = sum(choice.tokens for choice in self.choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in first_choices)},
        }

    def _new_choice(self, index: int) -> Choice:
        prompt = self.parsed.prompts[index // self.parsed.params.n]
        return Choice(self, index, prompt, self._tokenizer)

    def _hold_back_early(self, changed: list[Choice]) -> list[Choice]:
        """Returns the choices that may be written. OpenAI's client needs a prompt's answers to begin in their order."""
        writable = []
        for choice in sorted(changed, key=lambda choice: choice.index):
            first_sibling = choice.index - choice.index % self.parsed.params.n
            if all(earlier.tokens for earlier in self.choices[first_sibling : choice.index]):
                writable.append(choice)
            else:
                self._changed[choice] = None
        return writable
