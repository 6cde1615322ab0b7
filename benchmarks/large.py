"""Many rows and many groups, with truths in closed form or by quadrature."""

import functools

import numpy as np
import numpyro.distributions as dist
from numpyro import plate, sample

from benchmarks.cases import Case, Draws, log_normal, moment_error, quadrature, share_error


def tall_regression(rows: int) -> Case:
    """With so many rows the priors do not matter, and least squares gives the posterior."""
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(rows), rng.normal(size=(rows, 3)) @ np.triu(np.ones((3, 3)))]
    y = x @ [1, -2, 0.5, 3] + rng.normal(0, 1.5, rows)

    def model(x, y):
        beta = sample("beta", dist.Normal(0, 10).expand([4]).to_event(1))
        sigma = sample("sigma", dist.HalfNormal(5))
        with plate("row", len(y)):
            sample("y", dist.Normal(x @ beta, sigma), obs=y)

    def judge(draws: Draws) -> float:
        beta, (squares,), *_ = np.linalg.lstsq(x, y)
        sigma = np.sqrt(squares / (rows - 4))
        spread = sigma * np.sqrt(np.append(np.diag(np.linalg.inv(x.T @ x)), 0.5 / rows))
        return moment_error(np.c_[draws["beta"], draws["sigma"]], np.append(beta, sigma), spread)

    return Case(model, judge, (x, y))


def hierarchy(groups: int, *, two_modes: bool = False) -> Case:
    """Centred, with groups whose data say much and groups whose data say little.

    With `two_modes`, the groups' mean is the square of a parameter whose prior favours one root.
    """
    rng = np.random.default_rng(0)
    errors = np.exp(rng.uniform(-2, 2, groups))
    y = rng.normal(rng.normal(2, 0.7, groups), errors)
    power = 2 if two_modes else 1

    def model(y, errors):
        mu, tau = sample("mu", dist.Normal(1, 2)), sample("tau", dist.HalfNormal(2))
        with plate("group", len(y)):
            sample("y", dist.Normal(sample("theta", dist.Normal(mu**power, tau)), errors), obs=y)

    def log_density(mu, tau):
        prior = log_normal(mu, 1, 2) + log_normal(tau, 0, 2) + np.log(2)
        return prior + log_normal(y, mu**power, np.hypot(tau, errors))

    @functools.cache
    def grid() -> tuple:
        near = np.linspace(-8, 8, 60) / np.sqrt(groups)
        means = np.arange(-2, 2, 0.2 / np.sqrt(groups)) if two_modes else 2 + near
        return quadrature(log_density, means, 0.7 + near)

    def judge(draws: Draws) -> float:
        points, p, _ = grid()
        points, p = points[p > 1e-9], p[p > 1e-9]
        mu, tau = points.T[..., None]
        variance = 1 / (tau**-2 + errors**-2)
        centres = np.c_[points, variance * (mu**power / tau**2 + y / errors**2)]
        mean = p @ centres
        spread = np.sqrt(p @ (centres - mean) ** 2 + np.append([0, 0], p @ variance))
        error = moment_error(np.c_[draws["mu"], draws["tau"], draws["theta"]], mean, spread)
        return max(error, share_error(1 * (draws["mu"] > 0), np.bincount(mu[:, 0] > 0, p)))

    return Case(model, judge, (y, errors), lambda: grid()[2])


CASES = {
    "rows_100000": functools.partial(tall_regression, 10**5),
    "rows_1000000": functools.partial(tall_regression, 10**6),
    "groups_998": functools.partial(hierarchy, 998),
    "groups_9998": functools.partial(hierarchy, 9998),
    "two_modes_in_1000": functools.partial(hierarchy, 998, two_modes=True),
}
