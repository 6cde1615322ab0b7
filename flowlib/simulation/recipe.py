"""How `fit_posterior` trains: every choice that depends on the number of networks.

Overfitting can only be seen on simulations that a network has not trained on. There are two ways to
set some aside, and `choose` picks one before training starts:

- With many simulations, `HoldOut` trains one network and keeps back a small validation set.
- With few, every row is needed both to train on and to validate with. `CrossValidation` trains
  several networks, each of which leaves out another fold, and the posterior averages them.
"""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from flowlib.fitting import loop
from flowlib.flows.compose import stack, unstack
from flowlib.runtime import checks
from flowlib.simulation import training, widening
from flowlib.simulation.committee import Encoders
from flowlib.simulation.frame import Frame
from flowlib.simulation.inputs import MIN_SIMULATIONS
from flowlib.simulation.network import Encoder
from flowlib.simulation.training import Fold, Model

COMMITTEE_SIZE = 5
# From this many simulations on, one network does as well as a committee, in a third of the time.
ENOUGH_FOR_ONE_NETWORK = 5000
MAX_FOLD_ROWS = 192  # of each fold, the rows on which its network is validated

# One network holds out enough rows to estimate its coverage, within these shares of all the rows.
WANTED_HELD_OUT = 250
MIN_HELD_OUT_SHARE = 0.05
MAX_HELD_OUT_SHARE = 0.25

# The margin is the strip just inside a bound, into which `Bounds` compresses whatever mass a flow
# puts beyond it. With few simulations that mass is large. So the margin's width is 50 / n of the
# prior's standard deviation, within limits.
MARGIN_ROWS = 50
MIN_MARGIN = 0.02
MAX_MARGIN = 0.15

Validator = Callable[[Model], float]
"""The validation loss of the weights so far."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe(abc.ABC):
    """The plan of one call of `fit_posterior`."""

    num_simulations: int
    num_networks: int
    num_held_out: int
    """The rows that no network trains on."""
    loss: loop.Objective
    """The training loss, on one minibatch."""
    num_steps: int
    patience: int
    """The validations with no gain after which training ends early."""
    weight_decay: float
    margin: float
    """The widest margin of the `Bounds` layer, in spreads of the prior."""
    allows_log_scale: bool = True
    """Whether a column of θ or x that spans decades is put on a logarithmic scale."""
    widens: bool = True
    """Whether the trained posterior is widened to its nominal coverage."""

    @abc.abstractmethod
    def folds(self, held_out: np.ndarray, kept: np.ndarray) -> list[np.ndarray]:
        """For each network, the indices of the rows on which it is validated."""

    @abc.abstractmethod
    def optimism(self, frame: Frame) -> float:
        """The expected squared residual of a new row about the frame, over that of a fold's row."""

    @abc.abstractmethod
    def validator(
        self, rng: np.random.Generator, folds: Sequence[Fold], optimism: float
    ) -> Validator | None:
        """The score by which the best weights are chosen, or None if no row is left out."""

    @abc.abstractmethod
    def combine(self, networks: Sequence[Model]) -> Model:
        """The networks as the one pytree that is trained."""

    @abc.abstractmethod
    def separate(self, combined: Model) -> Sequence[Model]:
        """The inverse of `combine`."""

    @abc.abstractmethod
    def encoder(self, combined: Model) -> Encoder | Encoders:
        """What encodes an observation for all of the networks."""


class HoldOut(Recipe):
    """One network, which is validated on rows that are kept out of the whole fit."""

    def folds(self, held_out: np.ndarray, kept: np.ndarray) -> list[np.ndarray]:
        return [held_out]

    def optimism(self, frame: Frame) -> float:
        return 1.0  # the frame's regression has not seen the held-out rows

    def validator(
        self, rng: np.random.Generator, folds: Sequence[Fold], optimism: float
    ) -> Validator | None:
        if not self.num_held_out:
            return None
        return training.validator(rng, folds[0])

    def combine(self, networks: Sequence[Model]) -> Model:
        return networks[0]

    def separate(self, combined: Model) -> Sequence[Model]:
        return [combined]

    def encoder(self, combined: Model) -> Encoder:
        return combined.encoder


class CrossValidation(Recipe):
    """K networks that train side by side. Network k is validated on every Kth row from the kth."""

    def folds(self, held_out: np.ndarray, kept: np.ndarray) -> list[np.ndarray]:
        stride = self.num_networks
        return [kept[first::stride][:MAX_FOLD_ROWS] for first in range(stride)]

    def optimism(self, frame: Frame) -> float:
        # The frame's regression has seen every row, so the folds lie nearer to it than new rows
        # will. The gap grows with the number of coefficients and covariances that it estimated.
        num_regressors, dim = frame.slope.shape
        return 1 + (2 * num_regressors + dim + 3) / self.num_simulations

    def validator(
        self, rng: np.random.Generator, folds: Sequence[Fold], optimism: float
    ) -> Validator:
        # The training loss would stop too soon, since it punishes the overconfidence that widening
        # takes away. So the score is the log density of the folds after widening.
        def loss_after_widening(combined: Model) -> float:
            return widening.measure(self.separate(combined), folds, optimism).loss

        return loss_after_widening

    def combine(self, networks: Sequence[Model]) -> Model:
        return stack(networks)

    def separate(self, combined: Model) -> Sequence[Model]:
        return unstack(combined)

    def encoder(self, combined: Model) -> Encoders:
        return Encoders(combined.encoder)


