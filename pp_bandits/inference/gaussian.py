"""The base class of methods that end in one Gaussian, which gives their `fit` the schedule."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from pp_bandits.core import validate
from pp_bandits.core.runtime import on_cpu
from pp_bandits.gaussian.newton import Optimum
from pp_bandits.inference import posteriors
from pp_bandits.inference.base import Inference
from pp_bandits.inference.block import Block, Purpose
from pp_bandits.inference.fading import fade
from pp_bandits.inference.refits import Refit, carry_out
from pp_bandits.inference.schedule import GaussianState, plan
from pp_bandits.model.proof import MAX_PARAMETERS
from pp_bandits.model.rows import Rows, normalised
from pp_bandits.model.target import Target

MOST_RESTARTS = 256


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
    """The base class of methods whose posterior is one Gaussian. A subclass writes only `fit`.

    It then works in `pb.fit`, and in a policy at a cost linear in the rows. Most refits are folds,
    in which `fit` is given the new rows alone, with its last answer as their prior. It is given
    all the rows whenever they have grown by a tenth, or a fold fails or moves far.

    Args:
        exact: Whether every refit of a policy visits all the rows, at a quadratic cost.
        restarts: The number of fits from draws of the prior, in search of a better mode, made
            whenever the rows have grown by half. A GLM has one mode, and needs none.
        max_steps: The number of steps after which a built-in's `fit` counts as failed.

    Examples:
        This method takes one Newton step, which is exact for a linear model.

        >>> class OneStep(pb.GaussianMethod):
        ...     def fit(self, block):
        ...         _, gradient, hessian = block.derivatives(block.mean)
        ...         covariance = jnp.linalg.inv(hessian)
        ...         return block.fitted(block.mean - covariance @ gradient, covariance)
        >>> model = pb.models.Linear(1, 1, prior_scale=1, noise=1)
        >>> log = pb.as_log(x=np.ones((3, 1)), arm=[0, 0, 0], reward=[1, 1, 1], n_arms=1)
        >>> round(float(pb.fit(model, OneStep(), log)["posterior"]["w"].std()), 1)
        0.5
    """

    exact: bool = False
    restarts: int = 4
    max_steps: int = 60
    forgets: ClassVar[bool] = True

    def __post_init__(self) -> None:
        validate.whole("restarts", self.restarts, low=0, high=MOST_RESTARTS)
        validate.whole("max_steps", self.max_steps)

    @abstractmethod
    def fit(self, block: Block) -> Optimum:
        """Return the Gaussian for one block, from `block.fitted` or from another method's `fit`.

        The result has the attributes `mean`, `covariance` and `converged`.

        Args:
            block: A block of `theta`, with its energy and its last fit.
        """

    def lanes(self, target: Target) -> int:
        return 1

    def path(self, target: Target) -> str:
        return f"{type(self).__name__}-{target.structure.name}"

    def init(self, target: Target, key: Array) -> GaussianState:
        require_dense(target)
        state = GaussianState.at(target.structure.start(key), target.n_arms)
        return state._replace(unsuited_fits=jnp.int32(1) if target.scales else None)

    def refit(self, target: Target, state: GaussianState, rows: Rows, key: Array) -> GaussianState:
        refit = Refit(
            structure=target.structure,
            rows=normalised(rows),
            first=jnp.int32(0),
            oldest=jnp.int32(0),
            key=key,
            purpose=Purpose.EXACT,
            searches=0 if target.structure.convex else min(2 * self.restarts, MOST_RESTARTS),
            max_steps=self.max_steps,
            fold_rows=_fold_rows(target),
        )
        return _advance(self, refit, state)

    def extend(
        self, target: Target, state: GaussianState, rows: Rows, first: Array, key: Array
    ) -> GaussianState:
        if target.scales:
            raise ValueError(f"{type(self).__name__} cannot fit this model: {unsuited(target)}")
        structure = target.structure
        if self.exact or target.window or (target.discount and not structure.convex):
            return GaussianMethod.refit(self, target, state, target.remembered(rows), key)

        rows = normalised(rows)
        first = jnp.asarray(first, jnp.int32)
        oldest = jnp.int32(0)
        if target.discount:
            faded = fade(structure, state.latest, rows, first, target.discount, target.memory)
            state = state._replace(latest=faded.fit)
            rows = faded.rows
            oldest = faded.oldest
        refit = Refit(
            structure=structure,
            rows=rows,
            first=first,
            oldest=oldest,
            key=key,
            purpose=Purpose.LOOP,
            searches=0 if structure.convex else self.restarts,
            max_steps=self.max_steps,
            fold_rows=_fold_rows(target),
        )
        return _advance(self, refit, state, target.discount)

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
        return posteriors.Gaussian(**vars(state.gaussian))


def _advance(
    method: GaussianMethod, refit: Refit, state: GaussianState, discount: float | None = None
) -> GaussianState:
    """Plan what each block is to do, and carry that out with the method's `fit`."""

    def fit(block: Block) -> Optimum:
        optimum = method.fit(block)
        if not isinstance(optimum, Optimum):
            name = type(method).__name__
            raise ValueError(f"{name}.fit must return block.fitted(mean, covariance)")
        return optimum

    work = plan(
        state,
        refit.rows,
        refit.first,
        discount,
        searches=refit.searches > 0,
        fold_rows=refit.fold_rows,
    )
    return carry_out(work, fit, refit, state)


def _fold_rows(target: Target) -> int | None:
    """A GPU waits for the host in a loop of varying length, so its folds have one size."""
    return None if on_cpu() else target.refit_every
