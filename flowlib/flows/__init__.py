"""Normalizing flows: bijections x = Φ(z) that carry a standard normal z to another distribution.

Start with `base.Flow`, the interface that every family shares. The other modules hold:

- families that are trained by gradient descent: `splines`, `autoregressive`, `residual`, `ode` and
  `model`;
- families that `infer` fits by regression: `triangular`, `mixture` and `low_rank`;
- simple layers, and ways to join layers: `affine`, `bounds`, `permutation`, `units` and `compose`;
- what these are built from: `parts`, `network`, `modules`, `roots` and `matrices`;
- adapters for NumPyro: `interop`.
"""

import importlib
import pkgutil

from flowlib.flows.affine import Affine
from flowlib.flows.autoregressive import bnaf, iaf
from flowlib.flows.base import Flow
from flowlib.flows.bounds import Bounds
from flowlib.flows.compose import Chain, Invert
from flowlib.flows.model import AdditiveCoupling, FlowModel
from flowlib.flows.ode import ContinuousFlow, continuous, is_continuous, trajectories
from flowlib.flows.parts import Part, frozen
from flowlib.flows.permutation import Permutation
from flowlib.flows.residual import Planar, Radial, planar, radial
from flowlib.flows.splines import spline

__all__ = [
    "AdditiveCoupling",
    "Affine",
    "Bounds",
    "Chain",
    "ContinuousFlow",
    "Flow",
    "FlowModel",
    "Invert",
    "Part",
    "Permutation",
    "Planar",
    "Radial",
    "bnaf",
    "continuous",
    "frozen",
    "iaf",
    "is_continuous",
    "planar",
    "radial",
    "spline",
    "trajectories",
]

# `load` can build only the classes that are defined, so every family's file is imported, public or
# not. The adapters are left until they are used, since they import NumPyro.
for _module in pkgutil.iter_modules(__path__):
    if _module.name != "interop":
        importlib.import_module(f"{__name__}.{_module.name}")
