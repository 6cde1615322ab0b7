"""Reading a result of format 2, which held the inner classes of the samplers that wrote it.

Those classes are read as dicts of their fields, and what is still needed is taken from them. The
keys that are read here are format 2's, and those that are written are explained in docs/format.md.
This file uses nothing of the samplers, so it stays right however they change.
"""

from typing import Any

import numpy as np

from flowlib.flows import Chain

Tree = dict[str, Any]
"""What a file holds. Each key has a type of its own."""

# The classes that a file of format 2 can name, and that are to be read as dicts.
CLASSES = frozenset({
    "Adapted", "Chains", "Circle", "Conditional", "Cooled", "Description", "Exchange",
    "Exploration", "Explored", "Fitted", "HamiltonianChains", "Maximum", "Moves", "Pinned",
    "Proposal", "Reference", "Round", "Sampled", "Sampler", "Searched", "Symmetry", "Tuned",
    "Tuning",
})  # fmt: skip
# The settings of the Markov kernel that format 3 keeps.
MOVES = "jumps", "swaps", "tree_period", "max_leapfrogs", "heavy_share", "short_share"
# Words in the notes that are written afresh whenever more draws are made.
CHANGING_NOTES = "jumps were accepted", "evidence"
SIGNATURE_POINTS = 8  # draws by whose log densities a target is recognised


def to_format_3(tree: Tree) -> Tree:
    """The same result, as format 3 holds it."""
    converted = dict(tree)
    sampler = converted.pop("sampler")
    if tree["method"] == "infer":
        converted["chains"] = _chains_of_infer(sampler, tree["stages"], tree["notes"])
    else:
        converted["chains"] = _chains_of_nuts(sampler)

    description = dict(tree["description"])
    description["coordinate_periods"] = description.pop("turns")
    converted["description"] = description
    converted["signature"] = _signature(tree)
    return converted


def _chains_of_nuts(sampler: Tree) -> Tree:
    """The state from which the chains of `nuts` or `neutra` can be extended."""
    return {
        "positions": sampler["z"],
        "step_size": np.exp(sampler["tuning"]["log_step"]),
        "inverse_mass": sampler["tuning"]["inverse_mass"],
        "max_tree_depth": sampler["depth"],
        "moves": {name: sampler["moves"][name] for name in MOVES},
        "proposal_log_weights": sampler["proposed"],
    }


def _chains_of_infer(sampler: Tree, stages: Tree, notes: tuple[str, ...]) -> Tree:
    """The state from which the chains of `infer` can be extended."""
    search = sampler["found"]
    chains = sampler["chains"]
    tuned = chains["tuned"]
    has_particles = tuned["in_crowd"] and stages["adapt"]["rounds"]
    return {
        "positions": chains["x"],
        "step_size": tuned["step_size"],
        "thinning": chains["thinning"],
        "moves": {name: chains["moves"][name] for name in MOVES},
        "proposal": Chain([tuned["proposal"]["mixture"], tuned["proposal"]["outer"]]),
        "proposal_log_weights": chains["proposed"],
        "symmetry": search["symmetry"],
        "keeps_to_one_copy": tuned["confined"],
        "max_loop_iterations": search["max_turns"],
        "maxima": tuple(map(_maximum, search["maxima"])),
        "tempering_log_evidence": search["log_evidence"],
        "particles": tuned["x"] if has_particles else None,
        "noisy_log_mass": -np.inf,
        "notes": tuple(filter(_is_lasting, notes)),
    }


def _maximum(fields: Tree) -> Tree:
    return {"location": fields["x"], "scale_tril": fields["factor"], "log_mass": fields["log_mass"]}


def _is_lasting(note: str) -> bool:
    """Whether a note stays true when more draws are made."""
    return not any(words in note for words in CHANGING_NOTES)


def _signature(tree: Tree) -> Tree:
    """What is needed to recognise the result's target, and to restore its coordinates."""
    signature = tree["signature"]
    if signature is not None:
        unchanged = {name: signature[name] for name in ("sites", "points", "densities")}
        return unchanged | {"coordinates": _coordinates(signature["charts"])}

    # A result that had been pickled was saved with no signature. But it has the log density of
    # each draw, and `infer` kept its coordinates.
    draws = (tree["folded"] or tree)["unconstrained"]
    maps = tree["sampler"]["found"]["charts"] if tree["method"] == "infer" else None
    return {
        "sites": None,
        "points": draws[0, :SIGNATURE_POINTS],
        "densities": tree["stats"]["lp"][0, :SIGNATURE_POINTS],
        "coordinates": None if maps is None else _coordinates(maps),
    }


def _coordinates(reparameterisations: Tree) -> Tree:
    """Each site's reparameterisation, with the name of its kind added."""
    return {site: {"kind": _kind(fields), **fields} for site, fields in reparameterisations.items()}


def _kind(fields: Tree) -> str:
    """A reparameterisation's class is lost when it is read as a dict, but its fields tell it."""
    if "pull" in fields:
        return "conditional"
    if "period" in fields:
        return "circle"
    return "pinned"
