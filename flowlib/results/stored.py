"""A `Result` as plain data: arrays, flows, numbers and text. `docs/format.md` lists the entries."""

import dataclasses
from typing import Any

from flowlib.results.problems import Problem
from flowlib.results.result import Result
from flowlib.targets.posterior import Description, Sites

Tree = dict[str, Any]
"""What a file holds. Each key has a type of its own."""

# The fields of a result that a file holds just as they are.
FIELDS = (
    "method", "flow", "unconstrained", "stats", "num_gradients", "chains", "seed", "notes",
    "log_evidence", "log_evidence_error", "stages", "copies",
)  # fmt: skip


def to_tree(result: Result) -> Tree:
    """All of a result but its target and its signature."""
    tree = {name: getattr(result, name) for name in FIELDS}
    tree["description"] = result.description._asdict()
    tree["findings"] = tuple(dataclasses.astuple(problem) for problem in result.findings)
    # Folded draws share all else with the result itself, so only they and their sites are kept.
    tree["folded"] = None if result.folded is None else _draws_of(result.folded)
    return tree | _draws_of(result)


def from_tree(tree: Tree) -> Result:
    """The result again, with no target."""
    result = Result(
        **{name: tree[name] for name in FIELDS},
        target=None,
        description=Description(**tree["description"]),
        findings=tuple(Problem(*problem) for problem in tree["findings"]),
        stored=_sites_of(tree),
        signature=tree.get("signature"),
    )

    chains_and_draws = result.unconstrained.shape[:2]
    for array in [*result.samples.values(), *result.stats.values()]:
        if array.shape[:2] != chains_and_draws:
            raise ValueError("its arrays do not fit together")

    if tree["folded"] is None:
        return result
    folded = result.refolded(tree["folded"]["unconstrained"], _sites_of(tree["folded"]))
    return dataclasses.replace(result, folded=folded)


def _draws_of(result: Result) -> Tree:
    # The one site of a plain target is the points themselves, which are not written twice.
    is_plain = result.samples.get("x") is result.unconstrained
    return {
        "unconstrained": result.unconstrained,
        "sites": None if is_plain else tuple(result.sites),
    }


def _sites_of(tree: Tree) -> Sites:
    if not tree["sites"]:
        return Sites(values={"x": tree["unconstrained"]}, rounded={})
    return Sites(*tree["sites"])
