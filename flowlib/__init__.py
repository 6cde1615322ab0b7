"""Normalizing flows that sample NumPyro models with funnels, ridges and several modes."""

from typing import TYPE_CHECKING

from flowlib.runtime import lazy

if TYPE_CHECKING:
    from flowlib import flows, targets
    from flowlib.fitting.likelihood import fit_max_likelihood
    from flowlib.fitting.loop import Fit, TrainingDiverged
    from flowlib.fitting.matching import fit_flow_matching
    from flowlib.fitting.variational import fit_variational
    from flowlib.inference.driver import infer
    from flowlib.models.errors import ModelError
    from flowlib.models.guide import AutoFlow
    from flowlib.models.prior import prior_predictive
    from flowlib.models.sites import model_lock
    from flowlib.results.problems import Problem
    from flowlib.results.result import Result
    from flowlib.sampling.hamiltonian import neutra, nuts
    from flowlib.sampling.importance import importance_sample
    from flowlib.saving import load, save
    from flowlib.simulation import calibrate, fit_posterior, fit_sequential
    from flowlib.storage.format import FileFormatError
    from flowlib.targets import Target, pullback

__all__ = [
    "AutoFlow",
    "FileFormatError",
    "Fit",
    "ModelError",
    "Problem",
    "Result",
    "Target",
    "TrainingDiverged",
    "calibrate",
    "fit_flow_matching",
    "fit_max_likelihood",
    "fit_posterior",
    "fit_sequential",
    "fit_variational",
    "flows",
    "importance_sample",
    "infer",
    "load",
    "model_lock",
    "neutra",
    "nuts",
    "prior_predictive",
    "pullback",
    "save",
    "targets",
]

_HOMES = {
    "models.guide": ["AutoFlow"],
    "fitting.likelihood": ["fit_max_likelihood"],
    "fitting.loop": ["Fit", "TrainingDiverged"],
    "fitting.matching": ["fit_flow_matching"],
    "fitting.variational": ["fit_variational"],
    "inference.driver": ["infer"],
    "models.errors": ["ModelError"],
    "models.sites": ["model_lock"],
    "results.problems": ["Problem"],
    "results.result": ["Result"],
    "sampling.hamiltonian": ["neutra", "nuts"],
    "sampling.importance": ["importance_sample"],
    "models.prior": ["prior_predictive"],
    "saving": ["load", "save"],
    "simulation": ["calibrate", "fit_posterior", "fit_sequential"],
    "storage.format": ["FileFormatError"],
    "targets": ["Target", "pullback"],
}
__getattr__ = lazy.loader(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__
