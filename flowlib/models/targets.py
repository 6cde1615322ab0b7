"""For code above the core that needs more of a target's model than the protocol gives."""

from flowlib.models.density import Reparams
from flowlib.models.interface import NumPyroPosterior
from flowlib.targets.base import Target


def posterior_of(target: Target) -> NumPyroPosterior | None:
    """A target's NumPyro model, or None for a plain target."""
    return target.posterior if isinstance(target.posterior, NumPyroPosterior) else None


def in_reparams(target: Target, reparams: Reparams) -> Target:
    """A model's posterior in these coordinates. A plain target has no others."""
    posterior = posterior_of(target)
    if posterior is None or not (reparams or posterior.reparams):
        return target
    return Target.of_posterior(posterior.with_reparams(reparams))


def check_no_arguments(args: object, kwargs: object) -> None:
    """Refuse a model's arguments where a target was given in the model's place."""
    if kwargs or not isinstance(args, tuple | list) or len(args):
        raise TypeError("model_args and model_kwargs go with a model. A Target has its own args.")
