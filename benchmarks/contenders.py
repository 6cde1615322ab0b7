"""flowlib and the peer samplers on the same work. Each runs in a process of its own.

A sampler yields a `Stage` when it has first draws, or is ready to make them, and another after
100,000 draws or about 60 seconds of sampling.
"""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO

import flowlib
from benchmarks import suites
from benchmarks.cases import Case, Draws

PER_CHAIN = 25_000
SECONDS = 60.0
TUNING = 150.0  # seconds after which nutpie is given up, if it has made no draw

_SMALL_FLOW = {"num_layers": 2, "max_epochs": 30, "learning_rate": 5e-3}
# The settings tried for each peer. The first is the one that the tables use.
SETTINGS: dict[str, dict[str, dict[str, Any]]] = {
    "infer": {"default": {}},
    "nuts": {"default": {}},
    "careful_nuts": {
        "accept 0.95": {"target_accept_prob": 0.95},
        "default": {},
        "accept 0.99": {"target_accept_prob": 0.99},
    },
    "neutra_iaf": {
        "default guide": {},
        "one flow": {"num_flows": 1},
    },
    "nutpie_flow": {
        "small flow, one chain": {"chains": 1, "tune": 400, **_SMALL_FLOW},
        "small flow": {"chains": 2, "tune": 600, **_SMALL_FLOW},
        "default": {"chains": 2, "tune": None},
    },
    "flowmc": {
        "more chains": {"chains": 500, "steps": 25, "training": 8, "epochs": 5},
        "tutorial": {"chains": 100, "steps": 50, "training": 10, "epochs": 5},
        "longer training": {"chains": 100, "steps": 50, "training": 20, "epochs": 15},
    },
}


class Stage(NamedTuple):
    draws: Draws  # site -> (chain, draw, ...), all so far
    spared: float = 0.0  # seconds not charged: a shorter run that this one did not need


def run(
    name: str, setting: str, model: str, data: str | None, seed: int, file: str, long: bool
) -> dict:
    """Write each stage's draws to a file, and return the clock time at which each was ready."""
    if SAMPLERS[name] in (nuts, neutra_iaf):
        numpyro.set_host_device_count(4)  # so that chains run in parallel, as its docs advise
    case, stages = suites.load(model, Path(data) if data else None), []
    begun = time.time()
    for draws, spared in SAMPLERS[name](case, jax.random.key(seed), **SETTINGS[name][setting]):
        stages.append((jax.tree.map(np.asarray, draws), time.time() - spared))
        if not long:
            break
    for index, (draws, _) in enumerate(stages):
        np.savez(f"{file}{index}.npz", **draws)
    return {"begun": begun, "ready": [clock for _, clock in stages]}


def infer(case: Case, key: Any) -> Iterator[Stage]:
    result = flowlib.infer(key, case.model, case.args, progress_bar=False)
    yield Stage(result.samples)
    start = time.perf_counter()
    result = result.extend(jax.random.fold_in(key, 1), 1000, progress_bar=False)
    more = _affordable(1000, time.perf_counter() - start) - 2000
    yield Stage(result.extend(jax.random.fold_in(key, 2), max(more, 1), progress_bar=False).samples)


def nuts(case: Case, key: Any, **options: Any) -> Iterator[Stage]:
    """NumPyro's NUTS, with four chains."""
    return _chains(NUTS(_as_model(case), **options), key, case.args)


def neutra_iaf(case: Case, key: Any, **options: Any) -> Iterator[Stage]:
    """NumPyro's NeuTra, as in its own example, with an IAF guide."""
    from numpyro.infer.autoguide import AutoIAFNormal
    from numpyro.infer.reparam import NeuTraReparam

    model = _as_model(case)
    guide = AutoIAFNormal(model, **options)
    svi = SVI(model, guide, numpyro.optim.ClippedAdam(3e-3), Trace_ELBO(8))
    neutra = NeuTraReparam(guide, svi.run(key, 10_000, *case.args, progress_bar=False).params)
    for draws, spared in _chains(NUTS(neutra.reparam(model)), key, case.args):
        yield Stage({name: x for name, x in draws.items() if "shared_latent" not in name}, spared)


