"""flowlib against its peers and the textbook recipes, in whole processes from cold.

    python -m benchmarks.peers [--data FOLDER] [--seeds N] [--tune] [--table] [--smoke] [row ...]

A row is a model's name, `fit_board`, `fit_funnel` or `recipes`. Runs are kept in
benchmarks/results, and one that is there already is not repeated. `--tune` tries each of a peer's
settings on the rows. The peers come with `pip install ".[peers]"`.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import densities, notebooks, standings, stored, suites, textbook
from benchmarks.cases import Case, Draws
from benchmarks.contenders import SETTINGS
from benchmarks.standings import EASY, RIVALS
from flowlib.results.statistics import convergence

LIMIT = 300  # seconds before a run is given up
LENGTHS = (100, 300, 600, 1200, 2500, 5000)  # of flowlib's training, tried in turn


def sample(
    sampler: str, model: str, seed: int, data: Path | None, long: bool, setting: str = ""
) -> dict:
    """One run's effective draws a second, and its seconds to 400 effective draws."""
    case, setting = suites.load(model, data), setting or next(iter(SETTINGS[sampler]))
    with tempfile.TemporaryDirectory() as folder:
        file, start = f"{folder}/draws", time.time()
        arguments = sampler, setting, model, str(data) if data else None, seed, file, long
        try:
            done = stored.in_process("benchmarks.contenders", "run", *arguments, limit=LIMIT)
        except subprocess.TimeoutExpired:
            return {"rate": 0.0, "to_400": None, "outcome": f"over {LIMIT} s"}
        stages = [dict(np.load(f"{file}{index}.npz")) for index in range(len(done["ready"]))]
    if not stages:
        return {"rate": 0.0, "to_400": None, "outcome": "still tuning"}
    seconds = [clock - start for clock in done["ready"]]
    ess, right = zip(*(_judge(case, draws) for draws in stages), strict=True)
    to_400 = None
    if right[0] and ess[0] >= 400:
        to_400 = seconds[0]
    elif right[-1] and ess[-1] >= 400:
        to_400 = float(np.interp(400, ess, seconds))
    return {
        "rate": right[-1] * ess[-1] / seconds[-1],
        "to_400": to_400,
        "outcome": "right" if right[-1] else "wrong",
        "ess": ess,
        "seconds": seconds,
        "started": done["begun"] - start,
        "gigabytes": done["gigabytes"],
    }


def _judge(case: Case, draws: Draws) -> tuple[float, bool]:
    """The least effective sample size of any entry, and whether the draws are right."""
    if not draws:
        return 0.0, False
    ess = min(np.nanmin(convergence(value).ess_bulk) for value in draws.values())
    return ess, case.judge({name: np.concatenate(value) for name, value in draws.items()}) < 1


def peer_fit(row: str, seed: int, setting: str = "") -> dict:
    setting = setting or next(iter(densities.SETTINGS[row]))
    return stored.in_process("benchmarks.densities", "flowjax", row, seed, setting)


def own_fit(row: str, seed: int, gap: float) -> dict:
    """The shortest training that comes within `gap` of the truth, or else the longest."""
    for steps in LENGTHS:
        found = stored.in_process("benchmarks.densities", "own", row, seed, steps)
        if found["gap"] <= gap:
            break
    return found | {"steps": steps}


def run_missing(rows: list[str], seeds: int, data: Path | None) -> None:
    kept = stored.read("peers", False) or {}
    for seed in range(seeds):
        for row in [row for row in rows if row != "recipes"]:
            for who in [*RIVALS[row], "infer"] if row in RIVALS else ["flowjax", "flowlib"]:
                if (name := f"{row}/{who}/{seed}") in kept:
                    continue
                if who == "flowlib":
                    kept[name] = own_fit(row, seed, kept[f"{row}/flowjax/{seed}"]["gap"])
                elif who == "flowjax":
                    kept[name] = peer_fit(row, seed)
                else:
                    kept[name] = sample(who, row, seed, data, row not in EASY)
                stored.write("peers", kept, False)
    for module, name in [(textbook, "textbook"), (notebooks, "notebooks")] * ("recipes" in rows):
        for row in module.ROWS:
            if stored.read(f"{name}_{row}", False) is None:
                module.store(row, False)


def tune(rows: list[str], data: Path | None) -> None:
    for row in rows:
        for setting in densities.SETTINGS.get(row, ()):
            print(row, "flowjax", setting, peer_fit(row, 0, setting))
        for peer in RIVALS.get(row, ()):
            for setting in SETTINGS[peer]:
                print(row, peer, setting, sample(peer, row, 0, data, row not in EASY, setting))


def main() -> None:
    every = [*RIVALS, *densities.TARGETS, "recipes"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="row", help=", ".join(every))
    parser.add_argument("--data", type=Path, help="the folder that holds posteriordb/")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--table", action="store_true", help="print what is kept, and run nothing")
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--smoke", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(every):
        parser.error(f"there is no row {unknown.pop()}")
    if options.smoke:
        return standings.print_samplers(
            {
                f"crescent/{who}/0": sample(who, "crescent", 0, None, False)
                for who in ("infer", "nuts")
            }
        )
    if options.tune:
        return tune(options.rows or every, options.data)
    if not options.table:
        run_missing(options.rows or every, options.seeds, options.data)
    standings.print_all(stored.read("peers", False) or {})


if __name__ == "__main__":
    main()
