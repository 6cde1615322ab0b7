"""`predict` beside NumPyro's own sampler, for every distribution it has.

Nearly all of the time goes into compiling samplers, so each is compiled as seldom as can be.
"""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats

import flowlib
from tests.running import KEY

pytestmark = pytest.mark.slow

PAIR, MATRIX = jnp.array([0.4, 0.6]), jnp.array([[1.0, 0.3], [0.3, 1.0]])
CHOICE = dist.Categorical(PAIR)


def drift(state, time):
    return -state, 1.0


# Each family by name, as a function of one positive number.
FAMILIES = {
    "AsymmetricLaplace": lambda a: (a, 1.0, 2.0),
    "AsymmetricLaplaceQuantile": lambda a: (a, 1.0, 0.3),
    "BernoulliLogits": lambda a: (a - 2,),
    "BernoulliProbs": lambda a: (a / (2 + a),),
    "Beta": lambda a: (a, 2.0),
    "BetaBinomial": lambda a: (a, 2.0, 9),
    "BetaNegativeBinomial": lambda a: (a, 4.0, 3.0),
    "BetaProportion": lambda a: (0.3, a),
    "BinomialLogits": lambda a: (a - 2, 9),
    "BinomialProbs": lambda a: (a / (2 + a), 9),
    "CAR": lambda a: (a * PAIR, 0.5, 2.0, np.array([[0, 1.0], [1, 0]])),
    "CategoricalLogits": lambda a: (a * PAIR,),
    "CategoricalProbs": lambda a: (jax.nn.softmax(a * PAIR),),
    "Cauchy": lambda a: (a, 1.0),
    "Chi2": lambda a: (a,),
    "CirculantNormal": lambda a: (a * jnp.ones(3), jnp.array([1.0, 0.3, 0.3])),
    "Dagum": lambda a: (a, 2.0, 1.0),
    "Delta": lambda a: (a,),
    "Dirichlet": lambda a: (a + PAIR,),
    "DirichletMultinomial": lambda a: (a + PAIR, 9),
    "DiscreteUniform": lambda a: (0, 5),
    "DoublyTruncatedPowerLaw": lambda a: (-a, 1.0, 9.0),
    "EulerMaruyama": lambda a: (jnp.arange(3) / 4, drift, dist.Normal(a)),
    "ExpandedDistribution": lambda a: (dist.LogNormal(a), ()),
    "Exponential": lambda a: (a,),
    "FoldedDistribution": lambda a: (dist.Normal(a, 2),),
    "Gamma": lambda a: (a, 2.0),
    "GammaPoisson": lambda a: (a, 0.5),
    "GaussianCopula": lambda a: (dist.Normal(a * PAIR), MATRIX),
    "GaussianCopulaBeta": lambda a: (a + PAIR, 2 + PAIR, MATRIX),
    "GaussianRandomWalk": lambda a: (a, 3),
    "GaussianStateSpace": lambda a: (3, MATRIX / 2, a * MATRIX),
    "GeometricLogits": lambda a: (-a,),
    "GeometricProbs": lambda a: (1 / (2 + a),),
    "Gompertz": lambda a: (a, 2.0),
    "Gumbel": lambda a: (a, 1.0),
    "HalfCauchy": lambda a: (a,),
    "HalfNormal": lambda a: (a,),
    "HurdleGamma": lambda a: (0.3, a, 2.0),
    "HurdleLogNormal": lambda a: (0.3, a, 1.0),
    "HurdleLogits": lambda a: (dist.Poisson(a), -1.0),
    "HurdleNegativeBinomial2": lambda a: (0.3, a, 2.0),
    "HurdlePoisson": lambda a: (0.3, a),
    "HurdleProbs": lambda a: (dist.Gamma(a), 0.3),
    "Independent": lambda a: (dist.LogNormal(a * PAIR), 1),
    "IntervalCensoredDistribution": lambda a: (dist.Weibull(a, 2.0), False, False),
    "InverseGamma": lambda a: (a, 2.0),
    "InverseWishart": lambda a: (3 + a, MATRIX),
    "InverseWishartCholesky": lambda a: (3 + a, MATRIX),
    "Kumaraswamy": lambda a: (a, 2.0),
    "LKJ": lambda a: (2, a),
    "LKJCholesky": lambda a: (2, a),
    "Laplace": lambda a: (a, 1.0),
    "LeftCensoredDistribution": lambda a: (dist.LogNormal(a), False),
    "LeftTruncatedDistribution": lambda a: (dist.Normal(a), 1.0),
    "LeftTruncatedGamma": lambda a: (dist.Gamma(a), 1.0),
    "Levy": lambda a: (0.0, a),
    "LogNormal": lambda a: (a, 1.0),
    "LogUniform": lambda a: (0.1, a),
    "Logistic": lambda a: (a, 1.0),
    "LowRankMultivariateNormal": lambda a: (a * PAIR, jnp.ones((2, 1)), PAIR),
    "LowerTruncatedPowerLaw": lambda a: (-1 - a, 1.0),
    "MaskedDistribution": lambda a: (dist.LogNormal(a), True),
    "MatrixNormal": lambda a: (a * MATRIX, jnp.tril(MATRIX), jnp.tril(MATRIX)),
    "MixtureGeneral": lambda a: (CHOICE, [dist.Normal(a), dist.StudentT(4.0, -a)]),
    "MixtureSameFamily": lambda a: (CHOICE, dist.Normal(a * PAIR, 0.1)),
    "MultinomialLogits": lambda a: (a * PAIR, 9),
    "MultinomialProbs": lambda a: (jax.nn.softmax(a * PAIR), 9),
    "MultivariateNormal": lambda a: (a * PAIR, MATRIX),
    "MultivariateStudentT": lambda a: (4.0, a * PAIR, jnp.tril(MATRIX)),
    "NegativeBinomial2": lambda a: (a, 2.0),
    "NegativeBinomialLogits": lambda a: (a, 0.3),
    "NegativeBinomialProbs": lambda a: (a, 0.6),
    "Normal": lambda a: (a, 1.0),
    "OrderedLogistic": lambda a: (a, jnp.array([1.0, 3.0])),
    "Pareto": lambda a: (1.0, a),
    "Poisson": lambda a: (a,),
    "ProjectedNormal": lambda a: (a * PAIR,),
    "RelaxedBernoulliLogits": lambda a: (1.0, a - 2),
    "RightCensoredDistribution": lambda a: (dist.LogNormal(a), False),
    "RightTruncatedDistribution": lambda a: (dist.Normal(a), 3.0),
    "RightTruncatedGamma": lambda a: (dist.Gamma(a), 3.0),
    "SineBivariateVonMises": lambda a: (0.0, 1.0, a, 2.0, 0.5),
    "SineSkewed": lambda a: (dist.VonMises(jnp.zeros(1), a).to_event(1), jnp.array([0.3])),
    "SoftLaplace": lambda a: (a, 1.0),
    "StudentT": lambda a: (4.0, a, 1.0),
    "TransformedDistribution": lambda a: (dist.Normal(), dist.transforms.AffineTransform(a, 2.0)),
    "TruncatedPolyaGamma": lambda a: (),
    "TwoSidedTruncatedDistribution": lambda a: (dist.Cauchy(a), 0.0, 5.0),
    "TwoSidedTruncatedGamma": lambda a: (dist.Gamma(a), 0.5, 5.0),
    "Uniform": lambda a: (0.0, a),
    "VonMises": lambda a: (1.0, a),
    "Weibull": lambda a: (a, 2.0),
    "Wishart": lambda a: (3 + a, MATRIX),
    "WishartCholesky": lambda a: (3 + a, MATRIX),
    "ZeroInflatedLogits": lambda a: (dist.NegativeBinomial2(a, 2.0), -1.0),
    "ZeroInflatedPoisson": lambda a: (0.3, a),
    "ZeroInflatedProbs": lambda a: (dist.Poisson(a), 0.3),
    "ZeroSumNormal": lambda a: (a, (3,)),
}
NOT_DRAWN = {"Distribution", "ImproperUniform", "Unit"}
NEEDS_TFP = "GaussianCopulaBeta"  # to be drawn from
NOT_IN_A_SCAN = ["HurdleNegativeBinomial2", "MatrixNormal"]  # NumPyro cannot stack their steps
# One of each kind of event and of wrapper, for what treats all distributions of a kind alike.
KINDS = [
    "CategoricalLogits", "Delta", "Dirichlet", "ExpandedDistribution", "GaussianRandomWalk",
    "Independent", "LKJCholesky", "LeftCensoredDistribution", "MaskedDistribution",
    "MixtureSameFamily", "Normal", "TransformedDistribution", "TwoSidedTruncatedDistribution",
    "ZeroInflatedPoisson",
]  # fmt: skip
IN_A_SCAN = [name for name in FAMILIES if name not in [NEEDS_TFP, *NOT_IN_A_SCAN]]
ROWS = 3
FALSE_ALARMS = 1e-6  # for each comparison, of which there are a few thousand


