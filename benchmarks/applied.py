"""Posteriors of the size that people publish, written as their authors state them.

    python -m benchmarks.applied --data FOLDER [model ...]   # makes the references again

Eight come from posteriordb (Magnusson et al. 2025), whose data is read from FOLDER/posteriordb.
A reference is the mean and deviation of every entry in a long run of NumPyro's NUTS, in float64
and on the form of the model that suits NUTS best, but for uk_drivers. Positive sites are judged
by their logarithms.
"""

import argparse
import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.experimental.ode import odeint
from numpyro import factor, plate, sample
from numpyro.distributions import constraints
from numpyro.handlers import reparam
from numpyro.infer.reparam import LocScaleReparam
from scipy import stats
from scipy.linalg import solve_triangular

from benchmarks.cases import Case, Draws, moment_error

REFERENCES = Path(__file__).parent / "references"
TOLERANCES = {"rtol": 1e-6, "atol": 1e-6}  # of the ODE solves, as in Stan


def _flat(*shape: int, support=constraints.real) -> dist.Distribution:
    return dist.ImproperUniform(support, (), shape)


def _half_t(freedom, scale) -> dist.Distribution:
    return dist.FoldedDistribution(dist.StudentT(freedom, 0.0, scale))


def one_comp(data, most_steps=np.inf):
    k_a, k_m, v_m, sigma = (
        sample(name, dist.HalfCauchy(1)) for name in ("k_a", "K_m", "V_m", "sigma")
    )

    def change(level, t, k_a, k_m, v_m):
        dose = data["D"] * k_a * jnp.exp(-k_a * t)
        return (dose - v_m * level / (k_m + level)) / data["V"]

    times = np.append(0.0, data["times"])
    levels = odeint(change, 0.0, times, k_a, k_m, v_m, mxstep=most_steps, **TOLERANCES)
    sample("C_hat", dist.LogNormal(jnp.log(levels[1:]), sigma), obs=data["C_hat"])


def sir(data, most_steps=np.inf):
    beta, xi = sample("beta", dist.HalfCauchy(2.5)), sample("xi", dist.HalfCauchy(25))
    gamma, delta = sample("gamma", dist.HalfCauchy(1)), sample("delta", dist.HalfCauchy(1))

    def change(state, t, beta, xi, gamma, delta):
        well, ill, _, bacteria = state
        infected = beta * well * bacteria / (bacteria + 1e6)
        recovered = gamma * ill
        return jnp.stack([-infected, infected - recovered, recovered, xi * ill - delta * bacteria])

    times = np.append(0.0, data["t"])
    start, rates = data["y0"].astype(float), (beta, xi, gamma, delta)
    states = odeint(change, start, times, *rates, mxstep=most_steps, **TOLERANCES)
    sample("stoi_hat", dist.Poisson(-jnp.diff(states[:, 0])), obs=data["stoi_hat"])
    sample("B_hat", dist.LogNormal(jnp.log(states[1:, 3]), 0.15), obs=data["B_hat"])


def peregrines(data):
    alpha = sample("alpha", dist.Uniform(-20, 20))
    beta = sample("beta", dist.Uniform(-10, 10).expand([3]).to_event(1))
    sigma = sample("sigma", dist.Uniform(0, 5))
    trend = alpha + (data["year"][:, None] ** np.arange(1, 4)) @ beta
    with plate("year", len(data["C"])):
        eps = sample("eps", dist.Normal(0, sigma))
        sample("C", dist.Poisson(jnp.exp(trend + eps)), obs=data["C"])


def prophet(data):
    k, m = sample("k", dist.Normal(0, 5)), sample("m", dist.Normal(0, 5))
    delta = sample("delta", dist.Laplace(0, data["tau"]).expand([int(data["S"])]).to_event(1))
    beta = sample("beta", dist.Normal(0, data["sigmas"]).to_event(1))
    sigma = sample("sigma", dist.HalfNormal(0.5))
    t, changes, features = data["t"], data["t_change"], data["X"]
    after = 1.0 * (t[:, None] >= changes)
    trend = (k + after @ delta) * t + m - after @ (changes * delta)
    mean = trend * (1 + features @ (beta * data["s_m"])) + features @ (beta * data["s_a"])
    sample("y", dist.Normal(mean, sigma), obs=data["y"])


def uk_drivers(data):
    y, n = data["y"], len(data["y"])
    reach = 3 * y.std(ddof=1)
    mu = sample("mu", _flat(n, support=constraints.interval(y.mean() - reach, y.mean() + reach)))
    beta, weight = sample("beta", _flat()), sample("lambda", _flat())
    sigma = sample("sigma", _flat(3, support=constraints.positive_ordered_vector))
    factor("sigma_prior", dist.StudentT(4).log_prob(sigma).sum())
    seasonal = sample("seasonal", _flat(n))
    yearly = sum(seasonal[month : n - 11 + month] for month in range(12))
    factor("season", dist.Normal(0, sigma[0]).log_prob(yearly).sum())
    factor("level", dist.Normal(mu[:-1], sigma[1]).log_prob(mu[1:]).sum())
    mean = mu + beta * data["x"] + weight * data["w"] + seasonal
    sample("y", dist.Normal(mean, sigma[2]), obs=y)


