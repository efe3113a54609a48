"""`testbed serve` in a process of its own, on loopback."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace

from prometheus_client.parser import text_string_to_metric_families

OFFLINE = os.environ | {"HF_HUB_OFFLINE": "1"}


class Running:
    def __init__(self, process, url, key):
        self.process, self.url, self.port = process, url, int(url.rpartition(":")[2])
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}

    def call(self, path, body=None, method="POST", headers=None):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path, data, self.headers if headers is None else headers)
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        return SimpleNamespace(status=response.status, text=text, json=json.loads(text) if text[:1] == "{" else None)

    def complete(self, prompt="the sea", **fields):
        return self.call("/v1/completions", {"prompt": prompt, **fields})

    def greedy(self, prompt, count, **fields):
        """The ids of the tokens."""
        reply = self.complete(prompt, max_tokens=count, temperature=0, ignore_eos=True, return_token_ids=True, **fields)
        assert reply.status == 200, reply.text
        return reply.json["choices"][0]["token_ids"]

    def open(self, prompt="the sea", receive_bytes=None, **fields):
        """A socket on which a request has been sent, and nothing read."""
        body = json.dumps({"prompt": prompt, "ignore_eos": True, "stream": True, **fields}).encode()
        headers = "".join(
            f"{name}: {value}\r\n" for name, value in (self.headers | {"Content-Length": len(body)}).items()
        )
        client = socket.socket()
        client.settimeout(120)
        if receive_bytes:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_bytes)
        client.connect(("127.0.0.1", self.port))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n{headers}\r\n"
        client.sendall(head.encode() + body)
        return client

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("/metrics", method="GET").text)
        samples = [sample for family in families for sample in family.samples if sample.name in (name, f"vllm:{name}")]
        assert samples
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    @property
    def core_pid(self):
        (core,) = self.replicas()
        return core["pid"]

    def replicas(self):
        return self.call("/replicas", method="GET").json["replicas"]

    def wait_until_idle(self):
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        eventually(lambda: not any(map(self.metric, gauges)))


@contextmanager
def running(*arguments, key=None, control_routes=True):
    command = [
        sys.executable,
        "-m",
        "testbed",
        "serve",
        *map(str, arguments),
        "--port",
        "0",
        *["--api-key", key] * bool(key),
    ]
    if control_routes:
        command.append("--enable-control-routes")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=OFFLINE) as process:
        try:
            yield Running(process, re.search(r"http://\S+", process.stdout.readline())[0], key)
        finally:
            process.kill()


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def children_of(pid):
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return {int(child) for task in tasks for child in (task / "children").read_text().split()}


def read_all(client):
    with client, client.makefile("rb") as stream:
        return stream.read().decode()