def family(name, level):
    return getattr(dist, name)(*FAMILIES[name](level))


def model(name=None, where=None, y=None):
    level = numpyro.sample("level", dist.Uniform(1.5, 2.5))
    if where == "plate":
        with numpyro.plate("row", ROWS):
            numpyro.sample("y", family(name, level), obs=y)
    elif where == "scan":

        def step(time, seen):
            numpyro.sample("y", family(name, level + time), obs=seen)
            return time + 0.5, None

        scan(step, 0.0, y, length=ROWS)


@pytest.fixture(scope="module")
def result():
    return flowlib.nuts(KEY, flowlib.Target.from_numpyro(model), progress_bar=False)


def test_the_list_has_every_distribution():
    classes = inspect.getmembers(dist, inspect.isclass)
    every = {name for name, kind in classes if issubclass(kind, dist.Distribution)}
    assert every - NOT_DRAWN <= set(FAMILIES)


def assert_alike(ours, theirs):
    """Each entry has the same distribution, and each pair of entries the same rank correlation."""
    ours, theirs = (
        np.reshape(own, (len(theirs), -1)).astype("f").round(4) for own in (ours, theirs)
    )
    assert stats.ks_2samp(ours, theirs, method="asymp").pvalue.min() > FALSE_ALARMS
    varies = np.ptp(theirs, axis=0) > 1e-3
    first, second = (
        np.corrcoef(stats.rankdata(own[:, varies], axis=0).T) for own in (ours, theirs)
    )
    assert np.abs(first - second).max() < stats.norm.isf(FALSE_ALARMS) * np.sqrt(2 / len(ours))


