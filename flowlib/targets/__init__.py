"""Targets: unnormalised log densities on ℝᵈ."""

from flowlib.targets.base import Target, pullback
from flowlib.targets.examples import checkerboard, crescent, funnel, gaussian_mixture

__all__ = ["Target", "checkerboard", "crescent", "funnel", "gaussian_mixture", "pullback"]
