"""Gaussian variational inference (Opper and Archambeau 2009), with no noise and no step size."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.gaussian.blocks import Gaussian
from pp_bandits.gaussian.matching import match
from pp_bandits.gaussian.newton import Limits, Optimum, where
from pp_bandits.gaussian.quadrature import Grade
from pp_bandits.inference import modes
from pp_bandits.inference.gaussian import GaussianMethod
from pp_bandits.inference.schedule import Solver
from pp_bandits.kernels.lockstep import largest_of_any_run, when
from pp_bandits.model.rows import Rows
from pp_bandits.model.structure import FEW_ROWS, Structure

LOOP_TOLERANCE, ONE_STEP_TOLERANCE, EXACT_TOLERANCE = 0.1, 0.3, 0.005
IN_A_LOOP = Grade(nodes=12, points=48)
EXACTLY = Grade(nodes=48, points=256)


def fit_averages(
    structure: Structure,
    rows: Rows,
    start: Gaussian,
    first_row: Any,
    fold: Array | None,
    *,
    grade: Grade,
    max_steps: int,
) -> Optimum:
    """The Gaussian that agrees with its own averages. Without `fold`, it is found from the mode."""
    base = structure.prior_averages(None if fold is None else start, fold, grade)
    tolerance = EXACT_TOLERANCE if fold is None else LOOP_TOLERANCE
    first = tolerance if fold is None else jnp.where(fold.all(), ONE_STEP_TOLERANCE, tolerance)
    size = FEW_ROWS if structure.has_one_predictor else structure.chunk

    def averages(at: Gaussian) -> tuple[Array, ...]:
        term = functools.partial(structure.averages, grade=grade)
        return jax.tree.map(jnp.add, base(at), structure.total(term, at, rows, first_row, size))

    def search(at: Gaussian) -> Optimum:
        return match(averages, at, Limits(tolerance, first, max_steps))

    def mode(at: Gaussian) -> Gaussian:
        found = modes.find_mode(structure, rows, at, LOOP_TOLERANCE, max_steps, first_row, fold)
        return found.gaussian

    if fold is None:
        return search(mode(start))

    # Averages over a Gaussian that is far too wide can overflow, so a second try is from the mode.
    def attempt(carry: tuple[Array, Optimum, Array]) -> tuple[Array, Optimum, Array]:
        tries, last, _ = carry
        found = where(last.converged, last, search(when(tries > 0, mode, start)))
        return tries + 1, found, largest_of_any_run(~found.converged) & (tries == 0)

    no = jnp.array(False)
    nothing = Optimum(start, jnp.full((), jnp.inf, float), no, no)
    return lax.while_loop(lambda carry: carry[2], attempt, (jnp.int32(0), nothing, ~no))[1]


def _closest(solver: Solver, *problem: Any) -> Optimum:
    grade = EXACTLY if solver.exact else IN_A_LOOP
    return fit_averages(*problem, grade=grade, max_steps=solver.max_steps)


@dataclass(frozen=True, kw_only=True)
class Variational(GaussianMethod):
    """Gaussian variational inference with a full covariance, for any smooth model.

    It minimises the Kullback-Leibler divergence from the Gaussian to the posterior, by averages on
    fixed points, and so has no learning rate. On a skewed posterior its mean is far better than
    Laplace's. Its sds tend to be a little small.

    Args:
        exact: Whether every refit of a policy visits all the rows, as in `pb.Laplace`.
        restarts: The number of searches for a better mode, as in `pb.Laplace`.
        max_steps: The number of iterations after which a fit counts as failed.
    """

    _name, _fit = "variational", staticmethod(_closest)
