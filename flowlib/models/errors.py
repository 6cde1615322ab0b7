"""Saying why a model or a log density cannot be used."""

import jax


class ModelError(ValueError):
    """A model that flowlib cannot sample, for a reason that the message names."""


class NoGradient(ModelError):
    """A log density with a step that JAX can differentiate in neither mode."""


def explain(what: str, error: Exception, where: str) -> str:
    """One line on why a user's function failed."""
    cause = str(error).strip().partition("\n")[0]
    advice = ""
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        advice = (
            " Use jax.numpy on latent values and on arrays that they index, and jnp.where in "
            "place of `if`."
        )
    return f"{what} raised {type(error).__name__} {where}: {cause}{advice}"
