"""The lessons' fits beside those of the textbook recipes. `benchmarks.pages` has their times.

    python -m benchmarks.notebooks [--smoke] [--table] [row ...]

The tables hold every stored row, with those of `benchmarks.textbook`.
"""

import argparse
import math
import runpy
import statistics
import time
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from benchmarks import stored

NOTEBOOKS = ("checkerboard", "neutra", "variational", "crescent")
ROWS = (*NOTEBOOKS, "matching", "neutra_matching")
RECIPES = ("matching", "neutra_matching", "bnaf", "crescent", "iaf", "neutra_iaf")
# The textbook fits its guides at s = 40, and at three depths.
AS_IN_THE_TEXTBOOK = {
    "sharpness": 40, "seed": 0, "iaf_depths": [4, 8, 16], "iaf_steps": 3000, "iaf_rate": 0.01,
}  # fmt: skip


def notebook(name: str) -> dict[str, Any]:
    """Run a notebook, and read the quality of its fits from its own variables."""
    controls = AS_IN_THE_TEXTBOOK if name == "variational" else {}
    app = runpy.run_path(str(stored.ROOT / "notebooks" / f"{name}.py"))["app"]
    _, found = app.run(defs={k: SimpleNamespace(value=v) for k, v in controls.items()})
    if name == "checkerboard":
        return found["score"]._asdict()
    if name == "neutra":
        return found["right_score"]._asdict() | {"ess": found["right"].min_ess}
    if name == "crescent":
        return {"kl": {found["names"][setting]: list(kl) for setting, kl in found["kls"].items()}}

    def judged(runs: Any) -> list[dict[str, Any]]:
        board, sharpness = found["scores"].board, found["sharpness"].value
        return [board(run.draws, sharpness)._asdict() | {"kl": run.loss} for run in runs]

    return {
        "bnaf": judged(found["annealed"]),
        "iaf": judged(run for runs in found["iafs"].values() for run in runs),
        "neutra_iaf": found["iaf_score"]._asdict(),
    }


def matching(seed: int, smoke: bool) -> dict[str, Any]:
    """`fit_flow_matching` with its defaults on the hard board, and 40,000 draws from it."""
    from flowlib import scores

    _, flow, key = _matched(None, seed, smoke)
    return scores.board(flow.sample(key, 100 if smoke else 40_000), None, bins=16)._asdict()


def neutra_matching(seed: int, smoke: bool) -> dict[str, Any]:
    """`neutra` through such a flow at s = 20, for 100,000 draws or 60 s."""
    began = time.perf_counter()
    import jax

    import flowlib
    from flowlib import scores

    board, flow, key = _matched(20.0, seed, smoke)
    fitted, size = time.perf_counter(), 20 if smoke else 200
    options = {"num_warmup": 10, "max_tree_depth": 3} if smoke else {}
    result = flowlib.neutra(key, board, flow, num_samples=size, progress_bar=False, **options)
    sampling, reached = time.perf_counter(), None
    while not smoke and time.perf_counter() - sampling < 60:
        if reached is None and result.min_ess >= 400:
            reached = time.perf_counter() - began
        if (have := result.unconstrained.shape[1]) >= 25_000:
            break
        result = result.extend(jax.random.fold_in(key, have), size, progress_bar=False)
    score = scores.board(result.samples["x"], 20.0)
    right = abs(score.mass - score.exact_mass) < 4 * score.mass_error and score.cells_found == 8
    return {"ess": result.min_ess * right, "seconds": time.perf_counter() - fitted, "400": reached}


def _matched(sharpness: float | None, seed: int, smoke: bool) -> tuple[Any, Any, Any]:
    import jax

    import flowlib

    keys, board = jax.random.split(jax.random.key(seed), 3), flowlib.targets.checkerboard(sharpness)
    options = {"num_steps": 20, "hidden": (8,)} if smoke else {}
    draws = board.sample(keys[0], 100_000)
    fit = flowlib.fit_flow_matching(keys[1], draws, progress_bar=False, **options)
    return board, fit.flow, keys[2]