def radon(data):
    mu_a, mu_b = sample("mu_a", dist.Normal(0, 10)), sample("mu_b", dist.Normal(0, 10))
    sigma_a, sigma_b, sigma_y = (sample(f"sigma_{name}", dist.HalfNormal(1)) for name in "aby")
    with plate("county", int(data["J"])):
        a, b = sample("a", dist.Normal(mu_a, sigma_a)), sample("b", dist.Normal(mu_b, sigma_b))
    county = data["county_idx"] - 1
    mean = a[county] + b[county] * data["floor_measure"]
    sample("log_radon", dist.Normal(mean, sigma_y), obs=data["log_radon"])


def ovarian(data):
    with plate("gene", int(data["d"])):
        z, local = sample("z", dist.Normal()), sample("lambda", _half_t(data["nu_local"], 1.0))
    tau = sample("tau", _half_t(data["nu_global"], 2 * data["scale_global"]))
    caux = sample("caux", dist.InverseGamma(data["slab_df"] / 2, data["slab_df"] / 2))
    beta0 = sample("beta0", dist.Normal(0, data["scale_icept"]))
    slab = data["slab_scale"] * jnp.sqrt(caux)
    beta = z * tau * local * slab / jnp.sqrt(slab**2 + tau**2 * local**2)
    sample("y", dist.Bernoulli(logits=beta0 + data["x"] @ beta), obs=data["y"])


def traffic(data):
    n = int(data["N"])
    beta0, sigma = sample("beta0", dist.Normal()), sample("sigma", dist.HalfNormal(1))
    rho = sample("rho", dist.Beta(0.5, 0.5))
    theta = sample("theta", dist.Normal().expand([n]).to_event(1))
    phi = sample("phi", _flat(n))
    factor("neighbours", -jnp.sum((phi[data["node1"] - 1] - phi[data["node2"] - 1]) ** 2) / 2)
    factor("centred", dist.Normal(0, 0.001 * n).log_prob(phi.sum()))
    effect = jnp.sqrt(1 - rho) * theta + jnp.sqrt(rho / data["scaling_factor"]) * phi
    sample("y", dist.Poisson(data["E"] * jnp.exp(beta0 + sigma * effect)), obs=data["y"])


MODELS = {
    model.__name__: model
    for model in (one_comp, sir, peregrines, prophet, uk_drivers, radon, ovarian, traffic)
}
LOGGED = {
    "k_a", "K_m", "V_m", "sigma", "xi", "gamma", "sigma_a", "sigma_b", "sigma_y", "tau", "caux",
}  # fmt: skip
# For each reference: the form of the model, NUTS's options, and the draws of each of four chains.
RECIPES = {
    "sir": (functools.partial(sir, most_steps=500), {"dense_mass": True}, 5000),
    "peregrines": (reparam(peregrines, {"eps": LocScaleReparam(0)}), {"dense_mass": True}, 10_000),
    "prophet": (prophet, {"dense_mass": True}, 4000),
    "radon": (reparam(radon, {"b": LocScaleReparam(0)}), {}, 5000),
    "ovarian": (ovarian, {"target_accept_prob": 0.95}, 20_000),
    "traffic": (traffic, {"target_accept_prob": 0.8}, 4000),
}


def read(name: str, folder: Path, part: str = "data") -> dict:
    return json.loads((folder / "posteriordb" / name / f"{part}.json").read_text())


def data_of(name: str, folder: Path) -> dict:
    return {key: np.array(v) if np.ndim(v) else v for key, v in read(name, folder).items()}


def columns(name: str, site: str, draws: np.ndarray) -> np.ndarray:
    """A site's draws on the scale on which they are judged, one entry a column."""
    logged = site in LOGGED or name == "sir" or (name, site) == ("ovarian", "lambda")
    return (np.log(draws) if logged else draws).reshape(len(draws), -1)


def load(name: str, folder: Path) -> Case:
    def judge(draws: Draws) -> float:
        if name == "one_comp":  # posteriordb has its own reference for this one
            published = read(name, folder, "reference").items()
            truth = {site: (found["log_mean"], found["log_sd"]) for site, found in published}
        else:
            truth = json.loads((REFERENCES / f"{name}.json").read_text())["sites"]
        return max(
            moment_error(columns(name, site, draws[site]), *np.array(moments))
            for site, moments in truth.items()
        )

    return Case(MODELS[name], judge, (data_of(name, folder),))


