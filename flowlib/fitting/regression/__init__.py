"""Densities fitted to weighted draws in NumPy, with nothing to compile.

- `gaussians`: mixtures of Gaussians, by expectation–maximisation.
- `triangular`: each coordinate's mean and log-scale, regressed on the `terms` of those before it.
- `marginals`: the shape of one coordinate, or of one such regression's residual.
- `proposal`: a mixture of any of these, which is also a flow.
- `straighten`: a triangular map as a first step of `fit_max_likelihood`.
"""