@functools.partial(
    jax.jit, static_argnums=0, compiler_options={"xla_backend_optimization_level": 0}
)
def draw_each(name, levels):
    """NumPyro's draw of the family at each level, with no model or handler in between."""
    keys = jax.random.split(jax.random.key(1), levels.size)
    draws = jax.lax.map(lambda pair: family(name, pair[1]).sample(pair[0]), (keys, levels.ravel()))
    return draws.reshape(levels.shape + draws.shape[1:])


def assert_replicates_follow(result, name, where, offsets):
    theirs = np.asarray(draw_each(name, result.samples["level"].reshape(-1, 1) + offsets))
    ours = result.predict(KEY, (name, where, theirs[0]))["y"]
    assert ours.shape == (4, 1000, *theirs.shape[1:])
    assert_alike(ours, theirs)
    return theirs


@pytest.mark.parametrize("name", KINDS + NOT_IN_A_SCAN)
def test_replicates_in_a_plate_follow_numpyros(name, result):
    assert_replicates_follow(result, name, "plate", np.zeros(ROWS))


@pytest.mark.parametrize("name", IN_A_SCAN)
def test_replicates_in_a_scan_follow_numpyros(name, result):
    theirs = assert_replicates_follow(result, name, "scan", np.arange(ROWS) / 2)
    if name in KINDS:  # also with no data, which NumPyro itself then draws
        assert_alike(flowlib.prior_predictive(KEY, model, (name, "scan"), None, 4000)["y"], theirs)


@pytest.mark.parametrize(
    ("name", "where"),
    [(NEEDS_TFP, "plate"), (NEEDS_TFP, "scan"), *((name, "scan") for name in NOT_IN_A_SCAN)],
)
def test_where_numpyro_cannot_draw_flowlib_says_so(name, where, result):
    with pytest.raises(flowlib.ModelError):
        result.predict(KEY, (name, where))