def nutpie_flow(
    case: Case, key: Any, chains: int, tune: int | None, **options: Any
) -> Iterator[Stage]:
    """nutpie with its normalizing-flow adaptation."""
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
    ).with_transform_adapt(**options)  # fmt: skip
    start, seed = time.time(), int(jax.random.key_data(key)[1])
    sampler = nutpie.sample(
        compiled, chains=chains, draws=4 * PER_CHAIN // chains, tune=tune, seed=seed,
        transform_adapt=True, progress_bar=False, save_warmup=True, blocking=False,
    )  # fmt: skip
    while not sampler.inspect()["posterior"]["x"].size:
        if time.time() - start > TUNING:
            sampler.abort()
            return
        time.sleep(2)
    yield Stage({})
    try:
        trace = sampler.wait(timeout=SECONDS)
    except TimeoutError:
        trace = sampler.abort()
    x = np.asarray(trace["posterior"]["x"])
    yield Stage(target.constrain(x[:, np.isfinite(x).all((0, 2))]))


def flowmc(
    case: Case, key: Any, chains: int, steps: int, training: int, epochs: int
) -> Iterator[Stage]:
    """flowMC's spline and MALA bundle, with chains from the prior."""
    from flowMC.resource_strategy_bundle.RQSpline_MALA import RQSpline_MALA_Bundle
    from flowMC.Sampler import Sampler

    target, keys = _as_target(case), jax.random.split(key, 4)
    if isinstance(case.model, flowlib.Target):
        # With no prior, it is told how far out the modes lie, which flowlib is not.
        reach = np.abs(target.args[0]).max() if target.name == "mixture" else 2.0
        start = jax.random.uniform(keys[0], (chains, target.dim), minval=-reach, maxval=reach)
    else:
        prior = numpyro.infer.Predictive(case.model, num_samples=chains)(keys[0], *case.args)
        start = target.unconstrain(prior)
    bundle = RQSpline_MALA_Bundle(
        keys[1], chains, target.dim, lambda x, data: target.density(x),
        n_local_steps=steps, n_global_steps=steps, n_training_loops=training,
        n_production_loops=4 * PER_CHAIN // (2 * steps * chains),
        n_epochs=epochs, learning_rate=5e-3, batch_size=1000, n_max_examples=10_000,
    )  # fmt: skip
    trained, reset = [], bundle.strategies["reset_steppers"]  # its step between the two phases
    bundle.strategies["reset_steppers"] = lambda *a: (trained.append(time.time()), reset(*a))[1]
    sampler = Sampler(
        n_dim=target.dim, n_chains=chains, rng_key=keys[2], resource_strategy_bundles=bundle,
        checkpoint_interval=0,
    )  # fmt: skip
    sampler.sample(start, {})
    x = np.asarray(sampler.resources["positions_production"].data)
    yield Stage({}, time.time() - trained[0])
    yield Stage(target.constrain(x))


def _chains(kernel: Any, key: Any, args: tuple) -> Iterator[Stage]:
    def draw(num_samples: int) -> Draws:
        mcmc = MCMC(
            kernel, num_warmup=1000, num_samples=num_samples, num_chains=4, progress_bar=False
        )
        mcmc.run(key, *args)
        return jax.tree.map(np.asarray, mcmc.get_samples(group_by_chain=True))

    def note(event: str, seconds: float, **_: Any) -> None:
        compiling.append(seconds * ("/compile/" in event and "trace" not in event))

    compiling: list[float] = []
    jax.monitoring.register_event_duration_secs_listener(note)
    start = time.perf_counter()
    draws = draw(1000)
    spent = time.perf_counter() - start
    yield Stage(draws)
    # NumPyro would compile again to go on, so the long run starts afresh and is charged alone.
    yield Stage(draw(_affordable(2000, spent - sum(compiling))), spent)


def _affordable(draws: int, seconds: float) -> int:
    """How many draws a chain can take within the limits, at this pace."""
    return int(np.clip(draws * SECONDS / seconds, draws, PER_CHAIN))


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


SAMPLERS: dict[str, Any] = {
    "infer": infer,
    "nuts": nuts,
    "careful_nuts": nuts,
    "neutra_iaf": neutra_iaf,
    "nutpie_flow": nutpie_flow,
    "flowmc": flowmc,
}
