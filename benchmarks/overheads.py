"""What flowlib's own diagnostics save, what its checks of a model cost, and what a process keeps.

python -m benchmarks.overheads [--smoke]
"""

import argparse
import gc
import time
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import flowlib
from benchmarks import stored
from flowlib.models import mistakes
from flowlib.results.statistics import convergence

LIBRARIES = ("flowlib", "ArviZ")


def regression(x: np.ndarray, y: np.ndarray) -> None:
    slope, noise = numpyro.sample("slope", dist.Normal()), numpyro.sample("noise", dist.LogNormal())
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(slope * x, noise), obs=y)


def diagnostics(library: str, entries: int) -> dict:
    """Rank-normalised R-hat and both effective sample sizes, with any import and compilation."""
    draws, start = np.random.default_rng(0).normal(size=(4, 1000, entries)), time.perf_counter()
    if library == "flowlib":
        convergence(draws)
    else:
        import arviz

        data = arviz.convert_to_dataset(draws)
        arviz.rhat(data), arviz.ess(data), arviz.ess(data, method="tail")
    return {"seconds": time.perf_counter() - start}


def checks() -> dict:
    """The comparison with NumPyro's own density, and the search for stray indices and NaN."""
    x = np.linspace(0, 1, 50)
    target = flowlib.Target.from_numpyro(regression, (x, x))
    points = np.random.default_rng(0).normal(size=(8, 2))
    with jax.enable_x64(True):
        totals, start = np.asarray(target.log_density(points)), time.perf_counter()
        mistakes.check_shapes(target.posterior.model)
        mistakes.check_meaning(target.posterior, points, totals)
    return {"seconds": time.perf_counter() - start}


def many_fits(count: int) -> dict:
    """Resident megabytes and memory maps after each third of some fits of different lengths."""
    rng, kept = np.random.default_rng(0), []
    for index in range(1, count + 1):
        data = tuple(rng.normal(size=(2, 20 + index)))
        flowlib.infer(jax.random.key(0), regression, data, num_samples=50, progress_bar=False)
        if index % (count // 3) == 0:
            gc.collect()
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            kept.append(
                [index, pages * 4096 / 1e6, Path("/proc/self/maps").read_text().count("\n")]
            )
    return {"kept": kept}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true")
    parser.add_argument("--fits", type=int, default=300)
    given, here = parser.parse_args(), "benchmarks.overheads"
    rows = [
        [n, *(stored.in_process(here, "diagnostics", own, n)["seconds"] for own in LIBRARIES)]
        for n in ([10] if given.smoke else [10, 1000])
    ]
    stored.print_table(["entries", *(f"{own}, s" for own in LIBRARIES)], rows)
    print(
        f"The checks of a small model take {stored.in_process(here, 'checks')['seconds']:.2f} s.\n"
    )
    kept = stored.in_process(here, "many_fits", 3 if given.smoke else given.fits)["kept"]
    stored.print_table(["fits", "MB", "memory maps"], kept)


if __name__ == "__main__":
    main()
