import gc
import json
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and would pass that on to the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
# At Python's default of 700 objects, looking for cycles takes a tenth of the tests' time.
gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.real.tiny import make_tiny_llama

    return make_tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def fixed_constants(monkeypatch):
    """Keeps a refit from moving this process's step times, for a test whose load is chosen to lie near a limit."""
    from testbed.cost.constants import Constants

    profile = json.loads((Path(__file__).parent / "released/format_1/constants_profile.json").read_text())
    monkeypatch.setattr("testbed.cost.resolved_replica.shipped_constants", lambda _: Constants(**profile["constants"]))
    monkeypatch.setattr("testbed.cost.resolved_replica.shipped_gpu_factors", dict)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """Runs are stored under the working folder by default, and the verdicts of start-up trials under the home."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TESTBED_CACHE_ROOT", str(tmp_path / ".cache"))
