"""Run by test_ray.py inside a network namespace: a head and one more node, which is killed during a study."""

import fcntl
import json
import socket
import struct
import sys
import threading
import time
from pathlib import Path

import testbed

STUDY = {"slo": "p99_itl<20ms", "input_len": 3000, "trials": 9, "num_prompts": 200}
SWEEP = {"request_rate": [5, 10], "repeats": 2, "num_prompts": 100}
# Notes where it runs. On the second node, once told to, it stalls until that node is killed.
POLICY = """
import os, time
from pathlib import Path
from testbed.policy import RankedScheduler

class Witness(RankedScheduler):
    skips_steps = True

    def __init__(self):
        if node := os.environ.get("NODE_NAME"):
            Path(f"seen-{node}").touch()
            if node == "second" and Path("seen-head").exists():
                Path("stalled").touch()
                time.sleep(3600)

    def rank(self, request):
        return 0
"""


def bring_up_loopback():
    set_flags, up_and_running = 0x8914, 0x41
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up_and_running))


def main():
    bring_up_loopback()
    import ray
    from ray.cluster_utils import Cluster

    Path("witness.py").write_text(POLICY)
    study = STUDY | {"scheduler": "witness.py:Witness"}
    node = {"num_cpus": 1, "object_store_memory": 100 << 20}
    cluster = Cluster(
        initialize_head=True, head_node_args=node | {"include_dashboard": False, "env_vars": {"NODE_NAME": "head"}}
    )
    try:
        sweeps = [testbed.simulate(**SWEEP, ray_address=address) for address in (cluster.address, None)]
        # Attached now, we use the head's own daemon, and not that of the node that is to be lost.
        ray.init(address=cluster.address)
        second = cluster.add_node(**node, env_vars={"NODE_NAME": "second"})

        def kill_when_stalled():
            while not Path("stalled").exists():
                time.sleep(0.05)
            cluster.remove_node(second, allow_graceful=False)

        threading.Thread(target=kill_when_stalled, daemon=True).start()
        results = {}
        for name, address, sweep in zip(("ray", "local"), (cluster.address, None), sweeps, strict=True):
            summary = testbed.tune_config(**study, ray_address=address).summary
            results[name] = {key: summary[key] for key in ("config", "request_rate", "trials", "gain")}
            results[name]["sweep"] = [run.requests.e2e_ms.sum() for run in sweep]
        results["alive"] = sorted(own["Alive"] for own in ray.nodes())
        Path(sys.argv[1]).write_text(json.dumps(results))
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main()
