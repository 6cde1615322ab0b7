"""Posteriors learned from simulations: train once on (θ, x) pairs, then ask about any x.

The posterior q(θ | x) is a continuous flow: an ODE that carries normal noise to draws of θ, with a
velocity that a neural network computes from x. No likelihood is needed.

- `fit` trains it, by a plan from `recipe`, and `widening` corrects its overconfidence.
- `model` is the result. It standardises x (`context`), solves the ODE (`solve`) that the networks
  define (`network`, `committee`), and maps the solution to θ's units (`frame`).
- `calibration` checks it on fresh simulations.
- `sequential` spends a budget of simulations on one observation, in rounds (`study`) that narrow
  the prior (`truncation`).
"""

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
