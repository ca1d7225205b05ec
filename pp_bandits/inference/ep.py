"""Expectation propagation (Minka 2001), for rows that each depend on one linear predictor.

The Gaussian q is the prior times a site for each row, which stands in for the row's likelihood:

1. The cavity is q without the row's site.
2. The tilted distribution is the cavity times the row's true likelihood. Take its moments.
3. Update the site, so that the cavity times the site has those moments.

Then q is the prior times the new sites, and all is repeated until q no longer moves.

Each row is seen along `z`, its predictor in sds from the mean under q, where q is a standard
normal. A site is `exp(-slope * z - bend * z**2 / 2)`, so `bend` is its precision.

Unlike the paper's, these sites are never stored. At EP's fixed point, a row's site is the one whose
tilted moments are q's. So each pass finds all the sites anew, by steps 1 to 3 with q held still,
and the state is one Gaussian, however many rows there are. The evidence is not estimated.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.gaussian.blocks import Derivatives, Gaussian, from_natural, identity_like
from pp_bandits.gaussian.matching import fixed_point
from pp_bandits.gaussian.newton import Optimum
from pp_bandits.gaussian.quadrature import Nodes, Site, hermite
from pp_bandits.inference.block import Block, Purpose
from pp_bandits.inference.gaussian import GaussianMethod
from pp_bandits.inference.modes import from_a_safe_start
from pp_bandits.inference.schedule import GaussianState
from pp_bandits.inference.variational import (
    average_along_predictor,
    average_quadratic,
    averaged_prior,
)
from pp_bandits.internals.programs import kernel
from pp_bandits.kernels.linalg import matmul
from pp_bandits.model.rows import Rows
from pp_bandits.model.structure import FEW_ROWS
from pp_bandits.model.target import Target


class Moments(NamedTuple):
    """Of each row's `z`. Under q they are 0 and 0."""

    mean: Array
    excess_variance: Array
    """The variance less 1."""


def log_cavity_over_q(site: Site, nodes: Nodes) -> Array:
    """Step 1: divide q by the site. The result is `[nodes, n]`."""
    return site.slope[None] * nodes.z + site.bend[None] * nodes.z**2 / 2


def tilted_moments(log_cavity: Array, log_likelihood: Array, nodes: Nodes) -> Moments:
    """Step 2: the moments of the cavity times the likelihood, by quadrature under q."""
    log_tilted = log_cavity + log_likelihood
    tilted = nodes.weights * jnp.exp(log_tilted - log_tilted.max(0, keepdims=True))
    tilted /= matmul(nodes.powers[:1], tilted)  # The powers are 1, z and z**2.
    # As a difference from q, so that the weights' own rounding does not add up over the rows.
    mean, excess_square = matmul(nodes.powers[1:], tilted - nodes.weights)
    return Moments(mean, excess_variance=jnp.maximum(excess_square - mean**2, NARROWEST - 1))


def update_site(site: Site, tilted: Moments) -> Site:
    """Step 3: multiply the site by the Gaussian with the tilted moments, and divide it by q."""
    variance = 1 + tilted.excess_variance
    return Site(
        slope=site.slope - tilted.mean / variance,
        bend=site.bend - tilted.excess_variance / variance,
    )


