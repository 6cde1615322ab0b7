"""Models in the manner of NumPyro's examples and tutorials, on simulated data.

Each is judged by a long run of NumPyro's own NUTS, whose moments are kept in benchmarks/results.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.experimental.ode import odeint
from numpyro import deterministic, factor, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions.transforms import OrderedTransform
from scipy.special import expit

from benchmarks import stored
from benchmarks.cases import Case, Draws, moment_error


def _ordered(scale: float, size: int) -> dist.Distribution:
    return dist.TransformedDistribution(dist.Normal(0, scale).expand([size]), OrderedTransform())


def _squared_exponential(x, height, length):
    return height**2 * jnp.exp(-(((x[:, None] - x) / length) ** 2) / 2)


def gaussian_process(rng):
    x = np.sort(rng.uniform(-2, 2, 50))
    y = np.sin(2 * x) + 0.3 * x + rng.normal(0, 0.2, 50)

    def model():
        height, length, noise = (sample(n, dist.LogNormal(0, 2)) for n in ("h", "l", "noise"))
        covariance = _squared_exponential(x, height, length) + (noise**2 + 1e-6) * jnp.eye(50)
        sample("y", dist.MultivariateNormal(0, covariance), obs=y)

    return model


def latent_gaussian_process(rng):
    x = np.linspace(0, 5, 30)
    y = rng.poisson(np.exp(1.5 + np.sin(1.5 * x)))

    def model():
        height, length = sample("h", dist.HalfNormal(2)), sample("l", dist.InverseGamma(5, 5))
        covariance = _squared_exponential(x, height, length) + 1e-4 * jnp.eye(30)
        f = sample("f", dist.MultivariateNormal(sample("mean", dist.Normal(0, 2)), covariance))
        sample("y", dist.Poisson(jnp.exp(f)).to_event(1), obs=y)

    def whitened():
        height, length = sample("h", dist.HalfNormal(2)), sample("l", dist.InverseGamma(5, 5))
        root = jnp.linalg.cholesky(_squared_exponential(x, height, length) + 1e-4 * jnp.eye(30))
        noise = sample("_noise", dist.Normal().expand([30]).to_event(1))
        f = deterministic("f", sample("mean", dist.Normal(0, 2)) + root @ noise)
        sample("y", dist.Poisson(jnp.exp(f)).to_event(1), obs=y)

    return model, whitened


def stochastic_volatility(rng):
    returns = np.exp(np.cumsum(rng.normal(0, 0.15, 200))) * rng.standard_t(8, 200)

    def model():
        s = sample("s", dist.GaussianRandomWalk(sample("step", dist.Exponential(10)), 200))
        sample("r", dist.StudentT(sample("nu", dist.Exponential(0.1)), 0, jnp.exp(s)), obs=returns)

    return model


def local_level(rng):
    y = np.cumsum(rng.normal(0, 0.5, 80)) + rng.normal(0, 1, 80)

    def model():
        drift, noise = sample("drift", dist.HalfNormal(1)), sample("noise", dist.HalfNormal(2))

        def step(level, seen):
            level = sample("level", dist.Normal(level, drift))
            sample("y", dist.Normal(level, noise), obs=seen)
            return level, None

        scan(step, sample("start", dist.Normal(0, 3)), y)

    return model


def exponential_smoothing(rng):
    y = np.cumsum(rng.normal(0.2, 0.5, 120)) + rng.normal(0, 1, 120)

    def model():
        gain, trend = sample("gain", dist.Beta(1, 1)), sample("trend", dist.Normal())
        noise = sample("noise", dist.HalfNormal(2))

        def step(level, _):
            seen = sample("y", dist.Normal(level + trend, noise))
            return gain * seen + (1 - gain) * (level + trend), None

        with handlers.condition(data={"y": jnp.asarray(y)}):
            scan(step, sample("start", dist.Normal(0, 3)), None, length=len(y))

    return model


def _switching_series(rng, length):
    return rng.normal(np.where(np.cumsum(rng.random(length) < 0.15) % 2, 2.0, -1.0), 0.8)


def hidden_markov_by_hand(rng):
    y = _switching_series(rng, 150)

    def model():
        moves = jnp.log(sample("moves", dist.Dirichlet(np.ones(2)).expand([2]).to_event(1)))
        emission = dist.Normal(sample("means", _ordered(2, 2)), sample("sd", dist.HalfNormal(2)))

        def forward(known, seen):
            return jax.nn.logsumexp(known[:, None] + moves, 0) + emission.log_prob(seen), None

        factor("y", jax.nn.logsumexp(jax.lax.scan(forward, jnp.log(jnp.full(2, 0.5)), y)[0]))

    return model


def hidden_markov_enumerated(rng):
    y = _switching_series(rng, 60)

    def model():
        moves = sample("moves", dist.Dirichlet(np.ones(2)).expand([2]).to_event(1))
        means = sample("means", _ordered(2, 2))

        def step(state, seen):
            state = sample("state", dist.Categorical(moves[state]), infer={"enumerate": "parallel"})
            sample("y", dist.Normal(means[state], 0.8), obs=seen)
            return state, None

        scan(step, 0, y)

    return model


def ordinal_regression(rng):
    x = rng.normal(size=150)
    y = np.digitize(1.2 * x + rng.logistic(size=150), [-1.5, 0, 2])

    def model():
        slope, cuts = sample("slope", dist.Normal(0, 3)), sample("cuts", _ordered(2, 3))
        with plate("row", len(y)):
            sample("y", dist.OrderedLogistic(slope * x, cuts), obs=y)

    return model


def censored_survival(rng):
    treated = rng.integers(2, size=100)
    lives = np.exp(0.7 * treated) * rng.weibull(1.5, 100)
    times, died = np.minimum(lives, 2), lives < 2

    def model():
        scale = jnp.exp(sample("base", dist.Normal(0, 2)) + sample("b", dist.Normal()) * treated)
        shape = sample("shape", dist.Gamma(2, 1))
        with plate("patient", len(times)):
            sample("death", dist.Weibull(scale, shape).mask(died), obs=times)
            with handlers.mask(mask=~died):
                factor("survival", -((times / scale) ** shape))

    return model


def truncated_regression(rng):
    x = rng.normal(size=300)
    y = 0.5 + x + rng.normal(size=300)
    x, y = x[y > 0], y[y > 0]

    def model():
        mean = sample("a", dist.Normal(0, 3)) + sample("b", dist.Normal(0, 3)) * x
        sample("y", dist.TruncatedNormal(mean, sample("sd", dist.HalfNormal(2)), low=0), obs=y)

    return model


def imputation(rng):
    age = rng.normal(0.5, 1, 120)
    y, missing = rng.random(120) < expit(1 - 1.5 * age), np.arange(0, 120, 5)
    age[missing] = np.nan

    def model():
        ages = dist.Normal(sample("mean", dist.Normal()), sample("sd", dist.HalfNormal(2)))
        guesses = sample("guesses", ages.expand([len(missing)]).mask(False))
        whole = sample("age", ages, obs=jnp.asarray(age).at[missing].set(guesses))
        logits = sample("a", dist.Normal(0, 2)) + sample("b", dist.Normal(0, 2)) * whole
        sample("y", dist.Bernoulli(logits=logits), obs=y)

    return model


def predator_and_prey(rng):
    def change(z, t, rates):
        return z * jnp.stack([rates[0] - rates[1] * z[1], rates[3] * z[0] - rates[2]])

    def solve(start, rates):
        return odeint(change, start, jnp.arange(16.0), rates, rtol=1e-6, atol=1e-5, mxstep=1000)

    truth = solve(jnp.array([30.0, 5.0]), jnp.array([0.55, 0.028, 0.8, 0.024]))
    y = np.round(np.asarray(truth, float) * rng.lognormal(0, 0.2, (16, 2)), 1)

    def model():
        start = sample("start", dist.LogNormal(np.log(10), 1).expand([2]))
        usual = np.array([1, 0.05, 1, 0.05])
        rates = sample("rates", dist.TruncatedNormal(usual, np.array([0.5, 0.05] * 2), low=0))
        noise = sample("noise", dist.LogNormal(-1, 1).expand([2]))
        sample("y", dist.LogNormal(jnp.log(solve(start, rates)), noise), obs=y)

    return model


def flax_network(rng):
    from flax import nnx
    from numpyro.contrib.module import random_nnx_module

    x = np.linspace(-2, 2, 40)[:, None]
    y, rngs = np.sin(1.5 * x[:, 0]) + rng.normal(0, 0.3, 40), nnx.Rngs(0)
    layers = nnx.Sequential(nnx.Linear(1, 4, rngs=rngs), jnp.tanh, nnx.Linear(4, 1, rngs=rngs))

    def model():
        curve = deterministic("curve", random_nnx_module("_net", layers, dist.Normal())(x)[:, 0])
        sample("y", dist.Normal(curve, sample("noise", dist.HalfNormal(1))), obs=y)

    return model


def zero_inflated_counts(rng):
    x = rng.normal(size=(200, 2))
    y = rng.poisson(np.exp(1 + x @ [0.5, -0.3])) * (rng.random(200) > expit(x[:, 0] - 1))

    def model():
        rate = jnp.exp(sample("a", dist.Normal()) + x @ sample("b", dist.Normal().expand([2])))
        gate = jax.nn.sigmoid(sample("c", dist.Normal()) + sample("d", dist.Normal()) * x[:, 0])
        with plate("row", len(y)):
            sample("y", dist.ZeroInflatedPoisson(gate, rate), obs=y)

    return model


def batting_averages(rng):
    hits = rng.binomial(45, rng.beta(8, 22, 18))

    def model():
        mean, size = sample("mean", dist.Uniform()), sample("size", dist.Pareto(1, 1.5))
        with plate("player", len(hits)):
            skill = sample("skill", dist.Beta(mean * size, (1 - mean) * size))
            sample("hits", dist.Binomial(45, skill), obs=hits)

    return model


def item_response(rng):
    logits = rng.lognormal(0, 0.3, 10) * (rng.normal(size=(60, 1)) - rng.normal(size=10))
    y = rng.random(logits.shape) < expit(logits)

    def model():
        with (items := plate("item", 10, dim=-1)):
            sharp, hard = sample("sharp", dist.LogNormal(0, 0.5)), sample("hard", dist.Normal(0, 2))
        with plate("pupil", 60, dim=-2):
            ability = sample("ability", dist.Normal())
            with items:
                sample("y", dist.Bernoulli(logits=sharp * (ability - hard)), obs=y)

    return model


def occupancy(rng):
    cover = rng.normal(size=80)
    seen = rng.binomial(4, 0.4 * (rng.random(80) < expit(0.5 + cover)))

    def model():
        logits = sample("a", dist.Normal(0, 1.5)) + sample("b", dist.Normal(0, 1.5)) * cover
        detection = sample("detection", dist.Beta(1, 1))
        with plate("site", len(seen)):
            there = sample("there", dist.Bernoulli(logits=logits), infer={"enumerate": "parallel"})
            sample("seen", dist.Binomial(4, there * detection), obs=seen)

    return model


def correlated_outcomes(rng):
    y = rng.standard_t(5, (60, 3)) @ np.array([[1, 0.6, -0.3], [0, 0.8, 0.5], [0, 0, 2.0]])

    def model():
        scales = sample("scales", dist.HalfCauchy(1).expand([3]).to_event(1))
        root = scales[:, None] * sample("root", dist.LKJCholesky(3, 2.0))
        with plate("row", len(y)):
            sample("y", dist.MultivariateStudentT(5, jnp.zeros(3), root), obs=y)

    return model


MODELS = {
    build.__name__: build
    for build in (
        gaussian_process, latent_gaussian_process, stochastic_volatility, local_level,
        exponential_smoothing, hidden_markov_by_hand, hidden_markov_enumerated, ordinal_regression,
        censored_survival, truncated_regression, imputation, predator_and_prey, flax_network,
        zero_inflated_counts, batting_averages, item_response, occupancy, correlated_outcomes,
    )
}  # fmt: skip


def _forms(name: str) -> tuple:
    """The model as people write it, and last the form of it that suits NUTS."""
    built = MODELS[name](np.random.default_rng(0))
    return built if isinstance(built, tuple) else (built,)


def by_nuts(name: str) -> dict:
    """The moments of each site, or of its logarithm if it is positive. A name that starts with an
    underscore is left out: it is not identified, or not in the model as written."""
    numpyro.set_host_device_count(4)
    model = _forms(name)[-1]
    numpyro.enable_x64()
    starts = numpyro.infer.init_to_median(num_samples=100)
    kernel = numpyro.infer.NUTS(model, target_accept_prob=0.95, init_strategy=starts)
    run = numpyro.infer.MCMC(
        kernel, num_warmup=1000, num_samples=5000, num_chains=4, progress_bar=False
    )
    run.run(jax.random.key(0))
    sites, least = {}, np.inf
    for site, chains in run.get_samples(group_by_chain=True).items():
        if not site.startswith("_"):
            chains = np.asarray(chains).reshape(4, 5000, -1)
            varies, logged = chains.std((0, 1)) > 1e-12, bool((chains > 0).all())
            chains = (np.log(chains) if logged else chains)[..., varies]
            moments = chains.mean((0, 1)).tolist(), chains.std((0, 1)).tolist()
            sites[site] = [logged, varies.tolist(), *moments]
            least = min(least, numpyro.diagnostics.effective_sample_size(chains).min())
    return {"sites": sites, "least_ess": least}


def load(name: str) -> Case:
    def judge(draws: Draws) -> float:
        if (reference := stored.read(f"nuts_{name}", False)) is None:
            reference = stored.in_process("benchmarks.tutorials", "by_nuts", name)
            stored.write(f"nuts_{name}", reference, False)
        errors = []
        for site, (logged, varies, mean, sd) in reference["sites"].items():
            rows = draws[site].reshape(len(draws[site]), -1)[:, varies]
            errors.append(moment_error(np.log(rows) if logged else rows, mean, np.array(sd)))
        return max(errors)

    return Case(_forms(name)[0], judge)
