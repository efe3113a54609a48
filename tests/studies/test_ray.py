import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from testbed import InputError, simulate
from tests.helpers import ROOT

pytest.importorskip("ray", reason="Ray is not installed")
# A network with only loopback, and a process tree that ends with its first process.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]


def in_a_cluster(tmp_path, job, *arguments):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("this machine does not allow the network namespace that Ray is kept in")
    # With this file present, a head node does not ask which cloud it is on.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}\n")
    # Ray's socket paths must be short.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        environment = os.environ | {
            "PYTHONPATH": str(ROOT),
            "HOME": str(tmp_path),
            "RAY_TMPDIR": scratch,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        script = Path(__file__).with_name("ray_cluster.py")
        done = subprocess.run(
            [*ISOLATED, sys.executable, script, job, *arguments],
            env=environment,
            capture_output=True,
            text=True,
            timeout=400,
        )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(Path("results.json").read_text())


def test_an_engine_serves_across_two_nodes_and_says_so_when_one_is_lost(tmp_path):
    from tests.real.oracle import greedy_tokens
    from tests.real.tiny import make_tiny_llama

    folder = make_tiny_llama(tmp_path / "model", num_hidden_layers=3)
    results = in_a_cluster(tmp_path, "serving", folder)
    assert "second" in results["nodes"]
    assert results["tokens"] == greedy_tokens(folder, [[5, 6, 7]], 12)[0]
    assert results["after the loss"] == 503


def test_a_study_on_two_nodes_survives_losing_one_and_gives_the_local_result(tmp_path):
    results = in_a_cluster(tmp_path, "tuning")
    assert results["alive"] == [False, True]
    assert results["ray"] == results["local"]
    assert len(results["ray"]["trials"]) == 9


def test_an_address_where_nothing_listens_is_refused_at_once():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="no cluster answers"):
            simulate(ray_address=f"127.0.0.1:{reserved.getsockname()[1]}")
