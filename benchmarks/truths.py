"""The truth about a posterior whose modes are equal copies of one, from NumPyro alone.

NUTS is started at the parameters that made the data, and stays in their mode. Importance sampling
from a fit to its draws then gives that mode's mass and moments. That no other mode matters is
checked by the nested samplers of `benchmarks.races`, whose evidence would be higher.
"""

import functools
import math
from collections.abc import Callable

import jax
import numpy as np
import numpyro
from jax.flatten_util import ravel_pytree
from numpyro.infer.util import initialize_model
from scipy import stats
from scipy.special import logsumexp, softmax

from benchmarks import stored
from benchmarks.cases import Case, Draws, moment_error, share_error

PROPOSALS = 400_000
COMPONENTS, FREEDOM = 12, 6  # of the mixture of Student t distributions that proposes them


def around(model: Callable, start: dict, columns: Callable[[Draws], np.ndarray]) -> dict:
    """The log mass of the mode at `start`, its error, and the moments there of `columns`."""
    from sklearn.mixture import GaussianMixture

    key, rng = jax.random.key(0), np.random.default_rng(0)
    with jax.enable_x64(True):
        strategy = numpyro.infer.init_to_value(values=start)
        state, potential, constrain, _ = initialize_model(key, model, init_strategy=strategy)
        kernel = numpyro.infer.NUTS(potential_fn=potential, dense_mass=True, step_size=1e-3)
        run = numpyro.infer.MCMC(kernel, num_warmup=2000, num_samples=10_000, progress_bar=False)
        run.run(key, init_params=state.z)
        unpack = ravel_pytree(state.z)[1]
        chain = np.asarray(jax.vmap(lambda z: ravel_pytree(z)[0])(run.get_samples()))
        centre, spread = chain.mean(0), chain.std(0)
        fit = GaussianMixture(COMPONENTS, random_state=0).fit((chain - centre) / spread)
        pairs = zip(fit.means_, fit.covariances_, strict=True)
        parts = [stats.multivariate_t(mean, shape, FREEDOM) for mean, shape in pairs]
        counts = rng.multinomial(PROPOSALS, fit.weights_)
        u = np.concatenate([part.rvs(n, rng) for part, n in zip(parts, counts, strict=True)])
        log_q = logsumexp([part.logpdf(u) for part in parts], 0, fit.weights_[:, None])
        energy, sites = jax.lax.map(
            lambda x: (potential(unpack(x)), constrain(unpack(x))), centre + spread * u
        )
    log_weights = np.nan_to_num(-np.asarray(energy) - log_q + np.log(spread).sum(), nan=-np.inf)
    weights, values = softmax(log_weights), columns(jax.tree.map(np.asarray, sites))
    mean = weights @ values
    return {
        "log_mass": logsumexp(log_weights) - np.log(PROPOSALS),
        "error": np.sqrt(np.sum(weights**2)),
        "mean": mean.tolist(),
        "sd": np.sqrt(weights @ (values - mean) ** 2).tolist(),
    }


def of_copies(
    name: str, model: Callable, start: dict, columns: Callable, copy: Callable, copies: int,
    regions: int, same: Callable | None = None,
) -> Case:  # fmt: skip
    """A case that is judged by `columns(draws)`, which are alike in all copies, and by whether
    `copy(draws)` is uniform over so many `regions`. `same` is a form of the model for NUTS."""

    @functools.cache
    def truth() -> dict:
        if (found := stored.read(f"truth_{name}", False)) is None:
            stored.write(f"truth_{name}", found := around(same or model, start, columns), False)
        return found

    def judge(draws: Draws) -> float:
        error = moment_error(columns(draws), truth()["mean"], np.array(truth()["sd"]))
        return max(error, share_error(copy(draws), np.full(regions, 1 / regions), 0.08))

    return Case(model, judge, (), lambda: truth()["log_mass"] + math.log(copies))


def labelled(
    name: str, model: Callable, start: dict, sites: list[str], same: Callable | None = None
) -> Case:
    """A case whose labels are exchangeable. They are put in the order of the first site."""
    labels = len(start[sites[0]])

    def columns(draws: Draws) -> np.ndarray:
        order = draws[sites[0]].argsort(1)
        return np.hstack([np.take_along_axis(draws[site], order, 1) for site in sites])

    def lowest(draws: Draws) -> np.ndarray:
        return draws[sites[0]].argmin(1)

    return of_copies(name, model, start, columns, lowest, math.factorial(labels), labels, same)
