"""Gaussian variational inference (Opper and Archambeau 2009), with no noise and nothing to tune.

The energy is minus the log posterior. The Gaussian q that is nearest the posterior, in
Kullback-Leibler divergence, is the fixed point of

    E_q[gradient of the energy] = 0        precision of q = E_q[Hessian of the energy].

So average the gradient and the Hessian over q, move q to match them, and repeat. All of it is in
`z`, where `theta = mean + root @ z`, so that q is always a standard normal. Arrays have a first
axis for independent blocks of parameters.

The conditions are the paper's, and the move is Khan and Rue's, not the paper's descent on two
numbers a row. `fixed_point` repeats it, adds the entropy to give the free energy, and lowers the
rate of a step that raises that or leaves no proper Gaussian.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pp_bandits.gaussian.blocks import (
    Derivatives,
    Expansion,
    Gaussian,
    from_natural,
    identity_like,
    quadratic,
)
from pp_bandits.gaussian.matching import fixed_point
from pp_bandits.gaussian.newton import Optimum, where
from pp_bandits.gaussian.quadrature import Nodes, Site, hermite, points
from pp_bandits.inference.block import Block, Purpose
from pp_bandits.inference.gaussian import GaussianMethod
from pp_bandits.inference.modes import from_a_safe_start
from pp_bandits.internals.programs import kernel
from pp_bandits.kernels.linalg import invert_upper, matmul
from pp_bandits.model.rows import LARGEST_CHUNK, Rows
from pp_bandits.model.structure import FEW_ROWS
from pp_bandits.model.target import Target

# Step 1: the averaged gradient and Hessian. There is one way to take them for each kind of term.


def average_at_points(log_density: Callable[[Array], Array], q: Gaussian, n: int) -> Derivatives:
    """For any smooth term. By Stein's lemma, E[Hessian] = E[outer(z, gradient)]."""
    z = jnp.asarray(points(q.mean.size, n), float)
    thetas = q.mean + matmul(z, q.root[0].T)
    values, slopes = jax.vmap(jax.value_and_grad(log_density))(thetas)
    gradients = -matmul(slopes, q.root[0])
    gradient = gradients.mean(0, keepdims=True)
    hessian = matmul(z.T, gradients - gradient) / len(z)
    return Derivatives(-values.mean(), gradient, (hessian + hessian.T)[None] / 2)


def average_along_predictor(losses: Array, nodes: Nodes) -> tuple[Array, Site]:
    """For rows that each read one predictor, from their losses at its nodes, `[nodes, n]`.

    By Stein's lemma, E[loss'] = E[z loss] and E[loss''] = E[(z**2 - 1) loss].
    """
    central = losses[len(losses) // 2]  # Taken out for the sake of rounding.
    # The powers are 1, z and z**2.
    mean, by_z, by_z_squared = matmul(nodes.weights.T * nodes.powers, losses - central[None])
    return mean + central, Site(slope=by_z, bend=by_z_squared - mean)


def average_quadratic(at_mean: Derivatives) -> Derivatives:
    """For a quadratic term, whose averaged derivatives are those at the mean."""
    trace = jnp.diagonal(at_mean.hessian, axis1=-2, axis2=-1).sum()
    return at_mean._replace(energy=at_mean.energy + trace / 2)


def averaged_prior(block: Block, n_points: int) -> Expansion:
    """The prior's term. A fold fits only the new rows, and the last fit is then their prior."""
    if block.structure.convex:  # A GLM, whose prior is Gaussian.
        prior = block.prior_expansion()
        return lambda q: average_quadratic(prior(q))
    of_prior = functools.partial(average_at_points, block.structure.density.log_prior, n=n_points)
    is_fold = block.is_fold
    if is_fold is None:
        return of_prior
    last_fit = quadratic(block.start.mean, invert_upper(block.start.root))
    return lambda q: where(is_fold, average_quadratic(last_fit(q)), of_prior(q))


def averaged_rows(block: Block, tuning: "Tuning", q: Gaussian) -> Derivatives:
    """The rows' term."""
    structure = block.structure

    def of_chunk(q: Gaussian, chunk: Rows, weight: Array) -> Derivatives:
        if structure.is_quadratic:
            return average_quadratic(structure.expansion(q, chunk, weight))
        if not structure.has_one_predictor:
            return average_at_points(structure.log_likelihood_of(chunk, weight), q, tuning.points)
        nodes = hermite(tuning.nodes)
        predictors = structure.predictors(q, chunk)
        loss, site = average_along_predictor(predictors.losses_at(nodes, weight), nodes)
        return predictors.sum_sites(loss, site)

    if structure.has_one_predictor:
        return block.total(of_chunk, q, FEW_ROWS)
    # Each row is held at every point, so fewer fit in a GPU's memory.
    return replace(block, rows_at_once=LARGEST_CHUNK).total(of_chunk, q, structure.chunk)


# Step 2: move q to match the averages.


def match_averages(averages: Derivatives, rate: Array) -> Gaussian:
    """A natural-gradient step (Khan and Rue 2023). At a rate of 1, it is Newton's on averages."""
    identity = identity_like(averages.hessian)
    precision = identity + rate[:, None, None] * (averages.hessian - identity)
    return from_natural(precision, shift=-rate[:, None] * averages.gradient)


# Step 3: repeat both until q no longer moves.


@kernel()
def variational(block: Block) -> Optimum:
    """The result's `energy` is the free energy, which is minus the bound on the log evidence."""
    tuning = THOROUGH if block.purpose is Purpose.EXACT else IN_A_LOOP
    prior = averaged_prior(block, tuning.points)
    limits = block.limits(tuning.tolerance, ONE_STEP_TOLERANCE)

    def averages(q: Gaussian) -> Derivatives:
        return prior(q).plus(averaged_rows(block, tuning, q))

    return from_a_safe_start(lambda q: fixed_point(averages, match_averages, q, limits), block)


@dataclass(frozen=True, kw_only=True)
class Variational(GaussianMethod):
    """Gaussian variational inference with a full covariance, for any smooth model.

    It minimises the Kullback-Leibler divergence from the Gaussian to the posterior, by averages
    over a set of points that is always the same, and has no learning rate to set. On a skewed
    posterior its mean is far better than Laplace's. Its sds tend to be a little small.

    Args:
        exact: Whether every refit of a policy visits all the rows, as in `pb.Laplace`.
        restarts: The number of searches for a better mode, as in `pb.Laplace`.
        max_steps: The number of iterations after which a fit counts as failed.
    """

    def fit(self, block: Block) -> Optimum:
        return variational(block)

    def path(self, target: Target) -> str:
        return f"variational-{target.structure.name}"


class Tuning(NamedTuple):
    nodes: int
    """For an average along a predictor."""
    points: int
    """For an average in all directions."""
    tolerance: float
    """On the last step, in sds."""


IN_A_LOOP = Tuning(nodes=12, points=48, tolerance=0.1)
THOROUGH = Tuning(nodes=48, points=256, tolerance=0.005)
ONE_STEP_TOLERANCE = 0.3
"""For the first step of a fold, which fits the new rows alone under the last fit."""
