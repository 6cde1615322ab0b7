"""Whether `fit_posterior` is honest with few simulations, and how sharp it stays.

    python -m benchmarks.coverage [--budgets N ...] [--seeds N] [--smoke] [task ...]

Coverage is of highest-density regions, on fresh simulations. The width is that of the posterior
over the exact one's, as a geometric mean over parameters and over some of those simulations.
"""

import argparse
import warnings

import jax
import numpy as np

import flowlib
from benchmarks import stored
from flowlib.simulation import UnfamiliarObservation, tasks

LEVELS = [0.5, 0.9, 0.95]


def measure(task: tasks.Task, budget: int, seed: int, checks: int) -> list[float]:
    keys, quiet = jax.random.split(jax.random.key(seed), 4), {"progress_bar": False}
    simulations = task.simulations(keys[0], budget)
    flow = flowlib.fit_posterior(keys[1], *simulations, bounds=task.bounds, **quiet).flow
    theta, x = task.simulations(keys[2], checks)
    report = flowlib.calibrate(keys[3], flow, theta, x, num_samples=19, **quiet)
    ours = np.asarray(flow.sample(keys[3], 200, x[:5], tolerance=1e-3, **quiet))
    exact = np.array([task.reference(keys[3], own, 200) for own in x[:5]])
    return [*report.coverage(LEVELS), np.exp(np.log(ours.std(1) / exact.std(1)).mean())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("tasks", nargs="*", default=list(tasks.ALL))
    parser.add_argument("--budgets", type=int, nargs="+", default=[300, 1000])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--smoke", action="store_true")
    given = parser.parse_args()
    if given.smoke:
        given.tasks, given.budgets, given.seeds = ["epidemic"], [50], 1
    warnings.simplefilter("ignore", UnfamiliarObservation)  # a few of many always are
    lines, checks = [], 10 if given.smoke else 200
    for name in given.tasks:
        for budget in given.budgets:
            runs = [measure(tasks.ALL[name], budget, seed, checks) for seed in range(given.seeds)]
            *held, width = np.mean(runs, axis=0)
            lines.append([name, budget, *held, min(run[1] for run in runs), width])
    header = ["task", "simulations", "50%", "90%", "95%", "90%, worst seed", "width / exact"]
    stored.print_table(header, lines)


if __name__ == "__main__":
    main()
