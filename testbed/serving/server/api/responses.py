"""Writes a request's response, whole or as an event stream, and notices when its client has gone."""

import asyncio
import base64
import time
import uuid
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from fastapi import Response
from starlette.types import Receive, Scope, Send

from testbed.json_types import Json
from testbed.serving.reasoning import ReasoningParser, Thinking
from testbed.serving.server.api.errors import ApiError
from testbed.serving.server.api.output_collector import Choice, OutputCollector
from testbed.serving.server.api.parsed_request import ParsedRequest
from testbed.serving.server.engine.async_llm import AsyncLLM
from testbed.serving.tool_calls import ToolCallParser

# More choices than this are encoded in a thread, so that they hold up no stream.
_MAX_INLINE_CHOICES = 8
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_encode = msgspec.json.Encoder().encode


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(content), status, headers, "application/json")


class CompletionResponse(Response):
    """The response of `/v1/completions`.

    The request is added to the engine only when this is sent, so that nothing can come between that and its abort.
    """

    _ID_PREFIX = "cmpl"
    _OBJECT = "text_completion"
    _CHUNK_OBJECT = "text_completion"

    def __init__(self, async_llm: AsyncLLM, parsed: ParsedRequest, arrival_ns: int, model_name: str) -> None:
        super().__init__()
        self._async_llm = async_llm
        self._parsed = parsed
        self._arrival_ns = arrival_ns
        self._common_fields = {
            "id": f"{self._ID_PREFIX}-{uuid.uuid4().hex}",
            "object": self._CHUNK_OBJECT if parsed.stream else self._OBJECT,
            "created": int(time.time()),
            "model": parsed.adapter or model_name,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        collector = self._async_llm.add_request(self._parsed, self._arrival_ns)
        watcher = asyncio.create_task(_fail_on_disconnect(collector, receive))
        try:
            if self._parsed.stream:
                await self._stream(collector, send)
            else:
                body = await self._wait_for_body(collector)
                await json_response(body)(scope, receive, send)
        finally:
            watcher.cancel()
            self._async_llm.abort(collector)

    async def _wait_for_body(self, collector: OutputCollector) -> Json:
        async for _ in collector.changes():
            pass
        if len(collector.choices) <= _MAX_INLINE_CHOICES:
            return self._full_body(collector)
        return await asyncio.to_thread(self._full_body, collector)

    def _full_body(self, collector: OutputCollector) -> Json:
        choices = [self._choice_json(choice) for choice in collector.choices]
        return self._common_fields | {"choices": choices, "usage": collector.usage()}

    async def _stream(self, collector: OutputCollector, send: Send) -> None:
        def event(choices: list[Json], usage: Json | None) -> bytes:
            return b"data: " + _encode({**self._common_fields, "choices": choices, "usage": usage}) + b"\n\n"

        if self._parsed.grammar:
            # Only then is it known that the grammar compiles, and so what the status is.
            await collector.wait_for_output()
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        last_event = b""
        try:
            async for changed in collector.changes():
                usage = collector.usage() if self._parsed.continuous_usage_stats else None
                events = b"".join([event([self._choice_json(choice)], usage) for choice in changed])
                await send({"type": "http.response.body", "body": events, "more_body": True})
            if self._parsed.include_usage:
                last_event = event([], collector.usage())
        except ApiError as error:
            last_event = b"data: " + _encode(error.body()) + b"\n\n"
        await send({"type": "http.response.body", "body": last_event + b"data: [DONE]\n\n"})

    def _choice_json(self, choice: Choice) -> Json:
        """Returns what has not yet been written of a choice."""
        text, logprobs = choice.take_unwritten()
        fields: Json = {
            "index": choice.index,
            "logprobs": logprobs,
            "finish_reason": choice.finish_reason,
            "stop_reason": choice.stop_reason,
        }
        if self._parsed.return_token_ids:
            fields["token_ids"] = choice.unwritten_ids
            choice.unwritten_ids = []
        self._add_content(fields, choice, text)
        return fields

    def _add_content(self, fields: Json, choice: Choice, text: str) -> None:
        fields["text"] = text


class ChatCompletionResponse(CompletionResponse):
    """The response of `/v1/chat/completions`, which splits the text into reasoning, content and tool calls."""

    _ID_PREFIX = "chatcmpl"
    _OBJECT = "chat.completion"
    _CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, async_llm: AsyncLLM, parsed: ParsedRequest, arrival_ns: int, model_name: str) -> None:
        super().__init__(async_llm, parsed, arrival_ns, model_name)
        # By the choice's index, once it has begun.
        self._reasoning_parsers: dict[int, ReasoningParser] = {}
        self._tool_parsers: dict[int, ToolCallParser] = {}

    def _add_content(self, fields: Json, choice: Choice, text: str) -> None:
        parsed = self._parsed
        message: Json = {}
        if choice.index not in self._reasoning_parsers:
            self._reasoning_parsers[choice.index] = ReasoningParser(parsed.thinking)
            if parsed.toolbox:
                self._tool_parsers[choice.index] = ToolCallParser(parsed.toolbox)
            # The role comes with the first token, since some clients take any chunk for one.
            message["role"] = "assistant"
        final = bool(choice.finish_reason)
        if parsed.thinking is not Thinking.NOT:
            reasoning, text = self._reasoning_parsers[choice.index].feed(text, final)
            if reasoning:
                message["reasoning"] = reasoning
        if parsed.toolbox:
            tool_parser = self._tool_parsers[choice.index]
            text, tool_calls = tool_parser.feed(text, final)
            if tool_calls:
                message["tool_calls"] = tool_calls
            if not parsed.stream:
                for tool_call in tool_calls:
                    del tool_call["index"]
            # OpenAI ends a call that the client named with "stop".
            if tool_parser.num_calls and choice.finish_reason == "stop" and parsed.toolbox.choice != "named":
                fields["finish_reason"] = "tool_calls"
        if not text and ("reasoning" in message or "tool_calls" in message):
            message["content"] = None
        else:
            message["content"] = text
        fields["delta" if parsed.stream else "message"] = message


class EmbeddingResponse(CompletionResponse):
    """The response of `/v1/embeddings`, which is never streamed."""

    _ID_PREFIX = "embd"
    _OBJECT = "list"

    def _full_body(self, collector: OutputCollector) -> Json:
        data = [
            {"object": "embedding", "index": choice.index, "embedding": self._encode_vector(choice.embedding)}
            for choice in collector.choices
        ]
        return self._common_fields | {"data": data, "usage": collector.usage()}

    def _encode_vector(self, vector: bytes) -> str | msgspec.Raw:
        if self._parsed.embedding_format == "base64":
            return base64.b64encode(vector).decode()
        return msgspec.Raw(_encode(np.frombuffer(vector, np.float32).tolist()))


async def _fail_on_disconnect(collector: OutputCollector, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    collector.fail(ApiError(499, "The client has gone."))
