"""The time to a right answer with 400 effective draws, beside NUTS, nutpie and nested samplers.

    python -m benchmarks.races [--data FOLDER] [--seeds N] [--only RACER] [--table] [model ...]

Each run is a whole process from cold, at default settings. One that falls short is run again with
more effort, and only that run is charged. A peer runs on later seeds only if on the first it was
close to the best. Runs are kept in benchmarks/results, and one that is there is not repeated,
unless `--only` names its racer. The peers come with `pip install ".[peers]"`.
"""

import argparse
import math
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import stored, suites
from benchmarks.suites import SUITES
from flowlib.results.statistics import convergence

LIMIT, PATIENCE = 300, 6  # a run is given up after these seconds, or these times `infer`'s
WANTED = 400
MOST_EFFORT = 4  # times the default, after which a run is not tried again
CLOSE = 1.5  # times the best peer's seconds
CHAINS = ("nuts", "nutpie_diagonal", "nutpie_low_rank")
NESTED = ("nautilus", "jaxns")
FIELDS = {
    **dict.fromkeys([*SUITES["applied"], "rows_100000", "rows_1000000"], CHAINS),
    **dict.fromkeys(SUITES["science"], NESTED),
}


def attempt(
    racer: str, name: str, data: Path | None, seed: int, effort: float, limit: float
) -> dict:
    """One cold run, judged."""
    case = suites.load(name, data)
    with tempfile.TemporaryDirectory() as folder:
        arguments = racer, name, data and str(data), seed, float(effort), f"{folder}/draws.npz"
        start = time.time()
        try:
            run = stored.in_process("benchmarks.racers", "run", *arguments, limit=limit)
        except subprocess.TimeoutExpired:
            return {"outcome": f"over {limit:.0f} s", "seconds": limit}
        except subprocess.CalledProcessError:
            return {"outcome": "failed", "seconds": limit}
        draws = dict(np.load(arguments[-1]))
    ess = run["ess"] or min(np.nanmin(convergence(x).ess_bulk, initial=1e9) for x in draws.values())
    error = case.judge({site: np.concatenate(x) for site, x in draws.items()})
    if FIELDS.get(name) == NESTED:
        error = max(error, abs((run["log_evidence"] or math.inf) - case.log_evidence()) / 0.1)
    outcome = "wrong" if not error < 1 else "too few draws" if ess < WANTED else "right"
    judged = {"ess": ess, "error": error, "outcome": outcome, "effort": effort}
    return run | judged | {"seconds": run["ready"] - start}


def race(racer: str, name: str, data: Path | None, seed: int, limit: float = LIMIT) -> dict:
    """The first attempt that is right, or else the last that there was time for."""
    run = attempt(racer, name, data, seed, 1, limit)
    while run["outcome"] in ("wrong", "too few draws"):
        factor = 2 if racer in NESTED or run["ess"] > WANTED else 1.3 * WANTED / run["ess"]
        # Warm-up is about half of a first run, and does not grow.
        if run["effort"] >= MOST_EFFORT or run["seconds"] * (1 + factor) / 2 > limit:
            break
        run = attempt(racer, name, data, seed, factor * run["effort"], limit)
    return run


def seconds(runs: list[dict]) -> float:
    """The median, where a run that is not right never finishes."""
    times = [run["seconds"] if run["outcome"] == "right" else math.inf for run in runs]
    return statistics.median(times) if times else math.inf


def runs_of(kept: dict, name: str, racer: str) -> list[dict]:
    return [run for label, run in kept.items() if label.startswith(f"{name}/{racer}/")]


def limit_for(kept: dict, name: str, racer: str) -> float:
    ours = seconds(runs_of(kept, name, "infer")[:1])
    return LIMIT if racer == "infer" else min(LIMIT, PATIENCE * ours)


def is_contender(kept: dict, name: str, racer: str) -> bool:
    first = {peer: seconds(runs_of(kept, name, peer)[:1]) for peer in FIELDS[name]}
    return racer == "infer" or first[racer] < CLOSE * min(first.values())


def print_field(kept: dict, peers: tuple[str, ...]) -> None:
    def cell(runs: list[dict]) -> str | None:
        if seconds(runs) == math.inf:
            return next((run["outcome"] for run in runs if run["outcome"] != "right"), None)
        work = statistics.median(run["gradients"] for run in runs if run["outcome"] == "right")
        return f"{seconds(runs):.0f} s, {work / 1000:,.0f}k"

    rows, gains = [], []
    for name in [name for name, field in FIELDS.items() if field == peers]:
        if own := runs_of(kept, name, "infer"):
            others = [runs_of(kept, name, peer) for peer in peers]
            best = min(map(seconds, others))
            limit = limit_for(kept, name, peers[0])
            gain = min(best, limit) / seconds(own)
            # Where no sampler finishes, there is nothing to compare.
            is_compared = all(others) and min(best, seconds(own)) < math.inf
            gains += [gain] * is_compared
            sound = sum(run["outcome"] == "right" and not run["problems"] for run in own)
            times = f"{'over ' * (best > limit)}{gain:.1f}" if is_compared else None
            rows.append([name, f"{sound}/{len(own)}", *map(cell, [own, *others]), times])
    stored.print_table(["model", "right, no problems", "infer", *peers, "times sooner"], rows)
    if gains:
        print(
            f"Geometric mean: at least {math.prod(gains) ** (1 / len(gains)):.1f} times sooner.\n"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="model", help=", ".join(FIELDS))
    parser.add_argument("--data", type=Path, help="the folder that holds posteriordb/")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", choices=["infer", *CHAINS, *NESTED])
    parser.add_argument("--table", action="store_true", help="print what is kept, and run nothing")
    parser.add_argument("--smoke", action="store_true")
    options = parser.parse_args()
    if options.smoke:
        return print(*(race(racer, "crescent", None, 0) for racer in ("infer", "nuts")), sep="\n")
    kept = stored.read("races", False) or {}
    for seed in range(0 if options.table else options.seeds):
        for name in options.names or FIELDS:
            for racer in [options.only] if options.only else ["infer", *FIELDS[name]]:
                label = f"{name}/{racer}/{seed}"
                is_due = options.only or label not in kept
                if is_due and (not seed or is_contender(kept, name, racer)):
                    run = race(racer, name, options.data, seed, limit_for(kept, name, racer))
                    kept = (stored.read("races", False) or {}) | {label: run}
                    stored.write("races", kept, False)
    print_field(kept, CHAINS)
    print_field(kept, NESTED)


if __name__ == "__main__":
    main()
