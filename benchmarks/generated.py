"""Whether `infer` is right on models that nobody has looked at.

    python -m benchmarks.generated [--first SEED] [--count N] [--table]

Each model of `benchmarks.grammar` comes with one exact draw of its posterior, the truth. If the
sampler is right, the truth's rank among its draws is uniform over models (Talts et al. 2018,
arXiv:1804.06788), for each entry and for the log density (Modrák et al. 2023, arXiv:2211.02383).
Seeds under 10,000 are for development. Report figures from higher ones that have not been used.
"""

import argparse
import collections
import time

import jax
import numpy as np
from numpyro.infer.util import log_density
from scipy import stats

import flowlib
from benchmarks import stored
from benchmarks.grammar import Generated, generate

# The truth is *well outside* the draws if it is past the furthest of them by this much:
DEVIATIONS_OUTSIDE = 2.0  # in some entry,
NATS_OUTSIDE = 5.0  # or in the log density.


def score(seed: int) -> dict:
    """One run on the model of this seed."""
    generated = generate(seed)
    figures = {"seed": seed, "model": generated.description}
    start = time.process_time()
    try:
        result = flowlib.infer(
            jax.random.key(seed), generated.model, (generated.y,), progress_bar=False
        )
    except Exception as error:
        return figures | {"raised": f"{type(error).__name__}: {error}"}
    figures["cpu"] = time.process_time() - start
    return figures | judge(generated, result)


def judge(generated: Generated, result: flowlib.Result) -> dict:
    """Where the truth lies among a result's draws."""
    num_chains, num_draws = result.unconstrained.shape[:2]
    sites = {
        name: np.concatenate([value[None], *result.samples[name]])
        for name, value in generated.truth.items()
    }
    with jax.enable_x64(True):
        sites["log density"] = np.asarray(
            jax.lax.map(lambda own: log_density(generated.model, (generated.y,), {}, own)[0], sites)
        )
    columns = np.hstack([values.reshape(len(values), -1) for values in sites.values()])
    truth, draws = columns[:1], columns[1:]

    # One entry of each site, since the ranks of a site's entries are far from independent.
    rng = np.random.default_rng(0)
    ranks = {}
    for name, values in sites.items():
        entry = rng.choice(values.reshape(len(values), -1), axis=1)
        ranks[name] = np.mean(entry[1:] < entry[0])

    # What chance alone would do: each draw of one chain stands in for the truth among the others.
    chance = np.mean(_is_well_outside(draws[:num_draws], draws[num_draws:]))
    return {
        "dim": result.unconstrained.shape[2],
        "gradients": result.num_gradients,
        "problems": [problem.code for problem in result.problems],
        "ranks": ranks,
        "outside": bool(_is_well_outside(truth, draws)[0]),
        "chance": chance * (num_chains - 1) / num_chains,
    }


def _is_well_outside(points: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """For each point. The last column is the log density."""
    margins = np.append(DEVIATIONS_OUTSIDE * draws[:, :-1].std(0), NATS_OUTSIDE)
    is_inside = (points >= draws.min(0) - margins) & (points <= draws.max(0) + margins)
    return ~is_inside.all(1)


def print_summary(runs: list[dict]) -> None:
    finished = [run for run in runs if "raised" not in run]
    clean = [run for run in finished if not run["problems"]]
    ranks = collections.defaultdict(list)
    for run in clean:
        for name, rank in run["ranks"].items():
            ranks[name].append(rank)
    uniform = {name: stats.kstest(own, "uniform").pvalue for name, own in ranks.items()}
    of_density = uniform.pop("log density", None)
    seconds = [run["cpu"] for run in finished]

    figures = {
        "models": len(runs),
        "raised": len(runs) - len(finished),
        "flagged": len(finished) - len(clean),
        "silent misses": sum(run["outside"] for run in clean),
        "expected by chance": float(sum(run["chance"] for run in clean)),
        "ranks uniform, p: log density": of_density,
        # With Bonferroni's correction for having taken the least.
        "worst site": min(1.0, len(uniform) * min(uniform.values(), default=1)),
        "median CPU s": float(np.median(seconds)),
        "most CPU s": max(seconds),
    }
    stored.print_table(list(figures), [list(figures.values())])

    def fault(run: dict) -> str:
        if "raised" in run:
            return run["raised"][:120]
        return ", ".join(run["problems"] + ["truth outside"] * run["outside"])

    rows = [[run["seed"], run["model"], run.get("cpu"), fault(run)] for run in runs if fault(run)]
    stored.print_table(["seed", "model", "CPU s", "what went wrong"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--count", type=int, default=200)
    for flag in ("smoke", "table"):
        parser.add_argument(f"--{flag}", action="store_true")
    options = parser.parse_args()

    # The smoke run has a model of three parameters.
    seeds = [9] if options.smoke else range(options.first, options.first + options.count)
    for seed in () if options.table else seeds:
        stored.write(f"generated_{seed}", score(seed), options.smoke)
    runs = [stored.read(f"generated_{seed}", options.smoke) for seed in seeds]
    print_summary([run for run in runs if run is not None])


if __name__ == "__main__":
    main()
