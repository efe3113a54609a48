import pytest

from testbed.config.settings import Settings
from testbed.workload.traces import read_trace


@pytest.fixture
def read(tmp_path):
    """Reads text or bytes as a trace, from a file whose name says nothing of its format."""

    def read(content, **settings):
        path = tmp_path / "t"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(Settings(trace=path, **settings))

    return read