def by_nuts(name: str, data: dict) -> tuple[Draws, int]:
    """Draws shaped (chain, draw, ...), and how many diverged."""
    model, options, length = RECIPES[name]
    options = {"target_accept_prob": 0.9, "init_strategy": numpyro.infer.init_to_uniform} | options
    if name == "sir":  # from NumPyro's default starts, chains stall where the equations are stiff
        start = {"beta": 1.0, "xi": 10.0, "gamma": 0.2, "delta": 0.3}
        options["init_strategy"] = numpyro.infer.init_to_value(values=start)
    run = numpyro.infer.MCMC(
        numpyro.infer.NUTS(model, **options),
        num_warmup=1500, num_samples=length, num_chains=4, progress_bar=False,
    )  # fmt: skip
    run.run(jax.random.key(0), data)
    return run.get_samples(group_by_chain=True), int(run.get_extra_fields()["diverging"].sum())


def uk_drivers_by_rejection(data: dict, length: int = 6000) -> tuple[Draws, int]:
    """NUTS did not converge on this one, centred or not. But without its bounds, and given sigma,
    it is normal. So sigma is drawn from its marginal by Metropolis's method, the rest exactly, and
    a draw is kept if it lies within the bounds."""
    rng, y, n = np.random.default_rng(0), data["y"], len(data["y"])
    design = np.c_[np.eye(n), np.eye(n), data["x"], data["w"]]
    yearly = np.pad((np.tri(n) - np.tri(n, k=-12))[11:], [(0, 0), (n, 2)])
    steps = np.pad(np.diff(np.eye(n), axis=0), [(0, 0), (0, n + 2)])
    grams = np.array([rows.T @ rows for rows in (yearly, steps, design)])

    def given(log_sigma):
        sigma = np.exp(log_sigma)
        root = np.linalg.cholesky(np.tensordot(sigma**-2, grams, 1))
        white = solve_triangular(root, design.T @ y / sigma[2] ** 2, lower=True)
        fit = (white @ white - y @ y / sigma[2] ** 2) / 2 - np.log(np.diag(root)).sum()
        prior = stats.t(4).logpdf(sigma).sum() + log_sigma.sum()
        return prior + fit - log_sigma @ [n - 11, n - 1, n], root, white

    place, kept = np.log([0.003, 0.02, 0.06]), []
    state = given(place)
    while len(kept) < 4 * length + 200:
        tried = place + rng.normal(size=3) * [1.3, 0.3, 0.09]
        if (np.diff(tried) > 0).all() and tried[0] > -13:  # below which Cholesky's method fails
            other = given(tried)
            if np.log(rng.random()) < other[0] - state[0]:
                place, state = tried, other
        _, root, white = state
        draw = solve_triangular(root.T, white + rng.normal(size=len(white)), check_finite=False)
        if np.abs(draw[:n] - y.mean()).max() < 3 * y.std(ddof=1):
            kept.append(np.append(draw, np.exp(place)))
    parts = np.split(
        np.reshape(kept[200:], (4, length, -1)), [n, 2 * n, 2 * n + 1, 2 * n + 2], axis=2
    )
    return dict(zip(("mu", "seasonal", "beta", "lambda", "sigma"), parts, strict=True)), 0


def make_reference(name: str, folder: Path) -> None:
    data = data_of(name, folder)
    found, divergences = by_nuts(name, data) if name in RECIPES else uk_drivers_by_rejection(data)
    sites, least, r_hat = {}, np.inf, 0.0
    for site, chains in found.items():
        if site.endswith("_decentered"):
            continue
        draws = columns(name, site, np.concatenate(np.asarray(chains)))
        sites[site] = [[float(f"{v:.6g}") for v in row] for row in (draws.mean(0), draws.std(0))]
        chains = draws.reshape(4, -1, draws.shape[1])
        least = min(least, numpyro.diagnostics.effective_sample_size(chains).min())
        r_hat = max(r_hat, numpyro.diagnostics.split_gelman_rubin(chains).max())
    quality = {
        "least_ess": round(least),
        "r_hat": round(r_hat, 4),
        "divergences": divergences,
    }
    print(name, quality, flush=True)
    REFERENCES.mkdir(exist_ok=True)
    text = json.dumps(quality | {"sites": sites}, separators=(",", ":"))
    (REFERENCES / f"{name}.json").write_text(text + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="model")
    parser.add_argument("--data", type=Path, required=True)
    options = parser.parse_args()
    numpyro.set_host_device_count(4)
    numpyro.enable_x64()
    for name in options.names or [*RECIPES, "uk_drivers"]:
        make_reference(name, options.data)


if __name__ == "__main__":
    main()
