"""Fetches and parses a server's `/metrics` page, which is in Prometheus's text format."""

from collections.abc import Collection

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from testbed.serving.remote.connection import Connection

_TIMEOUT_S = 5.0


async def fetch_metrics_page(connection: Connection) -> str:
    """Returns the page, or an empty one if the server gives none."""
    status, body = await connection.get("/metrics", _TIMEOUT_S)
    if status != 200:
        return ""
    return body.decode(errors="replace")


def parse_samples(page: str, names: Collection[str]) -> list[Sample]:
    """Returns the samples of the named metrics, and skips malformed lines.

    The parser gets only the wanted lines, since all of vLLM's page takes it over 10 ms, which would make requests
    late. It gets them one at a time, since it gives up at the first that is malformed.
    """
    prefixes = tuple(names)
    samples = []
    for line in page.split("\n"):
        if line.startswith(prefixes):
            samples += _parse_line(line)
    return [sample for sample in samples if sample.name in names]


def _parse_line(line: str) -> list[Sample]:
    try:
        return [sample for family in text_string_to_metric_families(line) for sample in family.samples]
    except (ValueError, IndexError, OverflowError):
        return []
