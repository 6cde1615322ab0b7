"""What each piece of the core's machinery saves: default runs with it, and with a plainer way.

    python -m benchmarks.machinery [--repeats N] [--smoke] [mechanism ...]

Each run is a new process. Its time is from after the imports, with compilation.
"""

import argparse
import functools
import gc
import statistics
import time
from pathlib import Path

import blackjax
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import flowlib
from benchmarks import stored
from flowlib import flows, targets
from flowlib.models import row_loop
from flowlib.runtime import batching, compiling, xla
from flowlib.sampling import hamiltonian, splitmix, trees
from flowlib.sampling.tuning import Tuning
from flowlib.targets.base import pulled_back

QUIET = {"progress_bar": False}


def squared(y: np.ndarray) -> None:
    """The README's model."""
    amplitude = numpyro.sample("amplitude", dist.Normal(0.5, 2))
    noise = numpyro.sample("noise", dist.HalfNormal(1))
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(amplitude**2, noise), obs=y)


def logistic(x: np.ndarray, y: np.ndarray) -> None:
    slopes = numpyro.sample("slopes", dist.Normal().expand([x.shape[1]]).to_event(1))
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Bernoulli(logits=x @ slopes), obs=y)


def infer_small(key: jax.Array) -> None:
    flowlib.infer(key, squared, (np.array([3.8, 4.4, 4.1, 3.6, 4.3, 3.9]),), **QUIET)


def infer_large(key: jax.Array) -> None:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, 3))
    flowlib.infer(key, logistic, (x, 1 * (rng.logistic(size=len(x)) < x[:, 0])), **QUIET)


def neutra(key: jax.Array) -> None:
    flowlib.neutra(key, targets.funnel(3), flows.iaf(key, 3), **QUIET)


def many_data_sets(key: jax.Array) -> None:
    for length in range(1, 401):
        targets.gaussian_mixture(np.zeros((length, 1))).log_density(np.zeros(1))


def jax_generator() -> None:
    splitmix.key = jax.random.wrap_key_data


def gradient_before_the_tree() -> None:
    grow = trees.grow

    def with_gradient(key, log_density, start, *rest):
        gradient = jax.lax.cond(
            start.has_gradient, lambda _: start.gradient, jax.grad(log_density), start.position
        )
        return grow(key, log_density, start._replace(gradient=gradient, has_gradient=True), *rest)

    trees.grow = with_gradient
    trees._leapfrog_from = lambda _, *args: blackjax.mcmc.integrators.velocity_verlet(*args)


def blackjax_warm_up() -> None:
    def warm_up(rng, sampler, num_warmup, advance):
        kernel = sampler.kernel
        log_density = functools.partial(pulled_back, log_density=kernel.density, flow=kernel.flow)
        adaptation = blackjax.window_adaptation(blackjax.nuts, log_density)
        run = compiling.compiled(lambda key, z: adaptation.run(key, z, num_warmup)[0])
        keys = jax.random.split(jax.random.key(0), len(sampler.positions))
        chains = [run(key, z) for key, z in zip(keys, sampler.positions, strict=True)]
        states, tuned = jax.tree.map(lambda *arrays: np.stack(arrays), *chains)
        tuning = Tuning.start(tuned["step_size"], tuned["inverse_mass_matrix"])
        return sampler._replace(positions=states.position, tuning=tuning), 0

    hamiltonian.warm_up = warm_up


def xla_defaults() -> None:
    xla.OWN_REDUCTIONS, xla.QUICK_COMPILATION, xla.NEEDS_FUSING = {}, {}, False


def vectorised() -> None:
    def block(function, shared, rows, count):
        return batching.vmap(functools.partial(function, shared), rows)

    row_loop._compiled_block = compiling.compiled(block, num_static=1)


def every_program_kept() -> None:
    compiling.MAX_PROGRAMS = 10**9


# For each mechanism: how to do without it, and the runs that it is measured on.
MECHANISMS = {
    "generator": (jax_generator, [infer_small, neutra]),
    "first_gradient": (gradient_before_the_tree, [infer_small, neutra]),
    "warm_up": (blackjax_warm_up, [neutra]),
    "xla_options": (xla_defaults, [infer_small, infer_large]),
    "sequential": (vectorised, [infer_large]),
    "programs": (every_program_kept, [many_data_sets]),
}


def run(workload: str, without: str | None, seed: int) -> dict:
    if without is not None:
        MECHANISMS[without][0]()
    start = time.perf_counter()
    globals()[workload](jax.random.key(seed))
    seconds = time.perf_counter() - start
    gc.collect()
    return {"seconds": seconds, "maps": Path("/proc/self/maps").read_text().count("\n")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="mechanism", help=", ".join(MECHANISMS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--smoke", action="store_true")
    given = parser.parse_args()
    names, repeats = (["warm_up"], 1) if given.smoke else (given.names or MECHANISMS, given.repeats)

    @functools.cache
    def medians(workload: str, without: str | None) -> dict:
        here = "benchmarks.machinery"
        runs = [stored.in_process(here, "run", workload, without, seed) for seed in range(repeats)]
        return {name: statistics.median(found[name] for found in runs) for name in runs[0]}

    def row(name: str, workload: str) -> list:
        both = medians(workload, None), medians(workload, name)
        figures = [found[measure] for measure in ("seconds", "gigabytes", "maps") for found in both]
        return [name, workload, 1 - figures[0] / figures[1], *figures]

    print(f"JAX {jax.__version__}\n")
    stored.print_table(
        ["mechanism", "run", "share saved", "s", "s without", "GB", "without", "maps", "without"],
        (row(name, workload.__name__) for name in names for workload in MECHANISMS[name][1]),
    )


if __name__ == "__main__":
    main()
