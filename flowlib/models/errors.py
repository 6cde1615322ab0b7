"""The exceptions that say why a model or a log density cannot be used."""


class ModelError(ValueError):
    """A model that flowlib cannot sample, for a reason that the message names."""


class NoGradient(ModelError):
    """A log density with a step that JAX can differentiate in neither forward nor reverse mode."""
