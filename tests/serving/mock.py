"""A server on loopback whose every habit a test decides. It counts a word as a token.

As a script it is an engine for `tune --launch`, which more sequences and memory make faster. Above 0.95 it dies.
"""

import argparse
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def event(content):
    return f"data: {content if isinstance(content, str) else json.dumps(content)}\n\n".encode()


def token(text=" sea", finish_reason=None):
    return event({"choices": [{"text": text, "finish_reason": finish_reason}]})


def ending(body, tokens):
    usage = {"prompt_tokens": len(body["prompt"].split()), "completion_tokens": tokens}
    return token("", "length") + event({"choices": [], "usage": usage}) + event("[DONE]")


def plain(body, number=None):
    yield token() * body["max_tokens"] + ending(body, body["max_tokens"])


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.authorizations.add(self.headers["Authorization"])
        pages = {"/v1/models": '{"data": [{"id": "mock"}]}', "/metrics": self.server.metrics()}
        if self.server.version:
            pages["/version"] = json.dumps({"version": self.server.version})
        page = pages.get(self.path)
        self.reply(200 if page else 404, page or "")

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.authorizations.add(self.headers["Authorization"])
        if server.key and self.headers["Authorization"] != f"Bearer {server.key}":
            return self.reply(401, json.dumps({"error": {"message": f"Bad key: {self.headers['Authorization']}"}}))
        if refused := server.refuses & body.keys():
            return self.reply(400, json.dumps({"detail": f"unknown field {refused}"}))
        # The generator's own probes ask for one token.
        with server.lock:
            server.bodies += [body] * (body["max_tokens"] > 1)
            parts = server.script(body, len(server.bodies) - 1) if body["max_tokens"] > 1 else plain(body)
        if isinstance(parts, int):
            return self.reply(parts, "No.")
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        with suppress(ConnectionError):
            for part in parts:
                self.wfile.write(part) if isinstance(part, bytes) else time.sleep(part)

    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class Mock(ThreadingHTTPServer):
    """`script` takes a body and its number, and gives a status, or bytes to write and seconds to wait."""

    request_queue_size = 1024

    def __init__(self, script=plain, metrics=str, key=None, refuses=(), port=0, version=None):
        super().__init__(("127.0.0.1", port), Handler)
        self.script, self.metrics, self.key, self.refuses = script, metrics, key, set(refuses)
        self.bodies, self.lock = [], threading.Lock()
        self.version = version
        self.authorizations = set()
        self.url = f"http://127.0.0.1:{self.server_port}"


@contextmanager
def mock(*arguments, **options):
    with Mock(*arguments, **options) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def main():
    parser = argparse.ArgumentParser()
    for flag in ("--host", "--log", "--max-num-batched-tokens", "--long-prefill-token-threshold"):
        parser.add_argument(flag)
    parser.add_argument("--port", type=int)
    parser.add_argument("--max-num-seqs", "--slots", type=int, default=1)
    parser.add_argument("--gpu-memory-utilization", type=float, default=0.9)
    given = parser.parse_args()
    worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    with Path(given.log).open("a") as log:
        print(json.dumps({"pids": [os.getpid(), worker.pid], "arguments": sys.argv[1:]}), file=log)
    if given.max_num_seqs == 3:
        sys.exit("three is no good")
    slots = threading.Semaphore(given.max_num_seqs * round(10 * given.gpu_memory_utilization - 8))

    def script(body, number):
        if given.gpu_memory_utilization > 0.95 and number > 5:
            print("out of memory", flush=True)
            os._exit(1)
        with slots:
            yield 0.004
        yield from plain(body)

    Mock(script, port=given.port).serve_forever()


if __name__ == "__main__":
    main()
