"""One HTTP request that is being answered: its choices, and what of them has not been written yet."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

from testbed.serving.detokenizer import Detokenizer
from testbed.serving.params import SamplingParams
from testbed.serving.reasoning import Thinking
from testbed.serving.server.api.errors import ApiError
from testbed.serving.server.api.limits import MAX_UNWRITTEN_LOGPROB_BYTES
from testbed.serving.server.api.logprobs import ChatLogprobs, CompletionLogprobs
from testbed.serving.server.engine.messages import EngineCoreOutput
from testbed.serving.token_text import TokenBytes
from testbed.serving.tools import Toolbox


@dataclass(frozen=True)
class ParsedRequest:
    # Arrays, which take a ninth of the memory of lists.
    prompts: Sequence[Sequence[int]]
    params: SamplingParams
    priority: int
    tenant: str
    stream: bool
    # Whether a stream ends with the usage, and whether each of its chunks has that too.
    final_usage: bool
    running_usage: bool
    adapter: str = ""
    gives_token_ids: bool = False
    cache_salt: str | None = None
    is_chat: bool = False
    # From `grammar_text`, and the field that asked for it.
    grammar: str | None = None
    grammar_field: str | None = None
    thinking: Thinking = Thinking.NOT
    toolbox: Toolbox | None = None
    # "float" or "base64", if it is for embeddings.
    embedding_format: str | None = None


class Choice:
    def __init__(self, call: "OutputCollector", index: int, prompt: Sequence[int], tokenizer: Any) -> None:
        self.call, self.index, self.prompt_tokens = call, index, len(prompt)
        self._params = params = call.question.params
        self._detokenizer = Detokenizer(tokenizer, prompt, params)
        # The end of the text may yet turn out to be the start of a stop string.
        self._held_back = 0 if params.include_stop_str_in_output else max(map(len, params.stop), default=1) - 1
        self._written = 0
        self._logprobs: CompletionLogprobs | None = None
        if params.logprobs is not None:
            writer = ChatLogprobs if call.question.is_chat else CompletionLogprobs
            self._logprobs = writer(call.token_bytes, params.logprobs)
        self.unwritten_ids: list[int] = []
        self.tokens = self.cached_tokens = self.preemptions = 0
        self.admitted_ns = self.first_token_ns = self.last_token_ns = 0
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self.embedding = b""

    def take(self, piece: EngineCoreOutput, time_ns: int) -> None:
        """Tokens after a stop string are dropped."""
        params, text = self._params, self._detokenizer
        self.admitted_ns, self.cached_tokens, self.preemptions = (
            piece.admitted_ns,
            piece.cached_tokens,
            piece.preemptions,
        )
        self.first_token_ns, self.last_token_ns = self.first_token_ns or time_ns, time_ns
        self.embedding = piece.embedding
        silent = piece.finish_reason == "stop" and not params.include_stop_str_in_output
        stop = None
        text_offsets = []
        for at, token_id in enumerate(piece.token_ids):
            self.tokens += 1
            if self.call.question.gives_token_ids:
                self.unwritten_ids.append(token_id)
            text_offsets.append(len(text.text))
            if not (silent and at == len(piece.token_ids) - 1):
                stop = text.push(token_id, may_stop=self.tokens > params.min_tokens)
            if stop:
                break
        if stop or (piece.finish_reason and (stop := text.finish())):
            self.finish_reason, self.stop_reason = "stop", stop
        else:
            self.finish_reason, self.stop_reason = piece.finish_reason, piece.stop_token
        if self._logprobs:
            self._add_logprobs(self._logprobs, piece, text_offsets)

    def _add_logprobs(self, writer: CompletionLogprobs, piece: EngineCoreOutput, text_offsets: list[int]) -> None:
        bytes_before = writer.unwritten_bytes
        pieces = self._detokenizer.token_texts[self.tokens - len(text_offsets) :]
        for candidates, text, offset in zip(piece.logprobs, [*pieces, None], text_offsets, strict=False):
            writer.add(candidates, text, offset)
        self.call.count_logprob_bytes(writer.unwritten_bytes - bytes_before)

    def unwritten(self) -> tuple[str, dict[str, Any] | None]:
        """The text and the log-probabilities since it was last asked."""
        text = self._detokenizer.text
        end = len(text) if self.finish_reason else max(self._written, len(text) - self._held_back)
        start, self._written = self._written, end
        if not self._logprobs:
            return text[start:end], None
        self.call.count_logprob_bytes(-self._logprobs.unwritten_bytes)
        return text[start:end], self._logprobs.take()


class OutputCollector:
    """Nothing waits for its reader. One that is slow gets several steps' tokens in one chunk."""

    def __init__(self, question: ParsedRequest, arrival_ns: int, tokenizer: Any, token_bytes: TokenBytes) -> None:
        self.question, self.arrival_ns, self._tokenizer = question, arrival_ns, tokenizer
        self.token_bytes = token_bytes
        self._unwritten_logprob_bytes = 0
        each = [prompt for prompt in question.prompts for _ in range(question.params.n)]
        self.choices = [Choice(self, index, prompt, tokenizer) for index, prompt in enumerate(each)]
        # The id of each prompt's order.
        self.orders: list[int] = []
        self._changed: dict[Choice, None] = {}
        self._error: ApiError | None = None
        self._news = asyncio.Event()

    def stream_has_begun(self, prompt: int) -> bool:
        """Returns whether the client may have been sent tokens of an answer to this prompt."""
        n = self.question.params.n
        return self.question.stream and any(choice.tokens for choice in self.choices[prompt * n : (prompt + 1) * n])

    def start_over(self, prompt: int) -> list[Choice]:
        """Gives one prompt new choices, and returns them."""
        question, places = self.question, range(prompt * self.question.params.n, (prompt + 1) * self.question.params.n)
        for index in places:
            self._changed.pop(self.choices[index], None)
            self.choices[index] = Choice(self, index, question.prompts[prompt], self._tokenizer)
        return self.choices[places.start : places.stop]

    def count_logprob_bytes(self, change: int) -> None:
        """Fails the call if too much of its log-probabilities waits to be written."""
        self._unwritten_logprob_bytes += change
        if self._unwritten_logprob_bytes > MAX_UNWRITTEN_LOGPROB_BYTES:
            problem = f"Over {MAX_UNWRITTEN_LOGPROB_BYTES >> 20} MiB of logprobs wait to be sent."
            self.fail(ApiError(400, f"{problem} Read the answer as a stream, or ask for fewer.", "logprobs"))

    def changed(self, choice: Choice) -> None:
        self._changed[choice] = None
        self._news.set()

    def fail(self, error: ApiError) -> None:
        self._error = error
        self._news.set()

    async def news(self) -> None:
        """Returns once there is something to write. Raises `ApiError`."""
        await self._news.wait()
        if self._error:
            # One that many calls shared would collect all their frames.
            raise ApiError(self._error.status, str(self._error), self._error.param)

    async def changes(self) -> AsyncIterator[list[Choice]]:
        """The choices with something new, until all have ended. Raises `ApiError`."""
        while self._changed or not all(choice.finish_reason for choice in self.choices):
            await self.news()
            self._news.clear()
            changed, self._changed = list(self._changed), {}
            yield self._in_order(changed) if self.question.params.n > 1 else changed

    def _in_order(self, changed: list[Choice]) -> list[Choice]:
        """OpenAI's client needs the answers to a prompt to begin in their order, so one that is early waits."""
        ready = []
        for choice in sorted(changed, key=lambda own: own.index):
            if all(
                own.tokens for own in self.choices[choice.index - choice.index % self.question.params.n : choice.index]
            ):
                ready.append(choice)
            else:
                self._changed[choice] = None
        return ready

    def usage(self) -> dict[str, Any]:
        firsts = self.choices[:: self.question.params.n]
        prompt, output = sum(own.prompt_tokens for own in firsts), sum(own.tokens for own in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": sum(own.cached_tokens for own in firsts)},
        }
