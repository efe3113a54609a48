"""Writes a call's answer, whole or as an event stream, and notices when its client has gone."""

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

from testbed.serving.reasoning import ReasoningParser, Thinking
from testbed.serving.server.api.errors import ApiError
from testbed.serving.server.api.output_collector import Choice, OutputCollector, ParsedRequest
from testbed.serving.server.engine.async_llm import AsyncLLM
from testbed.serving.tool_calls import ToolCallParser

Json = dict[str, Any]
# More choices than this are encoded in a thread, so that they hold up no stream.
_MAX_CHOICES_IN_THE_LOOP = 8
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_encode = msgspec.json.Encoder().encode


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(content), status, headers, "application/json")


class Completion(Response):
    """The request is placed only when this is sent, so that nothing can come between placing and closing it."""

    _PREFIX, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, async_llm: AsyncLLM, question: ParsedRequest, arrival_ns: int, model_name: str) -> None:
        super().__init__()
        self._async_llm, self._question, self._arrival_ns = async_llm, question, arrival_ns
        kind = self._CHUNK if question.stream else self._WHOLE
        self._head = {
            "id": f"{self._PREFIX}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": question.adapter or model_name,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = self._async_llm.place(self._question, self._arrival_ns)
        watcher = asyncio.create_task(self._watch(call, receive))
        try:
            if self._question.stream:
                await self._stream(call, send)
            else:
                async for _ in call.changes():
                    pass
                is_small = len(call.choices) <= _MAX_CHOICES_IN_THE_LOOP
                whole = self._whole(call) if is_small else await asyncio.to_thread(self._whole, call)
                await json_response(whole)(scope, receive, send)
        finally:
            watcher.cancel()
            self._async_llm.close(call)

    def _whole(self, call: OutputCollector) -> Json:
        return self._head | {"choices": list(map(self._choice, call.choices)), "usage": call.usage()}

    async def _watch(self, call: OutputCollector, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        call.fail(ApiError(499, "The client has gone."))

    async def _stream(self, call: OutputCollector, send: Send) -> None:
        def event(choices: list[Json], usage: Json | None) -> bytes:
            return b"data: " + _encode({**self._head, "choices": choices, "usage": usage}) + b"\n\n"

        if self._question.grammar:
            # Only now is it known that the grammar compiles, and so what the status is.
            await call.news()
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for changed in call.changes():
                usage = call.usage() if self._question.running_usage else None
                events = b"".join([event([self._choice(own)], usage) for own in changed])
                await send({"type": "http.response.body", "body": events, "more_body": True})
            last = event([], call.usage()) if self._question.final_usage else b""
        except ApiError as error:
            last = b"data: " + _encode(error.body()) + b"\n\n"
        await send({"type": "http.response.body", "body": last + b"data: [DONE]\n\n"})

    def _choice(self, choice: Choice) -> Json:
        (text, logprobs), token_ids, choice.unwritten_ids = choice.unwritten(), choice.unwritten_ids, []
        return {
            "index": choice.index,
            "logprobs": logprobs,
            "finish_reason": choice.finish_reason,
            "stop_reason": choice.stop_reason,
            **({"token_ids": token_ids} if self._question.gives_token_ids else {}),
            **self._content(choice, text),
        }

    def _content(self, choice: Choice, text: str) -> Json:
        return {"text": text}


class ChatCompletion(Completion):
    _PREFIX, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._splitters: dict[int, tuple[ReasoningParser, ToolCallParser | None]] = {}

    def _content(self, choice: Choice, text: str) -> Json:
        """The role comes with the first token, since some clients take any chunk for one."""
        question, message = self._question, dict[str, Any]()
        if choice.index not in self._splitters:
            calls = ToolCallParser(question.toolbox) if question.toolbox else None
            self._splitters[choice.index] = ReasoningParser(question.thinking), calls
            message["role"] = "assistant"
        fields: Json = {"delta" if question.stream else "message": message}
        (thoughts, calls), final = self._splitters[choice.index], bool(choice.finish_reason)
        if question.thinking is not Thinking.NOT:
            reasoning, text = thoughts.feed(text, final)
            if reasoning:
                message["reasoning"] = reasoning
        if calls and question.toolbox:
            text, deltas = calls.feed(text, final)
            if deltas:
                message["tool_calls"] = deltas
            for delta in () if question.stream else deltas:
                del delta["index"]
            # OpenAI ends a call that the client named with "stop".
            if calls.num_calls and choice.finish_reason == "stop" and question.toolbox.choice != "named":
                fields["finish_reason"] = "tool_calls"
        message["content"] = text or (None if "reasoning" in message or "tool_calls" in message else "")
        return fields


class Embeddings(Completion):
    _PREFIX, _WHOLE = "embd", "list"

    def _whole(self, call: OutputCollector) -> Json:
        def encoded(vector: bytes) -> Any:
            if self._question.embedding_format == "base64":
                return base64.b64encode(vector).decode()
            return msgspec.Raw(_encode(np.frombuffer(vector, np.float32).tolist()))

        data = [
            {"object": "embedding", "index": own.index, "embedding": encoded(own.embedding)} for own in call.choices
        ]
        return self._head | {"data": data, "usage": call.usage()}
