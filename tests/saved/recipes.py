"""The runs whose files are kept here, and what must be read back from each.

When a format is released, write its folder with that release's code on the path:

    python -m tests.saved.recipes tests/saved/format_2
"""

import json
import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import plate, sample

import flowlib

KEY = jax.random.key(0)
QUIET = {"progress_bar": False}
SHORT = {"num_chains": 2, "num_samples": 40, **QUIET}


def hierarchy():
    tau = sample("tau", dist.HalfNormal(1))
    with plate("group", 3):
        effect = sample("effect", dist.Normal(0, tau))
        sample("y", dist.Normal(effect, 1), obs=np.array([-1.0, 0.5, 2.0]))


def labels():
    with plate("label", 2):
        centre = sample("centre", dist.Normal(0, 10))
    parts = dist.Categorical(np.full(2, 0.5)), dist.Normal(centre, 0.3)
    with plate("row", 6):
        sample("y", dist.MixtureSameFamily(*parts), obs=np.repeat([-3.0, 3.0], 3))


def angle():
    phase = sample("phase", dist.Uniform(0, 2 * np.pi))
    sample("y", dist.Normal(jnp.cos(phase), 0.1), obs=1.0)


def discrete():
    mu = sample("mu", dist.Normal(0, 3))
    with plate("row", 3):
        side = sample("side", dist.Bernoulli(0.3))
        sample("y", dist.Normal(jnp.where(side, mu, -mu), 1), obs=np.array([2.5, -2.0, 3.0]))


def imputed():
    mu = sample("mu", dist.Normal(0, 3))
    with plate("row", 3):
        seen = np.array([True, False, True])
        sample("y", dist.Normal(mu, 1), obs=np.array([1.0, 0.0, 2.0]), obs_mask=seen)


def wide_normal(x):
    """In this many dimensions `infer` warms up with a few chains, and fits a linear flow."""
    return -0.5 * jnp.sum((x - 1) ** 2)


def _inferred(target):
    return flowlib.infer(KEY, target, num_particles=128, **SHORT)


def _through_a_flow(target):
    return flowlib.neutra(KEY, target, flowlib.flows.Affine(0.0, 3.0), **SHORT)


# For each result: its model or log density, and how it was drawn.
RESULTS = {
    "hierarchy": (hierarchy, _inferred),
    "labels": (labels, _inferred),
    "angle": (angle, _inferred),
    "discrete": (discrete, _inferred),
    "imputed": (imputed, _inferred),
    "wide_normal": (wide_normal, _inferred),
    "nuts": (hierarchy, lambda target: flowlib.nuts(KEY, target, **SHORT)),
    "neutra": (discrete, _through_a_flow),
    "pickled": (angle, lambda target: pickle.loads(pickle.dumps(_inferred(target)))),
}
WITH_FLOW_FILES = ("hierarchy", "labels", "angle", "discrete")


def target_of(name):
    model = RESULTS[name][0]
    return flowlib.Target(model, 26) if model is wide_normal else flowlib.Target.from_numpyro(model)


def flow_numbers(flow):
    x, log_det = flow.forward_and_log_det(np.linspace(-1, 1, flow.dim))
    return [*np.asarray(x).tolist(), float(log_det)]


def facts(result):
    """What a user can see of a result, in a form that JSON holds."""
    weights = np.arange(1, 1 + result.unconstrained[..., 0].size)
    return {
        "draws": {
            name: np.ravel(weights @ np.concatenate(draws).reshape(len(weights), -1)).tolist()
            for name, draws in result.samples.items()
        },
        "evidence": [result.log_evidence, result.log_evidence_error],
        "modes": [[mode.weight, mode.copies] for mode in result.modes],
        "problems": [problem.code for problem in result.problems],
        "flow": None if result.flow is None else flow_numbers(result.flow),
        "gradients": result.num_gradients,
    }


PRIOR, OBSERVED = dist.Uniform(np.full(2, -10.0), 10.0), np.array([3.0, -4.0])
STUDY = {"num_simulations": 200, "num_rounds": 2, **QUIET}
FINISHED_RUNS = 140  # by the time that the study is killed: one round, and two batches more


def simulator(runs, most=np.inf):
    """x ~ N(θ, 0.3²). It adds each θ to `runs`, and is killed once it has made `most`."""

    def simulate(key, theta):
        if len(runs) >= most:
            raise KeyboardInterrupt
        runs.extend(theta.tolist())
        return np.random.default_rng(jax.random.key_data(key).tolist()).normal(theta, 0.3)

    return simulate


def train(checkpoint):
    rng = np.random.default_rng(0)
    theta = rng.uniform(-1, 1, (200, 2))
    x = theta + rng.normal(0, 0.1, (200, 2))
    options = {"width": 8, "depth": 1, "num_steps": 200, "num_networks": 2, **QUIET}
    return flowlib.fit_posterior(KEY, theta, x, checkpoint=checkpoint, **options)


def write(folder):
    expected = {}
    for name, (_, run) in RESULTS.items():
        result = run(target_of(name))
        flowlib.save(folder / f"{name}.result", result)
        expected[name] = facts(result)
        if name in WITH_FLOW_FILES:
            flowlib.save(folder / f"{name}.flow", result.flow)

    expected["simulations"] = []
    killed = simulator(expected["simulations"], FINISHED_RUNS)
    try:
        path = folder / "simulations.checkpoint"
        flowlib.fit_sequential(KEY, killed, PRIOR, OBSERVED, checkpoint=path, **STUDY)
    except KeyboardInterrupt:
        pass

    flow = train(folder / "training.checkpoint").flow
    flowlib.save(folder / "conditional.flow", flow)
    expected["conditional"] = float(flow.log_prob([0.1, 0.3], [0.2, 0.4]))
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