def choose(
    num_simulations: int,
    row_width: int,
    *,
    has_embedding: bool,
    resumes_format_1: bool,
    batch_size: int,
    num_networks: int | None,
    num_steps: int | None,
    patience: int | None,
    weight_decay: float | None,
    validation_fraction: float | None,
) -> Recipe:
    """The recipe for some data. The options from `batch_size` on are those of `fit_posterior`.

    Args:
        num_simulations: The rows of the data.
        row_width: The count of numbers in one θ and its x.
        has_embedding: Whether the user's own network summarises x.
        resumes_format_1: Whether the run goes on from a checkpoint of file format 1.
    """
    if resumes_format_1 and validation_fraction is None:
        validation_fraction = MIN_HELD_OUT_SHARE
    needs_one_network = has_embedding or validation_fraction is not None
    num_networks = _count_networks(num_networks, num_simulations, needs_one_network)

    margin = np.clip(MARGIN_ROWS / num_simulations, MIN_MARGIN, MAX_MARGIN)
    usual_decay = min(2500 / num_simulations, 0.5)
    recipe: Recipe
    if num_networks == 1:
        num_held_out = _count_held_out(validation_fraction, num_simulations)
        num_steps = _count_steps(num_steps, 50 * num_simulations**0.5, least=2000)
        recipe = HoldOut(
            num_simulations=num_simulations,
            num_networks=1,
            num_held_out=num_held_out,
            loss=training.Matching(batch_size),
            num_steps=num_steps,
            patience=_patience(patience, num_steps, least=8),
            weight_decay=_weight_decay(weight_decay, usual_decay),
            margin=margin,
            widens=num_held_out > 0,
        )
    else:
        num_steps = _count_steps(num_steps, 25 * num_simulations**0.5, least=400)
        # The more numbers a row has, the easier it is to memorise, and the more decay is needed.
        stronger_decay = np.clip(7 * row_width**2 / num_simulations, usual_decay, 3.0)
        recipe = CrossValidation(
            num_simulations=num_simulations,
            num_networks=num_networks,
            num_held_out=0,
            loss=training.CrossMatching(math.ceil(batch_size / 2), num_networks),
            num_steps=num_steps,
            patience=_patience(patience, num_steps, least=2),
            weight_decay=_weight_decay(weight_decay, float(stronger_decay)),
            margin=margin,
        )

    if resumes_format_1:
        # The weights in such a checkpoint only make sense in the units that they were trained in,
        # and the run must end as it would have if it had not been interrupted.
        return dataclasses.replace(recipe, margin=MIN_MARGIN, allows_log_scale=False, widens=False)
    return recipe


def _count_networks(given: int | None, num_simulations: int, needs_one: bool) -> int:
    if given is None:
        if needs_one or num_simulations >= ENOUGH_FOR_ONE_NETWORK:
            return 1
        return COMMITTEE_SIZE

    num_networks = checks.count("num_networks", given, most=MIN_SIMULATIONS)  # no fold is empty
    if num_networks > 1 and needs_one:
        raise ValueError(
            "embedding and validation_fraction are for one network. Leave num_networks out."
        )
    return num_networks


def _count_held_out(fraction: float | None, num_simulations: int) -> int:
    if fraction is None:
        wanted = WANTED_HELD_OUT / num_simulations
        fraction = float(np.clip(wanted, MIN_HELD_OUT_SHARE, MAX_HELD_OUT_SHARE))
    fraction = checks.number("validation_fraction", fraction, least=0, below=0.9)
    return min(math.ceil(fraction * num_simulations), training.MAX_HELD_OUT)


def _count_steps(given: int | None, usual: float, *, least: int) -> int:
    """The given steps, or the usual number to the nearest hundred."""
    if given is None:
        return int(np.clip(round(usual, -2), least, 100_000))
    return checks.count("num_steps", given)


def _patience(given: int | None, num_steps: int, *, least: int) -> int:
    """The given patience, or a third of the run's validations."""
    if given is None:
        return max(least, num_steps // (3 * loop.CHUNK))
    return checks.count("patience", given)


def _weight_decay(given: float | None, usual: float) -> float:
    if given is None:
        return usual
    return checks.number("weight_decay", given, least=0, below=10)
