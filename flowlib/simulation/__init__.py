"""Posteriors learned from simulations: train once on (θ, x) pairs, then ask about any x."""

from flowlib.simulation import tasks
from flowlib.simulation.calibration import Calibration, calibrate
from flowlib.simulation.fit import fit_posterior
from flowlib.simulation.model import ConditionalFlow, UnfamiliarObservation
from flowlib.simulation.runs import Simulations
from flowlib.simulation.sequential import SequentialFit, fit_sequential

__all__ = [
    "Calibration",
    "ConditionalFlow",
    "SequentialFit",
    "Simulations",
    "UnfamiliarObservation",
    "calibrate",
    "fit_posterior",
    "fit_sequential",
    "tasks",
]
