"""The samplers of `benchmarks.races`. Each takes a case, a seed and a multiple of its usual effort.

The peers work in float64 on NumPyro's own density, as `infer` does, and import nothing of flowlib
but what the cases need.
"""

import functools
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.infer.util import initialize_model
from scipy import stats
from scipy.special import softmax

import flowlib
from benchmarks import suites
from benchmarks.cases import Case, Draws

CHAINS, DRAWS, WARMUP = 4, 1000, 1000
LIVE_POINTS = 2000  # nautilus's default
# As in NumPyro's own ODE example. With no limit, which is what `infer` is given, peers hang.
SOLVER_STEPS = 1000
RESAMPLED = 4000
DENSITIES_PER_GRADIENT = 3


class Finish(NamedTuple):
    draws: Draws  # site -> (chain, draw, ...)
    gradients: float
    log_evidence: float | None = None
    ess: float | None = None  # of weighted draws; chains have theirs measured afterwards
    problems: tuple[str, ...] = ()


def run(racer: str, name: str, data: str | None, seed: int, effort: float, file: str) -> dict:
    """Write the draws to a file, and return the clock time at which they were ready."""
    if racer == "nuts":
        numpyro.set_host_device_count(CHAINS)  # so that chains run in parallel, as its docs advise
    if racer.startswith("nutpie"):  # it waits for every gradient, so this only saves time
        jax.config.update("jax_cpu_enable_async_dispatch", False)
    numpyro.enable_validation(racer == "infer")  # or a peer's first random point can raise
    case = suites.load(name, Path(data) if data else None)
    if racer != "infer" and name in ("one_comp", "sir"):
        case.model = functools.partial(case.model, most_steps=SOLVER_STEPS)
    numpyro.enable_x64(racer != "infer")
    finish = RACERS[racer](case, seed, effort)
    draws, ready = jax.tree.map(np.asarray, finish.draws), time.time()
    np.savez(file, **draws)
    return finish._asdict() | {"draws": None, "ready": ready}


def infer(case: Case, seed: int, effort: float) -> Finish:
    options = {"num_samples": round(effort * DRAWS), "progress_bar": False}
    result = flowlib.infer(jax.random.key(seed), case.model, case.args, **options)
    codes = tuple(problem.code for problem in result.problems)
    folded = result.min_ess if result.copies > 1 else None
    return Finish(result.samples, result.num_gradients, result.log_evidence, folded, codes)


def nuts(case: Case, seed: int, effort: float) -> Finish:
    class Collected(numpyro.infer.NUTS):
        """Its warm-up is collected with its draws, so that all gradients can be counted."""

        def init(self, key: Any, num_warmup: int, *args: Any, **kwargs: Any) -> Any:
            return super().init(key, WARMUP, *args, **kwargs)

    total = WARMUP + round(effort * DRAWS)
    mcmc = numpyro.infer.MCMC(
        Collected(case.model), num_warmup=0, num_samples=total, num_chains=CHAINS,
        progress_bar=False,
    )  # fmt: skip
    mcmc.run(jax.random.key(seed), *case.args, extra_fields=["num_steps"])
    draws = {name: np.asarray(x)[:, WARMUP:] for name, x in mcmc.get_samples(True).items()}
    return Finish(draws, int(mcmc.get_extra_fields()["num_steps"].sum()))


def nutpie_diagonal(case: Case, seed: int, effort: float, **options: Any) -> Finish:
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    state, potential, constrain, _ = initialize_model(
        jax.random.key(seed), case.model, model_args=case.args
    )
    start, unpack = ravel_pytree(state.z)
    calls = [0]

    @jax.jit
    def packed(x: Any) -> Any:
        value, slope = jax.value_and_grad(lambda x: -potential(unpack(x)))(x)
        return jnp.append(slope, value)

    def log_density(x: np.ndarray) -> tuple[float, np.ndarray]:
        calls[0] += 1
        both = np.asarray(packed(x))
        return float(both[-1]), both[:-1]

    compiled = from_pyfunc(
        len(start), lambda: log_density, lambda *seeds: lambda x: {"x": np.array(x)},
        [np.dtype(float)], [start.shape], ["x"],
    )  # fmt: skip
    trace = nutpie.sample(
        compiled, chains=CHAINS, draws=round(effort * DRAWS), seed=seed, progress_bar=False,
        save_warmup=False, **options,
    )  # fmt: skip
    sites = jax.jit(jax.vmap(jax.vmap(lambda x: constrain(unpack(x)))))
    return Finish(sites(np.asarray(trace["posterior"]["x"])), calls[0])


