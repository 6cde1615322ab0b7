"""Whether `infer` is right, honest about its errors, and affordable.

    python -m benchmarks.accuracy [--data FOLDER] [--seeds N] [--starved] [suite | model ...]

The suites are listed in `benchmarks/suites.py`. `--starved` allows a tenth of the usual budget,
and `--table` only prints what is stored.
"""

import argparse
import time
from pathlib import Path

import jax
import numpy as np

import flowlib
from benchmarks import stored, suites
from benchmarks.cases import Case
from flowlib.inference.config import Budget


def score(case: Case, seed: int, **options: int) -> dict:
    """One run against the truth."""
    start = time.process_time()
    result = flowlib.infer(
        jax.random.key(seed), case.model, case.args, progress_bar=False, **options
    )
    result.samples  # noqa: B018  (they are computed when first asked for)
    return {"cpu": time.process_time() - start} | judge(case, result)


def judge(case: Case, result: flowlib.Result) -> dict:
    """A result's errors and its problems."""
    draws = {name: np.concatenate(draws) for name, draws in result.samples.items()}
    figures = {
        "gradients": result.num_gradients,
        "error": case.judge(draws),
        "ess": result.min_ess,
        "problems": [problem.code for problem in result.problems],
    }
    if case.log_evidence is not None and result.log_evidence is not None:
        figures["off"] = result.log_evidence - case.log_evidence()
        figures["stated"] = result.log_evidence_error
    return figures | {"right": bool(figures["error"] < 1 and abs(figures.get("off", 0)) < 0.1)}


def print_accuracy(kept: dict[str, list[dict]]) -> None:
    def count(runs: list[dict], right: bool, flagged: bool) -> int:
        return sum(run["right"] == right and bool(run["problems"]) == flagged for run in runs)

    outcomes = [(True, False), (True, True), (False, True), (False, False)]
    stored.print_table(
        ["model", "right", "right, flagged", "wrong, flagged", "wrong, silent", "worst error",
         "least ESS", "worst log Z error", "most CPU s"],
        (
            [
                name, *(count(runs, *outcome) for outcome in outcomes),
                max(run["error"] for run in runs), min(run["ess"] for run in runs),
                max((abs(run["off"]) for run in runs if "off" in run), default=None),
                max(run["cpu"] for run in runs),
            ]
            for name, runs in kept.items()
        ),
    )  # fmt: skip
    ratios = [run["off"] / run["stated"] for runs in kept.values() for run in runs if "off" in run]
    if ratios:
        rms = np.sqrt(np.mean(np.square(ratios)))
        print(f"RMS of actual over stated error in log Z: {rms:.2f} ({len(ratios)} runs).")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["usual"], metavar="suite or model")
    parser.add_argument("--data", type=Path, help="the folder that holds posteriordb/")
    parser.add_argument("--seeds", type=int, default=5)
    for flag in ("starved", "smoke", "table"):
        parser.add_argument(f"--{flag}", action="store_true")
    options = parser.parse_args()
    names = [name for given in options.names for name in suites.SUITES.get(given, [given])]
    names = [name for name in names if options.data or options.table or not suites.needs_data(name)]
    names, seeds = (["crescent"], 1) if options.smoke else (names, options.seeds)
    budget = {"max_gradients": Budget.usual // 10} if options.starved else {}
    labels = {name: f"{'starved' if options.starved else 'accuracy'}_{name}" for name in names}
    for name in () if options.table else names:
        case = suites.load(name, options.data)
        runs = [score(case, seed, **budget) for seed in range(seeds)]
        stored.write(labels[name], runs, options.smoke)
    kept = {name: stored.read(labels[name], options.smoke) for name in names}
    print_accuracy({name: runs for name, runs in kept.items() if runs})


if __name__ == "__main__":
    main()
