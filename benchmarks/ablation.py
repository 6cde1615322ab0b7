"""What each of `infer`'s mechanisms buys: every model is run again with each one turned off.

    python -m benchmarks.ablation [--data FOLDER] [--table] [suite | model | generated seed ...]

A mechanism is turned off only on the models where it came into play. The runs of one model share
their compilations, so each is charged what those cost the first.
"""

import argparse
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import flowlib
from benchmarks import accuracy, generated, grammar, stored, suites
from flowlib.inference.config import Config, Switches
from flowlib.inference.driver import solve
from flowlib.inference.run import Run
from flowlib.runtime import compiling, xla

MECHANISMS = [field.name for field in dataclasses.fields(Switches)]

Judge = Callable[[flowlib.Result], bool]


def in_play(result: flowlib.Result) -> dict[str, bool]:
    """Which mechanisms had any part in a run."""
    dim = result.target.dim
    is_large = dim > Config.search.most_dimensions
    symmetry = result.chains["symmetry"]
    is_curved = result.chains["proposal"].layers[0].components.bends is not None
    return {
        "screening_space": not is_large,
        "screening_lines": not is_large,
        "basin_hopping": result.stages["explore"]["search"]["has_several"],
        "search_in_many_dimensions": is_large,
        "angles": bool(result.description.periods),
        "exchanges": bool(symmetry["exchanges"]),
        "sign_flips": len(symmetry["pivots"]) > 0,
        "orders": is_curved,
        "thinning": result.chains["thinning"] > 1,
        "padding": True,
    }


def load(name: str, data: Path | None) -> tuple[flowlib.Target, Judge]:
    """The target of this name or seed, and what says whether a result on it is right."""
    if name.isdigit():
        own = grammar.generate(int(name))
        target = flowlib.Target.from_numpyro(own.model, (own.y,))
        return target, lambda result: not generated.judge(own, result)["outside"]
    case = suites.load(name, data)
    is_target = isinstance(case.model, flowlib.Target)
    target = case.model if is_target else flowlib.Target.from_numpyro(case.model, case.args)
    return target, lambda result: accuracy.judge(case, result)["right"]


def ablate(target: flowlib.Target, is_right: Judge, only: list[str]) -> dict[str, dict]:
    """The verdict and the CPU seconds with everything on, and without each mechanism."""

    def run(config: Config) -> tuple[flowlib.Result, dict]:
        start = time.process_time()
        result = solve(jax.random.key(0), target, Run(config))
        seconds = time.process_time() - start
        return result, {"cpu": seconds, "right": is_right(result), "clean": not result.problems}

    with _seconds_compiling() as compiling_seconds:
        result, whole = run(Config())
    rows = {"nothing": whole}
    for name in [name for name, did in in_play(result).items() if did and name in only]:
        if name == "padding":  # whose point is to compile less, so it starts from cold
            with mock.patch.dict(compiling._programs, clear=True):
                _, rows[name] = run(Config().without(name))
            continue
        _, rows[name] = run(Config().without(name))
        rows[name]["cpu"] += sum(compiling_seconds)
    return rows


@contextlib.contextmanager
def _seconds_compiling() -> Iterator[list[float]]:
    """Collects the CPU seconds of each compilation. On several cores these would overlap."""
    seconds = []
    compile_for = xla.compile_for

    def timed(*args: object) -> object:
        start = time.process_time()
        program = compile_for(*args)
        seconds.append(time.process_time() - start)
        return program

    with mock.patch.object(xla, "compile_for", timed):
        yield seconds


def print_summary(models: dict[str, dict[str, dict]]) -> None:
    def grade(run: dict) -> int:
        """From 0 for a silently wrong run to 3 for a right one with no problem."""
        return 2 + run["clean"] if run["right"] else 1 - run["clean"]

    rows = []
    for mechanism in MECHANISMS:
        pairs = {
            n: (own["nothing"], own[mechanism]) for n, own in models.items() if mechanism in own
        }
        if not pairs:
            continue
        ratios = [without["cpu"] / whole["cpu"] for whole, without in pairs.values()]
        worse = [name for name, (whole, without) in pairs.items() if grade(without) < grade(whole)]
        better = [name for name, (whole, without) in pairs.items() if grade(without) > grade(whole)]
        mean = float(np.exp(np.mean(np.log(ratios))))
        rows.append([mechanism, len(pairs), ", ".join(worse), ", ".join(better), mean, max(ratios)])
    header = ["without", "models", "worse verdict", "better verdict", "time, mean", "time, most"]
    stored.print_table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=suites.SMALL, metavar="suite, model or seed")
    parser.add_argument("--data", type=Path, help="the folder that holds posteriordb/")
    parser.add_argument("--only", nargs="+", default=MECHANISMS, metavar="MECHANISM")
    for flag in ("smoke", "table"):
        parser.add_argument(f"--{flag}", action="store_true")
    options = parser.parse_args()
    names = [name for given in options.names for name in suites.SUITES.get(given, [given])]
    names = [name for name in names if options.data or options.table or not suites.needs_data(name)]
    names, only = (["crescent"], ["screening_lines"]) if options.smoke else (names, options.only)

    for name in () if options.table else names:
        stored.write(f"ablation_{name}", ablate(*load(name, options.data), only), options.smoke)
    kept = {name: stored.read(f"ablation_{name}", options.smoke) for name in names}
    print_summary({name: rows for name, rows in kept.items() if rows})


if __name__ == "__main__":
    main()
