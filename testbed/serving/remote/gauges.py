"""Samples a server's `/metrics`, under the names of vLLM, SGLang or llama.cpp."""

import asyncio
import math
import re
import time
from contextlib import suppress

from testbed.serving.remote.connection import Connection

_NAMES = {
    "running": ("vllm:num_requests_running", "sglang:num_running_reqs", "llamacpp:requests_processing"),
    "waiting": ("vllm:num_requests_waiting", "sglang:num_queue_reqs", "llamacpp:requests_deferred"),
    "kv_usage": ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc", "sglang:token_usage"),
    "total_preemptions": ("vllm:num_preemptions_total",),
    "total_cached_tokens": ("vllm:prefix_cache_hits_total", "sglang:cached_tokens_total"),
    "total_drafts": ("vllm:spec_decode_num_drafts_total",),
    "total_draft_tokens": ("vllm:spec_decode_num_draft_tokens_total",),
    "total_accepted_tokens": ("vllm:spec_decode_num_accepted_tokens_total",),
}
COLUMNS = ("time_ns", *_NAMES)
_SAMPLE = re.compile(rf"\n({'|'.join(name for own in _NAMES.values() for name in own)})(?:\{{.*\}})?[ \t]+(\S+)")
_EVERY_S = 1.0
_PATIENCE_S = 5.0


def read_gauges(page: str) -> dict[str, float]:
    """Engines add up, and their KV use is averaged. What the page lacks is NaN."""
    found: dict[str, list[float]] = {}
    for name, value in _SAMPLE.findall(f"\n{page}"):
        with suppress(ValueError):
            if 0 <= (number := float(value)) < 1e18:
                found.setdefault(name, []).append(number)
    values = {column: next(filter(None, map(found.get, names)), [math.nan]) for column, names in _NAMES.items()}
    return {column: sum(own) / (len(own) if column == "kv_usage" else 1) for column, own in values.items()}


async def fetch_page(connection: Connection) -> str:
    status, body = await connection.page("/metrics", _PATIENCE_S)
    return body.decode(errors="replace") if status == 200 else ""


class Gauges:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        # Times are `time.perf_counter_ns`.
        self.samples: list[dict[str, float]] = []

    async def sample(self) -> None:
        values = read_gauges(await fetch_page(self._connection))
        if not all(map(math.isnan, values.values())):
            self.samples.append({"time_ns": time.perf_counter_ns(), **values})

    async def keep_sampling(self) -> None:
        """Unless the first sample found nothing."""
        while self.samples:
            await asyncio.sleep(_EVERY_S)
            await self.sample()
