"""The Laplace approximation (Bishop 2006, section 4.4), in unconstrained space.

The energy is minus the log posterior. Find its minimum, the mode, by Newton's method, and take the
curvature there: the posterior is about Normal(mode, inverse of the Hessian).

Derivatives are taken in `z`, where `theta = mean + root @ z` under the latest Gaussian, and
`root @ root.T` is its covariance. So each step also brings the curvature up to date, and the last
step leaves the answer.

`find_mode` is the algorithm. A block is a group of parameters that is independent of the rest, with
its rows. In a fold, only the new rows are fitted, with the last Gaussian as their prior.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.gaussian import newton
from pp_bandits.gaussian.blocks import Expansion, Gaussian
from pp_bandits.gaussian.newton import Curvature, NewtonStep, Optimum
from pp_bandits.inference import posteriors
from pp_bandits.inference.block import Block, Purpose
from pp_bandits.inference.gaussian import GaussianMethod
from pp_bandits.inference.schedule import GaussianState
from pp_bandits.internals.programs import kernel
from pp_bandits.kernels.linalg import matmul, matvec, vecmat
from pp_bandits.model.target import Target


def take_curvature(at: Gaussian, curvature: Curvature) -> Gaussian:
    """The Gaussian with the same mean, whose covariance is the inverse of the Hessian there."""
    return replace(at, root=matmul(at.root, curvature.inverse_factor))


def newton_step(
    expansion: Expansion, factor: Callable[[Array], Curvature], at: Gaussian
) -> NewtonStep:
    """The move `-inverse(Hessian) @ gradient`, from the mean of `at`.

    With `F = curvature.inverse_factor`, the inverse of the Hessian in `z` is `F @ F.T`.
    """
    energy, gradient, hessian = expansion(at)
    curvature = factor(hessian)
    gaussian = take_curvature(at, curvature)
    move_in_sds = -vecmat(gradient, curvature.inverse_factor)  # -F.T @ gradient
    return NewtonStep(
        gaussian=gaussian,
        energy=energy,
        curvature=curvature,
        move=matvec(gaussian.root, move_in_sds),
        decrement=(move_in_sds**2).sum(-1),
    )


def find_mode(block: Block, tolerance: float) -> Optimum:
    """Repeat Newton's step from the block's last fit, until one is within the tolerance.

    That last step is taken too, and the curvature is the one from where it began.
    """
    step = functools.partial(newton_step, block.expansion(), _factoring(block))
    limits = block.limits(tolerance, ONE_STEP_TOLERANCE)
    return newton.damped(step, block.start, limits, convex=block.structure.convex)


@dataclass(frozen=True, kw_only=True)
class Laplace(GaussianMethod):
    """The Laplace approximation: a Gaussian at the mode, in unconstrained space.

    It suits any smooth model without a learned hierarchy, and finds the mode by damped Newton
    steps. In a policy, it refits all the rows whenever they have grown by a tenth, or one arm's by
    half. In between, it updates the Gaussian from the new rows alone, at a cost linear in them.

    Args:
        exact: Whether every refit of a policy visits all the rows, at a quadratic cost. It is a
            check of the schedule.
        restarts: The number of searches from the prior for a better mode, made whenever the rows
            have grown by half. A GLM has one mode, and needs none.
        max_steps: The number of Newton steps after which a fit counts as failed.

    Examples:
        >>> log = pb.as_log(x=np.ones((20, 1)), arm=[0] * 20, reward=[0] * 20, n_arms=1)
        >>> fit = pb.fit(pb.models.Logistic(1, 1, prior_scale=5), pb.Laplace(), log)
        >>> fit.attrs["path"], fit["posterior"]["w"].dims
        ('laplace-glm', ('chain', 'draw', 'checkpoint', 'arm', 'feature'))
    """

    def fit(self, block: Block) -> Optimum:
        return laplace(block)

    def posterior(self, target: Target, state: GaussianState) -> posteriors.Gaussian:
        return posteriors.Gaussian(**vars(state.gaussian), at_mode=True)

    def path(self, target: Target) -> str:
        return f"laplace-{target.structure.name}"


# Tuning and shortcuts. A tolerance bounds the last step, in sds.

EXACT_TOLERANCE = 0.01
CONVEX_TOLERANCE = 0.12
NONCONVEX_TOLERANCE = 0.2
"""These two are for a policy's refits. Newton's error is about the square of its last step."""
SEARCH_TOLERANCE = 0.5
"""A search has only to tell one mode from another."""
ONE_STEP_TOLERANCE = 0.7
"""For the first step of a fold, whose energy is nearly quadratic."""


@kernel()
def laplace(block: Block) -> Optimum:
    """`find_mode`, unless the same step can be taken more cheaply for one new row at a time."""
    by_newton = functools.partial(find_mode, block, _tolerance(block))
    if block.is_fold is None:
        return by_newton()
    # Whether this is a fold is known only as it runs. If it is not, no row is taken singly.
    first_row = jnp.where(block.is_fold, block.first_row, block.rows.count)
    singly = block.structure.fold_singly(block.start, block.rows, first_row)
    if singly is None:
        return by_newton()
    gaussian, is_reliable = singly
    folded = Optimum.unknown(gaussian)._replace(converged=is_reliable)
    if block.purpose is Purpose.QUICK:
        return folded
    return lax.cond(block.is_fold & is_reliable, lambda: folded, by_newton)


def _tolerance(block: Block) -> float:
    if block.purpose is Purpose.EXACT:
        return EXACT_TOLERANCE
    if block.purpose is Purpose.SEARCH:
        return SEARCH_TOLERANCE
    return CONVEX_TOLERANCE if block.structure.convex else NONCONVEX_TOLERANCE


def _factoring(block: Block) -> Callable[[Array], Curvature]:
    """How to factor the Hessian. Escaping a saddle makes a GPU wait, so its folds do not."""
    if block.structure.convex or block.purpose is Purpose.QUICK:
        return newton.factor_convex
    return newton.factor_any
