"""Exact draws stay exact under each of the kernel's moves, through a flow that fits badly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import flowlib
from flowlib.fitting.regression.proposal import Proposal
from flowlib.flows.triangular import Triangular
from flowlib.inference import moving
from flowlib.inference.config import Config
from flowlib.inference.evaluation import Evaluator
from flowlib.inference.kernel import Moves
from flowlib.inference.meter import Meter
from flowlib.inference.symmetry import Symmetry
from flowlib.sampling import chains, splitmix, trees
from flowlib.sampling.kernel import Kernel
from flowlib.sampling.tuning import Tuning

TARGET = flowlib.Target(lambda x: -jnp.sum(x**2) / 2, 2)
MOVES = {
    "trees": Moves(),
    "short trees": Moves(max_leapfrogs=2, short_share=0.5),
    "jumps": Moves(jumps=2, heavy_share=0.3, tree_period=100),
    "swaps": Moves(swaps=2, tree_period=100),
    "all": Moves(jumps=1, swaps=1, tree_period=2, heavy_share=0.1),
}


@pytest.mark.parametrize("moves", MOVES)
@pytest.mark.parametrize("folded", [False, True])
def test_the_target_is_invariant(moves, folded, x64):
    rng = np.random.default_rng(0)
    parts = [
        Triangular.gaussian(np.array([1.0, 0]), np.array([[0.5, 0], [0.4, 2]])),
        Triangular.gaussian(np.array([-0.5, 1]), np.array([[1.5, 0], [0, 0.4]])),
    ]
    proposal, x = (
        Proposal.of(parts, np.array([0.8, 0.2]), order=[1, 0]),
        rng.normal(size=(20_000, 2)),
    )
    symmetry = (
        Symmetry((), np.array([[True, False]]), np.array([0])) if folded else Symmetry.none(2)
    )
    x, evaluator = symmetry.fold(TARGET, x), Evaluator.of(TARGET, Config(), Meter())
    moved = moving.move(rng, evaluator, symmetry, proposal, MOVES[moves], 0.6, x, 6).x
    assert (moved[:, -1] != moved[:, 0]).mean() > 0.2
    assert stats.kstest(moved[:, -1, 0], "halfnorm" if folded else "norm").pvalue > 1e-3
    assert stats.kstest(np.sum(moved[:, -1] ** 2, axis=1), "chi2", (2,)).pvalue > 1e-3


def test_the_generator_gives_the_published_sequence(x64):
    """As Vigna's splitmix64.c does from the seed 1234567."""
    found = splitmix.stream(jnp.array([1234567, 0], np.uint32), jnp.arange(1, 4, dtype=np.uint64))
    assert found.tolist() == [6457827717110365317, 3203168211198807973, 9817491932198370423]


def test_split_and_folded_keys_give_independent_draws(x64):
    keys = jax.vmap(jax.random.fold_in, (None, 0))(
        splitmix.key(np.zeros(2, np.uint32)), np.arange(50_000)
    )
    children = jax.vmap(jax.random.split)(keys)
    draws = np.array([jax.vmap(jax.random.uniform)(own) for own in (keys, *children.T)])
    assert stats.kstest(draws.ravel(), "uniform").pvalue > 1e-3
    correlations = np.corrcoef([*draws[:, 1:], *draws[:, :-1]]) - np.eye(6)
    assert np.abs(correlations).max() < 4 / np.sqrt(50_000)


@pytest.mark.parametrize("limit, depth", [(1, 1), (2, 1), (8, 3), (32, 5), (2**20, 10)])
def test_a_tree_stops_at_a_limit_that_is_data(limit, depth, x64):
    """Steps this short never make a U-turn, so every tree runs to its limit."""
    proposal = Proposal.of([Triangular.gaussian(np.zeros(2), np.ones(2))])
    rng, evaluator = np.random.default_rng(0), Evaluator.of(TARGET, Config(), Meter())
    moves, x = Moves(max_leapfrogs=limit), np.ones((1, 2))
    moved = moving.move(rng, evaluator, Symmetry.none(2), proposal, moves, 1e-6, x, 5)
    assert (moved.info.tree_depth == depth).all()
    assert (moved.info.n_steps[:, 1:] == 2**depth - 1).all()


@pytest.mark.parametrize("jumps, tree_period", [(False, 1), (True, 1), (True, 100)])
def test_the_kernel_of_neutra_leaves_the_pullback_invariant(jumps, tree_period, x64):
    flow, rng = flowlib.flows.Affine([0.5, 0.0], [0.7, 1.6]), np.random.default_rng(0)
    kernel = Kernel(TARGET.density, flow, max_tree_depth=3, jumps=jumps, tree_period=tree_period)
    z = flow.inverse(rng.normal(size=(20_000, 2)))
    _, trace = chains.advance(rng, kernel, Tuning.start(0.6, np.ones((2, 2))), z, 6, work=1e3)
    x = flow.forward(trace.positions)
    assert (x[:, -1] != x[:, 0]).mean() > 0.5
    assert stats.kstest(np.ravel(x[:, -1]), "norm").pvalue > 1e-3


def test_a_tree_is_the_same_whether_or_not_its_first_gradient_was_known(key, x64):
    def log_density(z):
        return -jnp.sum(z**4)

    @jax.jit
    def grown(start):
        return trees.grow(key, log_density, start, 0.2, jnp.ones(2), 6)

    z = jnp.array([0.3, -1.0])
    known, known_tree = grown(trees.Point(z, log_density(z), -4 * z**3, jnp.array(True)))
    found, found_tree = grown(trees.Point.at(z, log_density(z)))
    np.testing.assert_allclose(found.position, known.position, rtol=1e-12)
    np.testing.assert_allclose(found.gradient, -4 * found.position**3)
    assert found_tree.n_steps - known_tree.n_steps in (1, 2)
