"""Run by test_ray.py inside a network namespace: a head and one more node, which is killed during a job."""

import fcntl
import json
import re
import socket
import struct
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import ray
from ray.cluster_utils import Cluster

import testbed

NODE = {"num_cpus": 1, "object_store_memory": 100 << 20}
STUDY = {"slo": "p99_itl<20ms", "input_len": 1000, "output_len": 24, "trials": 9, "num_prompts": 200}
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


def serving(cluster, model):
    from tests.serving.servers import eventually, running

    second = cluster.add_node(**NODE | {"num_cpus": 2}, env_vars={"NODE_NAME": "second"})
    with running(model, "-pp", 3, "--distributed-executor-backend", "ray", "--ray-address", cluster.address) as server:
        tokens, nodes = server.greedy([5, 6, 7], 12), []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if b"_run_rank" in (process / "cmdline").read_bytes():
                    nodes += re.findall("NODE_NAME=([a-z]+)", (process / "environ").read_text(errors="replace"))
        cluster.remove_node(second, allow_graceful=False)
        eventually(lambda: server.call("/health", method="GET").status != 200, 10)
        return {"tokens": tokens, "nodes": nodes, "after the loss": server.complete().status}


def tuning(cluster):
    Path("witness.py").write_text(POLICY)
    study = STUDY | {"scheduler": "witness.py:Witness"}
    sweeps = [testbed.simulate(**SWEEP, ray_address=address) for address in (cluster.address, None)]
    # Attached now, we use the head's own daemon, and not that of the node that is to be lost.
    ray.init(address=cluster.address)
    second = cluster.add_node(**NODE, env_vars={"NODE_NAME": "second"})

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
    return results | {"alive": sorted(node["Alive"] for node in ray.nodes())}


def main(job, *arguments):
    head = NODE | {"include_dashboard": False, "env_vars": {"NODE_NAME": "head"}}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        Path("results.json").write_text(json.dumps({"serving": serving, "tuning": tuning}[job](cluster, *arguments)))
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    bring_up_loopback()
    main(*sys.argv[1:])
