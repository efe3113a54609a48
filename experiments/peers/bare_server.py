"""A completions server that does next to nothing, so that a load generator is what runs out first.

Every open request gets a token each 10 ms, all in one burst as from an engine's step. It prints its URL.
"""

import asyncio
import json
import re

import uvloop

STEP_S = 0.01
_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
_NOT_FOUND = b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n"
# What each open request has yet to be sent, the last first.
_unsent: dict[asyncio.StreamWriter, list[bytes]] = {}


def _chunk(data: str) -> bytes:
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(event), event)


def _token(reason: str | None) -> bytes:
    choice = {"index": 0, "text": " word", "logprobs": None, "finish_reason": reason}
    return _chunk(json.dumps({"id": "cmpl-" + "0" * 32, "object": "text_completion", "choices": [choice]}))


async def _answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while (head := await reader.readuntil(b"\r\n\r\n")).startswith(b"POST"):
            body = json.loads(await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1])))
            prompt = body["prompt"]
            count = body["max_tokens"]
            usage = {"prompt_tokens": len(prompt.split() if isinstance(prompt, str) else prompt)}
            ending = _chunk(json.dumps({"choices": [], "usage": usage | {"completion_tokens": count}}))
            writer.write(_HEAD)
            _unsent[writer] = [_token("length") + ending + _chunk("[DONE]") + b"0\r\n\r\n"] + [_token(None)] * (
                count - 1
            )
        writer.write(_NOT_FOUND)
    except (asyncio.IncompleteReadError, ConnectionError):
        _unsent.pop(writer, None)
    writer.close()


async def main() -> None:
    server = await asyncio.start_server(_answer, "127.0.0.1", 0, backlog=1024)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    while True:
        step = asyncio.create_task(asyncio.sleep(STEP_S))
        await asyncio.sleep(0)
        for writer, chunks in list(_unsent.items()):
            if not writer.is_closing():
                writer.write(chunks.pop())
            if not chunks:
                del _unsent[writer]
        await step


if __name__ == "__main__":
    uvloop.run(main())
