"""The same calls on several devices, and on two processes."""

import json
import os
import socket
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
import json, sys
import jax
if len(sys.argv) > 1:
    jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]))
import numpy as np
import flowlib
from flowlib import flows
from flowlib.runtime import devices

key, quiet = jax.random.key(0), {"progress_bar": False}
target = flowlib.targets.gaussian_mixture([[-6.0], [6.0]], [1.0, 0.5], [1, 3])
normal = flowlib.targets.gaussian_mixture([[2.0]], 0.5)
found = flowlib.infer(key, target, **quiet)
start, short = flows.Affine(0.0, 1.0), {"learning_rate": 0.05, "num_steps": 500}
fit = flowlib.fit_variational(key, normal, start, **short, **quiet)
chains = flowlib.neutra(key, normal, fit.flow, **quiet)
print(json.dumps({
    "shards": 8 // jax.jit(devices.shard)(np.ones(8)).sharding.shard_shape((8,))[0],
    "share": (found.samples["x"] > 0).mean(),
    "evidence": found.log_evidence,
    "shift": float(fit.flow.shift[0]),
    "spread": chains.samples["x"].std(),
    "problems": len(found.problems + chains.problems),
}))
"""


def launch(devices, *arguments):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, "-c", SCRIPT, *arguments]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def check(process, shards):
    found = json.loads(process.communicate(timeout=500)[0].splitlines()[-1])
    assert (found["shards"], found["problems"]) == (shards, 0)
    assert found["share"] == pytest.approx(0.75, abs=0.03)
    assert found["evidence"] == pytest.approx(0, abs=0.02)
    assert (found["shift"], found["spread"]) == pytest.approx((2, 0.5), abs=0.04)
    return found


def test_several_devices_give_the_true_answers():
    check(launch(4), 4)


def test_two_processes_on_loopback_agree():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    processes = [launch(1, address, str(rank)) for rank in range(2)]
    try:
        assert check(processes[0], 2) == check(processes[1], 2)
    finally:
        for process in processes:
            process.kill()
