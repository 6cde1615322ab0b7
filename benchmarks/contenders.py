"""flowlib and its peers on the same work. Each runs in a process of its own.

A sampler yields its draws so far, shaped (chain, draw, ...): first after its default length,
then after 100,000 draws or about 60 seconds of sampling.
"""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO

import flowlib
from benchmarks import models
from benchmarks.models import Case, Draws

PER_CHAIN = 25_000
SECONDS = 60.0


def run(name: str, model: str, data: str | None, seed: int, file: str, long: bool) -> dict:
    """Write each stage's draws to a file, and return the clock time at which each was ready."""
    case, stages = models.load(model, Path(data) if data else None), []
    begun = time.time()
    for draws in SAMPLERS[name](case, jax.random.key(seed)):
        stages.append((jax.tree.map(np.asarray, draws), time.time()))
        if not long:
            break
    for index, (draws, _) in enumerate(stages):
        np.savez(f"{file}{index}.npz", **draws)
    return {"begun": begun, "ready": [clock for _, clock in stages]}


def infer(case: Case, key: Any) -> Iterator[Draws]:
    result = flowlib.infer(key, case.model, case.args, progress_bar=False)
    yield result.samples
    start = time.perf_counter()
    result = result.extend(jax.random.fold_in(key, 1), 1000, progress_bar=False)
    more = _affordable(1000, time.perf_counter() - start) - 1000
    yield result.extend(jax.random.fold_in(key, 2), max(more, 1), progress_bar=False).samples


def nuts(case: Case, key: Any, **options: Any) -> Iterator[Draws]:
    """NumPyro's default NUTS, with four chains."""
    return _chains(NUTS(_as_model(case), **options), key, case.args)


def careful_nuts(case: Case, key: Any) -> Iterator[Draws]:
    """The usual advice for a funnel."""
    return nuts(case, key, target_accept_prob=0.95)


def neutra_iaf(case: Case, key: Any) -> Iterator[Draws]:
    """NumPyro's NeuTra, as in its own example, with an IAF guide."""
    from numpyro.infer.autoguide import AutoIAFNormal
    from numpyro.infer.reparam import NeuTraReparam

    model = _as_model(case)
    guide = AutoIAFNormal(model)
    svi = SVI(model, guide, numpyro.optim.ClippedAdam(3e-3), Trace_ELBO(8))
    neutra = NeuTraReparam(guide, svi.run(key, 10_000, *case.args, progress_bar=False).params)
    for draws in _chains(NUTS(neutra.reparam(model)), key, case.args):
        yield {name: value for name, value in draws.items() if "shared_latent" not in name}


