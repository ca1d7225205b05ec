"""What the methods that end in one Gaussian share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from pp_bandits.core import validate
from pp_bandits.gaussian.newton import Optimum
from pp_bandits.inference import posteriors
from pp_bandits.inference.base import Inference
from pp_bandits.inference.schedule import GaussianState, Solver, advance
from pp_bandits.model.proof import MAX_PARAMETERS
from pp_bandits.model.rows import Rows, normalised
from pp_bandits.model.target import Target


def require_dense(target: Target) -> None:
    if target.size > MAX_PARAMETERS:
        raise ValueError(
            f"the model has {target.size:,} parameters; the limit is {MAX_PARAMETERS:,} for a "
            "method with a full covariance, so use SVI(AutoNormal)"
        )


def unsuited(target: Target) -> str:
    """Why one Gaussian would mislead. A policy refuses such a model, and `pb.fit` warns."""
    return (
        f"the scale of {target.scales[0].effects!r} is learned, so no one Gaussian is near the "
        "posterior; use NUTS, or fix the scale; with up to three scales, NestedLaplace is faster "
        "than NUTS"
    )


@dataclass(frozen=True, kw_only=True)
class GaussianMethod(Inference):
    """A subclass says which Gaussian it wants, with the `fit` of a `Solver`."""

    exact: bool = False
    restarts: int = 4
    max_steps: int = 60
    forgets: ClassVar[bool] = True
    _fit: ClassVar[Callable[..., Optimum]]
    _name: ClassVar[str]

    def __post_init__(self) -> None:
        validate.whole("restarts", self.restarts, low=0, high=256)
        validate.whole("max_steps", self.max_steps)

    def lanes(self, target: Target) -> int:
        return 1

    def path(self, target: Target) -> str:
        return f"{self._name}-{target.structure.name}"

    def init(self, target: Target, key: Array) -> GaussianState:
        require_dense(target)
        state = GaussianState.at(target.structure.start(key), target.n_arms)
        return state._replace(unsuited_fits=jnp.int32(1) if target.scales else None)

    def refit(self, target: Target, state: GaussianState, rows: Rows, key: Array) -> GaussianState:
        solver = Solver(self._fit, True, min(2 * self.restarts, 256), self.max_steps)
        return advance(solver, target.structure, state, normalised(rows), jnp.int32(0), key)

    def extend(
        self, target: Target, state: GaussianState, rows: Rows, first: Array, key: Array
    ) -> GaussianState:
        if target.scales:
            raise ValueError(f"{type(self).__name__} cannot fit this model: {unsuited(target)}")
        if self.exact or target.window or (target.discount and not target.structure.convex):
            return GaussianMethod.refit(self, target, state, target.remembered(rows), key)
        solver = Solver(self._fit, False, self.restarts, self.max_steps)
        arguments = normalised(rows), jnp.asarray(first, jnp.int32), key, target.discount
        return advance(solver, target.structure, state, *arguments, target.memory)

    def draw(self, target: Target, state: GaussianState, key: Array) -> Array:
        return state.gaussian.draw(key)

    def log_prob(self, target: Target, state: GaussianState, theta: Array) -> Array:
        """Return the Gaussian's log density, up to a constant.

        Args:
            target: The model.
            state: The posterior's state.
            theta: The unconstrained parameters, `[size]`.
        """
        return -(state.gaussian.whiten(theta) ** 2).sum() / 2

    def posterior(self, target: Target, state: GaussianState) -> posteriors.Gaussian:
        return posteriors.Gaussian(**vars(state.gaussian), at_mode=self._name == "laplace")
