"""A `Result` as a tree that a file can hold. No code is in it."""

import dataclasses
from typing import Any

from flowlib.results.problems import Problem
from flowlib.results.result import Result, Sites
from flowlib.storage import identity
from flowlib.targets.base import Target

# With the classes of `Part` that they hold, these are the format of a saved result.
FIELDS = (
    "method", "flow", "unconstrained", "stats", "num_gradients", "sampler", "description", "seed",
    "notes", "log_evidence", "log_evidence_error", "stages", "copies",
)  # fmt: skip


def to_tree(result: Result) -> dict[str, Any]:
    tree = {name: getattr(result, name) for name in FIELDS}
    tree["findings"] = tuple(dataclasses.astuple(problem) for problem in result.findings)
    tree["folded"] = result.folded and to_tree(result.folded)
    # The one site of a plain target is the points themselves.
    is_plain = result.samples.get("x") is result.unconstrained
    tree["sites"] = None if is_plain else tuple(result.sites)
    return tree


def from_tree(tree: dict[str, Any], target: Target | None) -> Result:
    """The result, with a target that is already in its coordinates, or with none."""
    return Result(
        **{name: tree[name] for name in FIELDS},
        target=target,
        findings=tuple(Problem(*problem) for problem in tree["findings"]),
        folded=tree["folded"] and from_tree(tree["folded"], target),
        stored=Sites(*tree["sites"] or ({"x": tree["unconstrained"]}, {})),
    )


def signature(result: Result) -> dict[str, Any]:
    """How to know the result's target again, and how to put it in the same coordinates."""
    if result.target is None:
        return result.signature
    x, posterior = identity.probes(result.unconstrained), result.target.posterior
    return {
        "sites": identity.of_sites(result.target),
        "charts": {} if posterior is None else posterior.charts,
        "points": x,
        "densities": identity.densities(result.target, x),
    }


def matching(target: Target, signature: dict[str, Any]) -> Target:
    """The target in the coordinates of the signature's result, if it is that result's target."""
    if signature is None:
        raise ValueError(
            _refusal("the result was pickled before it was saved, which lost its model")
        )
    if identity.of_sites(target) != signature["sites"]:
        raise ValueError(_refusal("its sites or its observed data differ"))
    target = target.in_charts(signature["charts"])
    found = identity.densities(target, signature["points"])
    if not identity.agree(target, found, signature["densities"]):
        raise ValueError(_refusal("its density differs at the saved draws"))
    return target


def _refusal(reason: str) -> str:
    return (
        f"target is not the one that this result was drawn from: {reason}. Pass the same model "
        "with the same data; or, to sample this one, pass the result to infer as init."
    )
