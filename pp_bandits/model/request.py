"""How a model of normal rewards asks for its prior, or its noise, to be taken from the rewards.

The request travels in the model's trace, so a subclass or a function that calls the model makes it
too. `pp_bandits.units` answers it.
"""

from contextvars import ContextVar
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pp_bandits.core.contracts import Model

WEIGHTS = "weights"
NOISE = "noise"
"""The roles of the latent sites."""

_is_being_fitted = ContextVar("is_being_fitted", default=False)


class Request(NamedTuple):
    """A row's reward is normal round `inputs @ weights`. None stands for what is to be taken."""

    inputs: Array
    arm: Array
    prior_sd: ArrayLike | None
    noise: ArrayLike | None

    def of_first_row(self) -> dict[str, Array]:
        given = {"inputs": self.inputs[0], "prior_sd": self.prior_sd, "noise": self.noise}
        return {name: jnp.asarray(each, float) for name, each in given.items() if each is not None}


def is_being_fitted() -> bool:
    """False where a model is run by itself, and so has no rewards to go by."""
    return _is_being_fitted.get()


def as_fitted(model: Model) -> Model:
    """The model, which takes exactly `x, arm, reward`, with its requests switched on."""

    def fitted(x: Array, arm: Array, reward: Array | None = None) -> None:
        token = _is_being_fitted.set(True)
        try:
            model(x, arm, reward)
        finally:
            _is_being_fitted.reset(token)

    return fitted
