"""The OpenAI-compatible server. HTTP and text are in one process, and the engine's core in another."""

from testbed.serving.extra import require

require("`testbed serve`", "fastapi", "uvicorn", "uvloop", "zmq", "msgspec", "prometheus_client", "transformers")
