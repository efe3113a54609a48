"""Reads a server's KV pool from the `vllm:cache_config_info` lines of its `/metrics`."""

import re
from typing import NamedTuple

_LINE = re.compile(r"^vllm:cache_config_info\{.*", re.MULTILINE)
_LABEL = re.compile(r'[{,] ?(\w+)="([^"]*)"')


class CacheInfo(NamedTuple):
    replicas: int
    # The usable blocks of one replica. vLLM keeps one more for itself.
    num_blocks: int
    block_size: int
    # The tokens that one replica holds, in newer releases. Where layers differ in kind, that is not blocks times size.
    pool_tokens: int | None
    cache_dtype: str
    gpu_memory_utilization: float | None


def read_cache_info(page: str, sums_blocks: bool = True) -> CacheInfo | None:
    """Returns None unless the page gives the blocks and their size.

    vLLM `sums_blocks`: it writes a line for each data-parallel engine, and on every one the blocks of them all.
    """
    lines = [dict(_LABEL.findall(line)) for line in _LINE.findall(page)]
    totals = {count for labels in lines if (count := _count(labels, "num_gpu_blocks"))}
    block_size = _count(lines[0], "block_size") if lines else None
    if not totals or not block_size:
        return None
    engines = len({labels.get("engine") for labels in lines})
    blocks = min(totals)
    # Lines that differ cannot hold a sum.
    if sums_blocks and len(totals) == 1:
        blocks //= engines
    if blocks < 2:
        return None
    labels = lines[0]
    utilization = labels.get("gpu_memory_utilization", "")
    return CacheInfo(
        replicas=len(lines),
        num_blocks=blocks - 1,
        block_size=block_size,
        pool_tokens=_count(labels, "kv_cache_size_tokens"),
        cache_dtype=labels.get("cache_dtype", "auto"),
        gpu_memory_utilization=float(utilization) if re.fullmatch(r"0\.0?[1-9]\d*|1(\.0)?", utilization) else None,
    )


def _count(labels: dict[str, str], name: str) -> int | None:
    text = labels.get(name, "")
    return int(text) if re.fullmatch(r"[1-9][0-9]{0,11}", text) else None
