"""Whether `infer` is right, honest about its errors, and affordable.

    python -m benchmarks.accuracy [--data FOLDER] [--seeds N] [--hard | --starved] [model ...]
    python -m benchmarks.accuracy --cost [--data FOLDER] [model ...]

`--hard` runs the models built to defeat it, and `--starved` the usual ones with a sixteenth of the
particles and one fit. `--cost` times it beside NumPyro's default NUTS, each in a cold process.
"""

import argparse
import tempfile
from pathlib import Path

import jax
import numpy as np

import flowlib
from benchmarks import hard, models, posteriordb, stored
from benchmarks.cases import Case


def score(case: Case, seed: int, **options: int) -> dict:
    """One run against the truth."""
    result = flowlib.infer(
        jax.random.key(seed), case.model, case.args, progress_bar=False, **options
    )
    error = case.judge({name: np.concatenate(draws) for name, draws in result.samples.items()})
    figures = {"error": error, "ess": result.min_ess, "problems": [p.code for p in result.problems]}
    if case.log_evidence is not None:
        figures |= {
            "off": result.log_evidence - case.log_evidence(),
            "stated": result.log_evidence_error,
        }
    return figures | {"right": bool(error < 1 and abs(figures.get("off", 0)) < 0.1)}


def print_accuracy(kept: dict[str, list[dict]]) -> None:
    def count(runs: list[dict], right: bool, flagged: bool) -> int:
        return sum(run["right"] == right and bool(run["problems"]) == flagged for run in runs)

    outcomes = [(True, False), (True, True), (False, True), (False, False)]
    stored.print_table(
        ["model", "right", "right, flagged", "wrong, flagged", "wrong, silent", "worst error",
         "least ESS", "worst log Z error"],
        (
            [
                name, *(count(runs, *outcome) for outcome in outcomes),
                max(run["error"] for run in runs), min(run["ess"] for run in runs),
                max((abs(run["off"]) for run in runs if "off" in run), default=None),
            ]
            for name, runs in kept.items()
        ),
    )  # fmt: skip
    ratios = [run["off"] / run["stated"] for runs in kept.values() for run in runs if "off" in run]
    if ratios:
        rms = np.sqrt(np.mean(np.square(ratios)))
        print(f"RMS of actual over stated error in log Z: {rms:.2f} ({len(ratios)} runs).")


def cost(name: str, data: Path | None) -> list:
    """Seconds for each sampler, from after its imports to its draws, and infer's peak memory."""
    found = []
    for sampler in ("infer", "nuts"):
        with tempfile.TemporaryDirectory() as folder:
            where = str(data) if data else None
            arguments = sampler, "default", name, where, 0, f"{folder}/draws", False
            found.append(stored.in_process("benchmarks.contenders", "run", *arguments))
    own, peer = (run["ready"][0] - run["begun"] for run in found)
    return [name, own, peer, own / peer, found[0]["gigabytes"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="model")
    parser.add_argument("--data", type=Path, help="the folder that holds posteriordb/")
    parser.add_argument("--seeds", type=int, default=5)
    for flag in ("hard", "starved", "cost", "smoke", "table"):
        parser.add_argument(f"--{flag}", action="store_true")
    options = parser.parse_args()
    usual = [*models.BUILT, *(posteriordb.MODELS if options.data else ())]
    names = options.names or (
        ["crescent"] if options.smoke else hard.CASES if options.hard else usual
    )
    kind = next((flag for flag in ("hard", "starved", "cost") if getattr(options, flag)), "usual")
    budget = {"num_particles": 32, "max_rounds": 1} if options.starved else {}
    kept = stored.read(f"accuracy_{kind}", options.smoke) or {}
    for name in () if options.table else names:
        if options.cost:
            kept[name] = cost(name, options.data)
        else:
            case = hard.CASES[name]() if name in hard.CASES else suites.load(name, options.data)
            seeds = range(1 if options.smoke else options.seeds)
            kept[name] = [score(case, seed, **budget) for seed in seeds]
        stored.write(f"accuracy_{kind}", kept, options.smoke)
    if options.cost:
        return stored.print_table(
            ["model", "infer s", "NUTS s", "ratio", "infer GB"], kept.values()
        )
    print_accuracy(kept)


if __name__ == "__main__":
    main()
