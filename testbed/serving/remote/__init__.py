"""The load generator: it measures any OpenAI-compatible server from outside."""

from testbed.serving.extra import require

require("Measuring a server", "aiohttp", "msgspec", "prometheus_client", "uvloop")