def solve_sites(losses: Array, nodes: Nodes, updates: int) -> tuple[Array, Site]:
    """Each row's site, from its losses at the nodes, `[nodes, n]`. A loss is -log likelihood.

    The mean loss comes with it, by which `fixed_point` tells a step that overshoots.
    """
    central = losses[len(losses) // 2]  # A constant, taken out for the sake of rounding.
    log_likelihood = central[None] - losses

    def refine(_: Array, site: Site) -> Site:
        site = _with_capped_bend(site)
        tilted = tilted_moments(log_cavity_over_q(site, nodes), log_likelihood, nodes)
        return update_site(site, tilted)

    mean_loss, first_guess = average_along_predictor(losses, nodes)
    return mean_loss, lax.fori_loop(0, updates, refine, first_guess)


def next_q(prior_and_sites: Derivatives, rate: Array) -> Gaussian:
    """The prior times all the sites, whose logs are summed already. A rate under 1 damps it."""
    old_precision = identity_like(prior_and_sites.hessian)  # In z, q is a standard normal.
    precision = old_precision + rate[:, None, None] * (prior_and_sites.hessian - old_precision)
    return from_natural(precision, shift=-rate[:, None] * prior_and_sites.gradient)


@kernel()
def expectation_propagation(block: Block) -> Optimum:
    """Solve for the sites and multiply them, until q no longer moves."""
    tuning = THOROUGH if block.purpose is Purpose.EXACT else IN_A_LOOP
    structure = block.structure
    prior = averaged_prior(block, tuning.prior_points)
    limits = block.limits(tuning.tolerance, ONE_STEP_TOLERANCE)

    def sites(q: Gaussian, chunk: Rows, weight: Array) -> Derivatives:
        if structure.is_quadratic:  # A Gaussian likelihood is its own site.
            return average_quadratic(structure.expansion(q, chunk, weight))
        nodes = hermite(tuning.nodes)
        predictors = structure.predictors(q, chunk)
        loss, site = solve_sites(predictors.losses_at(nodes, weight), nodes, tuning.site_updates)
        return predictors.sum_sites(loss, site)

    def prior_and_sites(q: Gaussian) -> Derivatives:
        return prior(q).plus(block.total(sites, q, FEW_ROWS))

    def iterate(q: Gaussian) -> Optimum:
        return fixed_point(prior_and_sites, next_q, q, limits)

    return from_a_safe_start(iterate, block)


@dataclass(frozen=True, kw_only=True)
class EP(GaussianMethod):
    """Expectation propagation: a Gaussian with nearly the posterior's own mean and covariance.

    The reward may have any family, as long as each row's likelihood depends on the parameters
    through one linear predictor. That is proved from the model's trace, and other models are
    refused. A prior that is not Gaussian is treated as `pb.Variational` treats it.

    Args:
        exact: Whether every refit of a policy visits all the rows, as in `pb.Laplace`.
        restarts: The number of searches for a better mode, as in `pb.Laplace`.
        max_steps: The number of iterations after which a fit counts as failed.
    """

    def fit(self, block: Block) -> Optimum:
        if not block.structure.has_one_predictor:
            raise _refusal("Variational()")
        return expectation_propagation(block)

    def init(self, target: Target, key: Array) -> GaussianState:
        state = super().init(target, key)
        if not target.structure.has_one_predictor:
            raise _refusal("NestedLaplace() or NUTS()" if target.scales else "Variational()")
        return state

    def path(self, target: Target) -> str:
        return f"ep-{target.structure.name}"


def _refusal(instead: str) -> ValueError:
    return ValueError(
        "EP needs each row to depend on the parameters through one linear predictor, and "
        f"this model's do not; use {instead}"
    )


# Tuning and safeguards.


class Tuning(NamedTuple):
    nodes: int
    site_updates: int
    """Of each site, in each pass."""
    prior_points: int
    """For the average of a prior that is not Gaussian."""
    tolerance: float
    """On the last step of q, in sds."""


IN_A_LOOP = Tuning(nodes=12, site_updates=2, prior_points=48, tolerance=0.1)
THOROUGH = Tuning(nodes=48, site_updates=8, prior_points=256, tolerance=0.005)
ONE_STEP_TOLERANCE = 0.3
"""For the first step of a fold, which fits the new rows alone under the last fit."""
NARROWEST = 0.1
"""The smallest variance that the nodes of a standard normal are believed to resolve."""


def _with_capped_bend(site: Site) -> Site:
    """A bend above 1 would leave the cavity a negative precision, so such a site is scaled down."""
    excess = jnp.maximum(site.bend, 1)
    return Site(slope=site.slope / excess, bend=site.bend / excess)