def store(row: str, smoke: bool) -> None:
    here = "benchmarks.notebooks"
    figures: Any
    if row in ("matching", "neutra_matching"):
        figures = [stored.in_process(here, row, seed, smoke) for seed in range(1 if smoke else 3)]
    else:
        figures = stored.in_process(here, "notebook", row, TQDM_DISABLE="1")
    stored.write(f"notebooks_{row}", figures, smoke)


def read(smoke: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    ours = {row: stored.read(f"notebooks_{row}", smoke) for row in ROWS}
    return ours, {row: stored.read(f"textbook_{row}", smoke) for row in RECIPES}


def goals(smoke: bool) -> Iterator[tuple[str, str, float, float, float, float]]:
    """Lines for the first table of `benchmarks.peers`."""
    ours, theirs = read(smoke)
    fit, run = theirs["matching"], theirs["neutra_matching"]
    if (seeds := ours["neutra_matching"]) and run:
        own = statistics.mean(seed["ess"] / seed["seconds"] for seed in seeds)
        peer = run["ess"] / run["seconds"]
        yield "`neutra` through flow matching: ESS/s", "textbook", own, peer, own / peer, 300
    if (seeds := ours["matching"]) and fit:
        good = _median(seeds, "mass") >= 0.97 and _median(seeds, "total_variation") < 0.06
        own, peer = _median(seeds, "process"), fit["process"]
        yield "`fit_flow_matching`, to 97%: s", "textbook", own, peer, good * peer / own, 5
    if times := stored.read("pages_textbook", smoke):
        own, peer = times["lessons"], times["recipes"]
        yield "the lessons that cover its recipes, cold: s", "textbook", own, peer, peer / own, 4


def print_times(ours: dict[str, Any]) -> None:
    if seeds := ours["neutra_matching"]:
        seconds = statistics.median(seed["400"] or math.inf for seed in seeds)
        print(f"With its fit, `neutra` reaches 400 effective draws in {seconds:.0f} s.\n")


def print_quality(ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    """Each line compares like with like. Where there are several fits, it gives their median."""
    lines = []

    def compare(what: str, mine: Any, other: Any, *names: str) -> None:
        for name in names if mine else ():
            lines.append([what, name.replace("_", " "), _median(mine, name), _median(other, name)])

    board, soft, sharp, crescent = map(ours.get, NOTEBOOKS)
    shape, fitted = ("cells_found", "total_variation"), ("mass", "total_variation")
    compare("flow matching, in the notebook", board, theirs["matching"], *fitted)
    compare("`fit_flow_matching`", ours["matching"], theirs["matching"], *fitted)
    through = soft, theirs["neutra_matching"]
    compare("its NeuTra, s = 20 (exact mass 0.869)", *through, *fitted, "ess")
    compare("annealed BNAF, s = 40", _get(sharp, "bnaf"), theirs["bnaf"], *shape, "kl")
    compare("IAF, s = 40", _get(sharp, "iaf"), _get(theirs["iaf"], "fits"), *shape, "kl")
    compare("its NeuTra", _get(sharp, "neutra_iaf"), theirs["neutra_iaf"], *shape)
    for name, kls in (_get(crescent, "kl") or {}).items():
        other = _get(_get(theirs["crescent"], "fits"), name)
        compare(f"crescent, {name}", [{"kl": kl} for kl in kls], other, "kl")
    stored.print_table(["fit", "score", "flowlib", "textbook"], lines)


def _get(figures: Any, name: str) -> Any:
    return figures.get(name) if figures else None


def _median(fits: Any, name: str) -> Any:
    if not fits:
        return None
    return statistics.median(fit[name] for fit in fits) if isinstance(fits, list) else fits[name]


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the notebooks and store each row.")
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; by default all")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes; by default one row")
    parser.add_argument("--table", action="store_true", help="only print what is stored")
    given = parser.parse_args()
    if unknown := set(given.rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()}")
    for row in () if given.table else given.rows or (["matching"] if given.smoke else ROWS):
        store(row, given.smoke)
    ours, theirs = read(given.smoke)
    print_times(ours)
    print_quality(ours, theirs)


if __name__ == "__main__":
    main()