def nutpie_low_rank(case: Case, seed: int, effort: float) -> Finish:
    return nutpie_diagonal(case, seed, effort, low_rank_modified_mass_matrix=True)


def nautilus(case: Case, seed: int, effort: float) -> Finish:
    from nautilus import Sampler

    dim, sites, log_likelihood = _on_unit_cube(case)
    batched = jax.jit(jax.vmap(log_likelihood))
    sampler = Sampler(
        lambda u: u, lambda u: np.asarray(batched(u)), n_dim=dim, vectorized=True, seed=seed,
        n_live=round(effort * LIVE_POINTS),
    )  # fmt: skip
    sampler.run(n_eff=1000)
    points, log_weights, _ = sampler.posterior()
    return _weighted(sites, points, log_weights, sampler.n_like, sampler.log_z)


def jaxns(case: Case, seed: int, effort: float) -> Finish:
    from jaxns.core import NestedSampler
    from jaxns.model import Model
    from jaxns.priors import Prior
    from tensorflow_probability.substrates.jax import distributions

    dim, sites, log_likelihood = _on_unit_cube(case)
    cube = distributions.Uniform(jnp.zeros(dim), jnp.ones(dim))
    sampler = NestedSampler(
        Model(prior_model=lambda: log_likelihood(Prior(cube, name="u").realise())),
        root_allocation_degree=round(effort * LIVE_POINTS),
    )
    found = sampler.run(key=jax.random.PRNGKey(seed)).to_result().trim()
    points, calls = np.asarray(found.X_samples["u"]), int(found.total_num_likelihood_evaluations)
    return _weighted(sites, points, np.asarray(found.log_dp), calls, float(found.log_Z_mean))


def _on_unit_cube(case: Case) -> tuple[int, Any, Any]:
    """The dimension, and the sites and the log-likelihood as functions of a point of the cube."""
    messages = handlers.trace(handlers.seed(case.model, 0)).get_trace(*case.args).values()
    latents = {m["name"]: m for m in messages if m["type"] == "sample" and not m["is_observed"]}
    start, unpack = ravel_pytree({name: m["value"] for name, m in latents.items()})

    def sites(u: Any) -> dict:
        return {name: _quantile(latents[name]["fn"], own) for name, own in unpack(u).items()}

    def log_likelihood(u: Any) -> Any:
        terms = numpyro.infer.log_likelihood(case.model, sites(u), *case.args, batch_ndims=0)
        return jnp.nan_to_num(sum(term.sum() for term in terms.values()), nan=-jnp.inf)

    return len(start), sites, log_likelihood


def _quantile(prior: Any, u: Any) -> Any:
    while isinstance(prior, numpyro.distributions.ExpandedDistribution):
        prior = prior.base_dist
    if not isinstance(prior, numpyro.distributions.Beta):
        return prior.icdf(u)
    # A table, since the exact inverse would cost more than the likelihood.
    levels = np.linspace(0, 1, 8193)
    return jnp.interp(u, levels, stats.beta(prior.concentration1, prior.concentration0).ppf(levels))


def _weighted(sites: Any, points: Any, log_weights: Any, calls: int, log_evidence: float) -> Finish:
    weights = softmax(log_weights)
    chosen = points[np.random.default_rng(0).choice(len(points), RESAMPLED, p=weights)]
    draws = jax.vmap(jax.vmap(sites))(chosen[None])
    return Finish(draws, calls / DENSITIES_PER_GRADIENT, log_evidence, 1 / np.sum(weights**2))


RACERS = {
    racer.__name__: racer
    for racer in (infer, nuts, nutpie_diagonal, nutpie_low_rank, nautilus, jaxns)
}