def nutpie_flow(case: Case, key: Any) -> Iterator[Draws]:
    """nutpie with its normalizing-flow adaptation, at its default settings."""
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    jax.config.update("jax_enable_x64", True)
    target = _as_target(case)
    gradient = jax.jit(jax.value_and_grad(lambda x: target.density(x)))

    def log_density(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = gradient(x)
        return float(value), np.array(slope)

    compiled = from_pyfunc(
        target.dim, lambda: log_density, lambda *seeds: lambda x: {"x": np.array(x)},
        [np.dtype(float)], [(target.dim,)], ["x"], raw_logp_fn=lambda x: (target.density(x),),
    )  # fmt: skip
    seed = int(jax.random.key_data(key)[1])
    sampler = nutpie.sample(
        compiled, chains=2, draws=2 * PER_CHAIN, seed=seed, transform_adapt=True,
        progress_bar=False, save_warmup=False, blocking=False,
    )  # fmt: skip
    try:
        trace = sampler.wait(timeout=2 * SECONDS)  # its tuning counts too, so it gets twice as long
    except TimeoutError:
        trace = sampler.abort()
    x = np.asarray(trace["posterior"]["x"])
    if (x := x[:, np.isfinite(x).all((0, 2))]).shape[1] >= 8:
        yield target.constrain(x)


def flowmc(case: Case, key: Any) -> Iterator[Draws]:
    """flowMC's spline and MALA bundle, sized as in its tutorials, with chains from the prior."""
    from flowMC.resource_strategy_bundle.RQSpline_MALA import RQSpline_MALA_Bundle
    from flowMC.Sampler import Sampler

    target, chains = _as_target(case), 100
    keys = jax.random.split(key, 4)
    if isinstance(case.model, flowlib.Target):
        # With no prior, it is told how far out the modes lie, which flowlib is not.
        reach = np.abs(target.args[0]).max() if target.name == "mixture" else 2.0
        start = jax.random.uniform(keys[0], (chains, target.dim), minval=-reach, maxval=reach)
    else:
        prior = numpyro.infer.Predictive(case.model, num_samples=chains)(keys[0], *case.args)
        start = target.unconstrain(prior)
    bundle = RQSpline_MALA_Bundle(
        keys[1], chains, target.dim, lambda x, data: target.density(x),
        n_local_steps=50, n_global_steps=50, n_training_loops=10, n_production_loops=10,
        n_epochs=5, learning_rate=5e-3, batch_size=1000, n_max_examples=10_000,
    )  # fmt: skip
    sampler = Sampler(
        n_dim=target.dim, n_chains=chains, rng_key=keys[2], resource_strategy_bundles=bundle,
        checkpoint_interval=0,
    )  # fmt: skip
    sampler.sample(start, {})
    yield target.constrain(np.asarray(sampler.resources["positions_production"].data))


def density_fit(name: str, problem: str, seed: int, steps: int) -> dict:
    """Fit 20,000 draws, and report the held-out gap to the true log density, in nats.

    FlowJAX trains until its own early stopping, and flowlib for `steps`.
    """
    target = (
        flowlib.targets.checkerboard(20.0) if problem == "board" else flowlib.targets.funnel(10)
    )
    key = jax.random.key(seed)
    draws, fresh = np.split(np.asarray(target.sample(key, 40_000)), 2)
    truth = np.mean(target.log_density(fresh))
    start = time.perf_counter()
    if name == "flowlib":
        flow = flowlib.fit_max_likelihood(key, draws, num_steps=steps, progress_bar=False).flow
        seconds = time.perf_counter() - start
        return {"seconds": seconds, "gap": truth - np.mean(flow.log_prob(fresh))}
    from flowjax.bijections import RationalQuadraticSpline
    from flowjax.distributions import Normal
    from flowjax.flows import masked_autoregressive_flow
    from flowjax.train import fit_to_data

    # Its documented spline flow for the board, and its default affine flow for the funnel.
    transformer = RationalQuadraticSpline(knots=8, interval=4) if problem == "board" else None
    mean, spread = draws.mean(0), draws.std(0)
    peer = masked_autoregressive_flow(
        key, base_dist=Normal(jnp.zeros(target.dim)), transformer=transformer
    )
    peer, _ = fit_to_data(
        key, peer, (draws - mean) / spread, learning_rate=2e-3, batch_size=256, show_progress=False
    )
    seconds = time.perf_counter() - start
    log_prob = peer.log_prob((fresh - mean) / spread) - np.log(spread).sum()
    return {"seconds": seconds, "gap": truth - np.mean(log_prob)}


def _chains(kernel: Any, key: Any, args: tuple) -> Iterator[Draws]:
    start = time.perf_counter()
    # Vectorised, because on one device NumPyro's default compiles again for every chain.
    options = {"num_warmup": 1000, "num_chains": 4, "chain_method": "vectorized"}
    first = MCMC(kernel, num_samples=1000, progress_bar=False, **options)
    first.run(key, *args)
    draws = jax.tree.map(np.asarray, first.get_samples(group_by_chain=True))
    spent = time.perf_counter() - start
    yield draws
    # Sampling was under half of that first run, and under a quarter if it was mostly compiling.
    more = _affordable(1000, spent / (2 if spent > 20 else 4))
    rest = MCMC(kernel, num_samples=more, progress_bar=False, **options)
    rest.post_warmup_state = first.last_state
    rest.run(first.last_state.rng_key, *args)
    later = rest.get_samples(group_by_chain=True)
    yield {name: np.concatenate([draws[name], later[name]], axis=1) for name in draws}


def _affordable(draws: int, seconds: float) -> int:
    """How many more draws a chain can take within the limits, at this pace."""
    return int(np.clip(draws * (SECONDS / seconds - 1), 1, PER_CHAIN - draws))


def _as_model(case: Case) -> Any:
    if not isinstance(case.model, flowlib.Target):
        return case.model

    def model() -> None:
        free = numpyro.distributions.Normal().expand([case.model.dim]).to_event(1).mask(False)
        numpyro.factor("density", case.model.density(numpyro.sample("x", free)))

    return model


def _as_target(case: Case) -> flowlib.Target:
    if isinstance(case.model, flowlib.Target):
        return case.model
    return flowlib.Target.from_numpyro(case.model, case.args)


SAMPLERS = {f.__name__: f for f in (infer, nuts, careful_nuts, neutra_iaf, nutpie_flow, flowmc)}
