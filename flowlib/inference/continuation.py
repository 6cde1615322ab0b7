"""What a result of `infer` keeps in order to draw more, as plain data.

It is part of the file format, which `docs/format.md` describes. The classes on the other side of
these functions are not, and can change freely.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from flowlib.fitting.regression.proposal import Proposal
from flowlib.flows.parts import Part
from flowlib.inference.diagnosis import Landmarks
from flowlib.inference.kernel import Moves
from flowlib.inference.sampling import Chains
from flowlib.inference.search.maxima import Maximum
from flowlib.inference.symmetry import Exchange, Symmetry
from flowlib.results.result import PlainData, Result


class Continuation(NamedTuple):
    """All that is needed to go on, but for the model."""

    chains: Chains
    max_iterations: int
    """The limit on the iterations of any loop in the density."""
    landmarks: Landmarks
    notes: tuple[str, ...]
    """On the search and the fit, which more draws do not change."""

    def to_plain(self) -> PlainData:
        chains, landmarks = self.chains, self.landmarks
        return {
            "positions": chains.x,
            "step_size": chains.step_size,
            "thinning": chains.thinning,
            "moves": chains.moves.to_plain(),
            "proposal": chains.proposal.flow,
            "proposal_log_weights": chains.proposed,
            "symmetry": as_plain(chains.symmetry),
            "keeps_to_one_copy": chains.keeps_to_one_copy,
            "max_loop_iterations": self.max_iterations,
            "maxima": tuple(
                {"location": own.x, "scale_tril": own.factor, "log_mass": own.log_mass}
                for own in landmarks.maxima
            ),
            "tempering_log_evidence": landmarks.log_evidence,
            "particles": landmarks.particles,
            "noisy_log_mass": landmarks.noisy_log_mass,
            "notes": self.notes,
        }

    @staticmethod
    def of(result: Result) -> "Continuation":
        """The inverse of `to_plain`, for the data that a result holds."""
        kept = result.chains
        chains = Chains(
            proposal=Proposal(*kept["proposal"].layers),
            step_size=kept["step_size"],
            symmetry=symmetry_of(result),
            keeps_to_one_copy=kept["keeps_to_one_copy"],
            moves=Moves(**kept["moves"]),
            x=kept["positions"],
            thinning=kept["thinning"],
            proposed=kept["proposal_log_weights"],
        )
        no_draws = chains.x[:0]
        maxima = tuple(
            Maximum(own["location"], np.nan, own["scale_tril"], no_draws, own["log_mass"], np.nan)
            for own in kept["maxima"]
        )
        landmarks = Landmarks(
            maxima, kept["tempering_log_evidence"], kept["particles"], kept["noisy_log_mass"]
        )
        return Continuation(chains, kept["max_loop_iterations"], landmarks, kept["notes"])


def symmetry_of(result: Result) -> Symmetry:
    """The symmetries that `infer` found."""
    kept = result.chains["symmetry"]
    exchanges = tuple(Exchange(**fields) for fields in kept["exchanges"])
    return Symmetry(exchanges, kept["flips"], kept["pivots"])


def as_plain(record: object) -> object:
    """A record with each part, at any depth, replaced by a dict of its fields."""
    if isinstance(record, Part):
        return {own.name: as_plain(getattr(record, own.name)) for own in dataclasses.fields(record)}
    return tuple(map(as_plain, record)) if isinstance(record, tuple) else record
