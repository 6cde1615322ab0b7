"""Prior predictive draws: what a model expects before it has seen any data."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from jax import Array

from flowlib.models import mistakes, prediction
from flowlib.models.arguments import Arguments
from flowlib.models.model import Model
from flowlib.models.targets import check_no_arguments, posterior_of
from flowlib.runtime import checks
from flowlib.targets.base import Target


def prior_predictive(
    key: Array,
    model: Callable[..., object] | Target,
    model_args: Sequence[object] = (),
    model_kwargs: Mapping[str, object] | None = None,
    num_samples: int = 1000,
) -> dict[str, np.ndarray]:
    """Draws of every site from the prior, each shaped (num_samples, *site shape).

    Observed sites are drawn too, and the sites after them see those draws. So the data may be
    passed just as they are to `infer`: they set the shapes, and nothing else.

        flowlib.prior_predictive(key, model, (x, y))["y"]

    Args:
        key: A JAX key.
        model: A NumPyro model, or a `Target` that was made from one.
        model_args: The model's positional arguments.
        model_kwargs: Its keyword arguments.
        num_samples: How many draws to make.

    Raises:
        ModelError: If the prior cannot be drawn from, as when it is improper, or when a `factor`
            depends on the draws.
    """
    rng = checks.generator(key)
    if not isinstance(model, Target):
        with_data = Model(model, Arguments.of(model_args, model_kwargs), predicting=True)
        return prediction.from_prior(rng, with_data, num_samples)

    posterior = posterior_of(model)
    if posterior is None:
        raise TypeError("prior_predictive needs a NumPyro model, and a plain Target has no prior.")
    check_no_arguments(model_args, model_kwargs)
    mistakes.check_unchanged(posterior)
    return prediction.from_prior(rng, posterior.model, num_samples)
