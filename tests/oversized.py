"""Calls past each stated limit, with half a gigabyte to spare. It prints those not refused."""

import resource
import sys
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import flowlib
from flowlib import flows, targets

KEY, DRAWS = jax.random.key(0), np.random.default_rng(0).normal(size=(50, 2))
SMALL, FUNNEL = flows.Affine([0, 0], 1), targets.funnel(1000)


def many_rows():
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal())), obs=np.zeros(10**6))


def huge_file():
    path = Path(sys.argv[1]) / "huge"
    with path.open("wb") as file:
        file.write((2).to_bytes(8, "little") + b"{}")
        file.truncate(2**31 + 1)  # sparse
    flowlib.load(path)


POSTERIOR = flowlib.Target.from_numpyro(many_rows)
CALLS = [
    huge_file,
    lambda: flows.iaf(KEY, 10_001),
    lambda: flows.bnaf(KEY, 10_000),
    lambda: flows.continuous(KEY, 65),
    lambda: flows.spline(KEY, 2, num_layers=1024, hidden=(4000, 4000)),
    lambda: flows.Permutation(np.arange(10**5)),
    lambda: flows.Affine(np.zeros(1000), 1).jacobian(np.zeros((501, 1000))),
    lambda: flows.trajectories(
        flows.continuous(KEY, 2), np.zeros((10**5, 2)), np.linspace(0, 1, 10**5)
    ),
    lambda: SMALL.sample(KEY, 250_000_001),
    lambda: FUNNEL.sample(KEY, 500_001),
    lambda: POSTERIOR.posterior.at(("pointwise",), np.zeros((4000, 1))),
    lambda: flowlib.fit_max_likelihood(KEY, np.broadcast_to(np.uint8(1), (10**9, 1))),
    lambda: flowlib.fit_flow_matching(KEY, DRAWS, hidden=[16_384], batch_size=100_000),
    lambda: flowlib.fit_posterior(KEY, DRAWS, DRAWS, width=9000),
    lambda: flowlib.fit_variational(KEY, FUNNEL, num_particles=100_000),
    lambda: flowlib.importance_sample(KEY, targets.funnel(2), SMALL, 10**9),
    lambda: flowlib.infer(KEY, targets.funnel(10_001)),
    lambda: flowlib.infer(KEY, FUNNEL, num_chains=1024, num_samples=1),
    lambda: flowlib.infer(KEY, FUNNEL, num_samples=200_000),
    lambda: flowlib.nuts(KEY, FUNNEL, num_samples=200_000),
    lambda: flowlib.nuts(KEY, targets.funnel(2), num_chains=1, num_warmup=10**8),
]

SMALL.sample(KEY, 1)  # JAX starts its threads, whose stacks count
used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + 2**29,) * 2)
for index, call in enumerate(CALLS):
    try:
        call()
        print(index, "was accepted")
    except ValueError as error:
        if "limit" not in str(error):
            print(index, error)
