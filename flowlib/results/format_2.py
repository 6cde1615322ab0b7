"""Reading a result of format 2, which held the inner classes of the samplers that wrote it.

Those classes are read as dicts of their fields, and what is still needed is taken from them. This
file describes a format that is closed: it uses nothing of today's samplers, so it stays right
however they change.
"""

from typing import Any

import numpy as np

from flowlib.flows import Chain

Tree = dict[str, Any]

CLASSES = frozenset({
    "Adapted", "Chains", "Circle", "Conditional", "Cooled", "Description", "Exchange",
    "Exploration", "Explored", "Fitted", "HamiltonianChains", "Maximum", "Moves", "Pinned",
    "Proposal", "Reference", "Round", "Sampled", "Sampler", "Searched", "Symmetry", "Tuned",
    "Tuning",
})  # fmt: skip
MOVES = "jumps", "swaps", "tree_period", "max_leapfrogs", "heavy_share", "short_share"
# Words in the notes that are written afresh whenever more draws are made.
CHANGING_NOTES = "jumps were accepted", "evidence"
SIGNATURE_POINTS = 8


def to_format_3(tree: Tree) -> Tree:
    """The same result, as format 3 holds it."""
    new = dict(tree)
    sampler = new.pop("sampler")
    if tree["method"] == "infer":
        new["chains"] = _of_infer(sampler, tree["stages"], tree["notes"])
    else:
        new["chains"] = _of_nuts(sampler)
    new["description"] = description = dict(tree["description"])
    description["coordinate_periods"] = description.pop("turns")
    new["signature"] = _signature(tree)
    return new


def _of_nuts(sampler: Tree) -> Tree:
    return {
        "positions": sampler["z"],
        "step_size": np.exp(sampler["tuning"]["log_step"]),
        "inverse_mass": sampler["tuning"]["inverse_mass"],
        "max_tree_depth": sampler["depth"],
        "moves": {name: sampler["moves"][name] for name in MOVES},
        "proposal_log_weights": sampler["proposed"],
    }


def _of_infer(sampler: Tree, stages: Tree, notes: tuple[str, ...]) -> Tree:
    found, chains = sampler["found"], sampler["chains"]
    tuned = chains["tuned"]
    return {
        "positions": chains["x"],
        "step_size": tuned["step_size"],
        "thinning": chains["thinning"],
        "moves": {name: chains["moves"][name] for name in MOVES},
        "proposal": Chain([tuned["proposal"]["mixture"], tuned["proposal"]["outer"]]),
        "proposal_log_weights": chains["proposed"],
        "symmetry": found["symmetry"],
        "keeps_to_one_copy": tuned["confined"],
        "max_loop_iterations": found["max_turns"],
        "maxima": tuple(
            {"location": own["x"], "scale_tril": own["factor"], "log_mass": own["log_mass"]}
            for own in found["maxima"]
        ),
        "tempering_log_evidence": found["log_evidence"],
        "particles": tuned["x"] if tuned["in_crowd"] and stages["adapt"]["rounds"] else None,
        "notes": tuple(note for note in notes if not any(w in note for w in CHANGING_NOTES)),
    }


def _signature(tree: Tree) -> Tree:
    if (old := tree["signature"]) is not None:
        found = {name: old[name] for name in ("sites", "points", "densities")}
        return found | {"coordinates": _coordinates(old["charts"])}
    # A result that had been pickled was saved with no signature. But it has the log density of
    # each draw, and `infer` kept its coordinates.
    draws = (tree["folded"] or tree)["unconstrained"]
    charts = tree["sampler"]["found"]["charts"] if tree["method"] == "infer" else None
    return {
        "sites": None,
        "points": draws[0, :SIGNATURE_POINTS],
        "densities": tree["stats"]["lp"][0, :SIGNATURE_POINTS],
        "coordinates": None if charts is None else _coordinates(charts),
    }


def _coordinates(charts: Tree) -> Tree:
    def kind(fields: Tree) -> str:
        return "conditional" if "pull" in fields else "circle" if "period" in fields else "pinned"

    return {site: {"kind": kind(fields), **fields} for site, fields in charts.items()}
