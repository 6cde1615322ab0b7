"""`fit_posterior` and `fit_sequential`, with their defaults, on the tasks of `flowlib.simulation`.

    python -m benchmarks.simulation FOLDER [row ...] [--seed N] [--folds N] [--own] [--smoke]

FOLDER has a TASK.npz for each task of sbibm (Lueckmann et al. 2021), with `observations` (k, data
dimension) and `references` (k, 10000, dimension). With --own there are ten observations from the
prior instead, against the tasks' exact posteriors. A row is named METHOD/BUDGET/TASK, and any start
of a name, such as sequential/1e3, chooses all that match. The row `memory` makes a million draws.

The score is C2ST: how often a classifier tells our draws from the reference's. 0.5 is perfect.
--folds scores only the first N of its five folds, which estimates the same accuracy with more
noise. Results are kept in benchmarks/results, and the table shows all that are there.
"""

import argparse
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import flowlib
from benchmarks import stored
from flowlib.simulation import tasks

SBIBM = ("two_moons", "gaussian_linear", "gaussian_mixture", "slcp")
RUNS = [f"{name}_matching/{budget}" for name in ("flow", "score") for budget in ("1e4", "1e5")]
ROWS = [f"{run}/{task}" for run in (*RUNS, "sequential/1e3", "sequential/1e4") for task in SBIBM]
OWN, DRAWS = 10, 10_000

# The best published means, in the order of SBIBM: of that paper's eight methods for a sequential
# fit, and of its neural posterior estimation and GenSBI for the others.
PUBLISHED = {
    "sequential/1e3": (0.643, 0.628, 0.669, 0.921),
    "sequential/1e4": (0.554, 0.536, 0.551, 0.713),
    "matching/1e4": (0.549, 0.552, 0.554, 0.833),
    "matching/1e5": (0.525, 0.501, 0.510, 0.602),
}


def c2st(reference: np.ndarray, draws: np.ndarray, folds: int) -> float:
    """sbibm's classifier two-sample test: two layers of 10·d units, in five folds."""
    from sklearn.model_selection import KFold, cross_val_score
    from sklearn.neural_network import MLPClassifier

    both = (np.concatenate([reference, draws]) - reference.mean(0)) / reference.std(0)
    labels = np.arange(len(both)) >= len(reference)
    classifier = MLPClassifier((10 * both.shape[1],) * 2, max_iter=10_000, random_state=1)
    splits = list(KFold(5, shuffle=True, random_state=1).split(both))[:folds]
    return float(cross_val_score(classifier, both.astype(np.float32), labels, cv=splits).mean())


def timed(call: Callable[[], Any]) -> tuple[Any, float, float]:
    """A call's result, its wall seconds and its CPU seconds."""
    wall, cpu = time.perf_counter(), time.process_time()
    result = jax.block_until_ready(call())
    return result, time.perf_counter() - wall, time.process_time() - cpu


def cases(name: str, folder: Path | None, count: int, draws: int) -> tuple[Any, Any]:
    """Observations and their reference draws: sbibm's, or with no folder the task's own."""
    if folder:
        data = np.load(folder / f"{name}.npz")
        return data["observations"], data["references"]
    task, key = tasks.ALL[name], jax.random.key(2021)
    observations = task.simulations(key, count)[1]
    return observations, [task.reference(key, x, draws) for x in observations]


def measure(row: str, observations: Any, references: Any, seed: int, folds: int) -> dict[str, Any]:
    method, budget, name = row.split("/")
    task, keys, size = (
        tasks.ALL[name],
        jax.random.split(jax.random.key(seed), 3),
        int(float(budget)),
    )
    n, quiet = len(references[0]), {"progress_bar": False}
    if method == "sequential":
        draws, seconds, flagged = [], [], 0
        for index, x in enumerate(observations):
            key, start = jax.random.fold_in(keys[1], index), time.process_time()
            fit = flowlib.fit_sequential(
                key, task.simulate, task.prior, x, num_simulations=size, **quiet
            )
            seconds.append(time.process_time() - start)
            draws.append(np.asarray(fit.flow.sample(keys[2], n)))
            flagged += bool(fit.problems)
        cpu = max(seconds)
    else:
        theta, x = task.simulations(keys[0], size)
        options = {"objective": method, "bounds": task.bounds, **quiet}
        fit, _, cpu = timed(lambda: flowlib.fit_posterior(keys[1], theta, x, **options))
        draws, flagged = np.asarray(fit.flow.sample(keys[2], n, observations, **quiet)), None
    scores = [c2st(*pair, folds) for pair in zip(references, draws, strict=True)]
    return {"row": row, "folds": folds, "c2st": scores, "cpu": cpu, "flagged": flagged}


def memory() -> str:
    """Peak memory of a process that trains the largest task briefly and makes a million draws."""
    key, task = jax.random.key(0), tasks.gaussian_linear
    theta, x = task.simulations(key, 10_000)
    flow = flowlib.fit_posterior(key, theta, x, num_steps=200).flow
    _, wall, _ = timed(lambda: flow.sample(key, 1_000_000, x[0]))
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
    return f"A million draws in {task.dim} dimensions: {wall:.0f} s, peak memory {peak:.2f} GB."


def print_table(results: list[dict[str, Any]]) -> None:
    lines = []
    for result in results:
        run, _, name = result["row"].rpartition("/")
        best = next((v[SBIBM.index(name)] for k, v in PUBLISHED.items() if run.endswith(k)), None)
        scores = result["c2st"]
        figures = np.mean(scores), max(scores), result["folds"], best, result["flagged"]
        lines.append([result["row"], len(scores), *figures, result["cpu"]])
    header = ["row", "observations", "mean C2ST", "worst", "folds", "best published", "flagged"]
    stored.print_table([*header, "most CPU s"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("rows", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folds", type=int, default=5, choices=range(1, 6))
    parser.add_argument("--observations", type=int, help="score only the first so many")
    parser.add_argument("--own", action="store_true")
    parser.add_argument("--smoke", action="store_true")
    arguments = parser.parse_args()
    if arguments.smoke:
        return print_table(
            [measure("sequential/1e2/two_moons", *cases(SBIBM[0], None, 1, 50), 0, 1)]
        )
    if arguments.folder is None or not (arguments.folder / "slcp.npz").is_file():
        parser.error("give the folder that holds sbibm's slcp.npz and the other tasks' files")
    starts = tuple(arguments.rows) or ("",)
    for start in starts:
        if not any(row.startswith(start) for row in [*ROWS, "memory"]):
            parser.error(f"no row starts with {start!r}; the rows are {', '.join(ROWS)}, memory")
    if "memory".startswith(starts):
        print(memory())  # first, while the process's peak is still its own
    label = f"simulation_{'own' if arguments.own else 'sbibm'}_{arguments.seed}_{{}}".format
    for row in (row for row in ROWS if row.startswith(starts)):
        found = cases(row.split("/")[2], None if arguments.own else arguments.folder, OWN, DRAWS)
        first = (each[: arguments.observations] for each in found)
        result = measure(row, *first, arguments.seed, arguments.folds)
        stored.write(label(row.replace("/", "_")), result, False)
    print_table([*filter(None, (stored.read(label(row.replace("/", "_")), False) for row in ROWS))])


if __name__ == "__main__":
    main()
