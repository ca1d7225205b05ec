"""The Laplace approximation: a full-covariance Gaussian at the mode, in unconstrained space."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.gaussian.blocks import Gaussian
from pp_bandits.gaussian.newton import Optimum
from pp_bandits.inference import modes
from pp_bandits.inference.gaussian import GaussianMethod
from pp_bandits.inference.schedule import Solver
from pp_bandits.model.rows import Rows
from pp_bandits.model.structure import Structure

CONVEX_TOLERANCE, LOOP_TOLERANCE, EXACT_TOLERANCE = 0.12, 0.2, 0.01


def _at_mode(
    solver: Solver, structure: Structure, rows: Rows, start: Gaussian, first_row: Array, fold: Any
) -> Optimum:
    def search() -> Optimum:
        tolerance = CONVEX_TOLERANCE if structure.convex else LOOP_TOLERANCE
        tolerance = EXACT_TOLERANCE if solver.exact else tolerance
        return modes.find_mode(structure, rows, start, tolerance, solver.max_steps, first_row, fold)

    if fold is None or fold.ndim:
        return search()
    first_single = jnp.where(fold, first_row, rows.count)
    if (folded := structure.fold_singly(start, rows, first_single)) is None:
        return search()
    quick = Optimum(folded[0], jnp.zeros(()), jnp.array(True), jnp.array(False))
    return lax.cond(fold & folded[1], lambda: quick, search)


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

    _name, _fit = "laplace", staticmethod(_at_mode)
