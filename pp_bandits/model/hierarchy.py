"""Recognise a learned hierarchy, whose joint mode says little about its posterior."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from pp_bandits.core.arrays import Floats
from pp_bandits.core.contracts import Model
from pp_bandits.internals.programs import Program, run_now, traced
from pp_bandits.kernels.random import key_shape, seed_key
from pp_bandits.model import sites
from pp_bandits.model.density import Density
from pp_bandits.model.structure import NormalArms, Structure

REACH = 8.0
"""How far a site is moved each way, unconstrained, to see whether it is a scale."""
COLLAPSE = 0.1
"""The share of their usual spread under which draws have come together."""


class LearnedScale(NamedTuple):
    """The site `scale` sets how far the site `effects` spreads."""

    scale: str
    effects: str
    power: float
    """Raising the unconstrained scale by 1 is matched by stretching the effects by `exp(power)`."""
    is_centred: bool
    """Whether the scale is in the effects' prior. If not, it multiplies them in the rows."""


def learned_scales(model: Model, structure: Structure) -> tuple[LearnedScale, ...]:
    density = structure.density
    if structure.starts is None or len(density.outline.sites) < 2:
        return ()
    if isinstance(structure, NormalArms):  # Each sd scales one mean, and cannot collapse.
        return ()
    return (*_centred(model, density, structure.prior.mean[0]), *_non_centred(density))


def _centred(model: Model, density: Density, centre: Array) -> list[LearnedScale]:
    """Pairs in which moving one site shrinks the unconstrained draws of another to nothing."""
    outline = density.outline
    pairs = []
    for effects in outline.sites:
        parents = density.sites_read_by(("priors", effects.name)) - {effects.name}
        if not parents:
            continue
        draw = _conditional_prior(model, density, effects.name, centre)
        for scale in (site for site in outline.sites if site.name in parents):
            points = np.tile(centre, (3, 1))
            points[:, scale.span] += np.array([[0], [-REACH], [REACH]])
            power = _power_of_collapse(_conditional_draws(draw, points))
            if power is not None:
                pairs.append(LearnedScale(scale.name, effects.name, power, is_centred=True))
    return pairs


def _conditional_prior(model: Model, density: Density, name: str, centre: Array) -> Program:
    """The program `theta, key -> draw` of one site, unconstrained, given the other sites."""
    row = [column[:1] for column in density.probe.columns]

    def draw(theta: Array, key: Array) -> Array:
        trace, _ = sites.run_at(model, density.outline.split(theta), [*map(jnp.asarray, row)])
        prior = trace[name]["fn"]
        if sites.is_improper(prior):
            return jnp.zeros(1)
        return jnp.ravel(dist.biject_to(prior.support).inv(prior.sample(key)))

    with sites.as_numpyro_expects():
        return traced(draw, centre, key_shape())


def _power_of_collapse(draws: Floats) -> float | None:
    """`draws` is `[3, n, size]`: with the scale as usual, lowered and raised."""
    with np.errstate(invalid="ignore"):
        upper, lower = np.quantile(draws, [0.75, 0.25], axis=1)
        spreads = upper - lower
    usual = spreads[0]
    moved = spreads[1:]
    # Draws that round to the edge of their support have not really come together.
    inside = np.abs(np.median(draws[1:], axis=1) - np.median(draws[0], 0)) < 1 + 4 * usual
    collapses = ((moved < COLLAPSE * usual) & inside).all(-1)
    if not collapses.any():
        return None
    side = int(collapses.argmax())
    fall = np.log(np.median(usual) / max(np.median(moved[side]), 1e-30)) / REACH
    sign = 1 if side == 0 else -1  # An sd collapses when lowered, and a precision when raised.
    return _to_a_half(sign * min(fall, 1))


@run_now
def _conditional_draws(draw: Program, points: Array) -> Array:
    keys = jax.random.split(seed_key(0), 128)
    return jax.vmap(lambda theta: jax.vmap(draw, (None, 0))(theta, keys))(points)


def _non_centred(density: Density) -> list[LearnedScale]:
    """Pairs in which raising one site does to every row just what stretching the other does."""
    theta = density.probe.theta
    other = np.random.RandomState(1).uniform(-1, 1, theta.shape) * np.abs(theta).max()
    pairs = []
    for scale, effects in itertools.permutations(density.outline.sites, 2):
        points = np.array([theta, other], theta.dtype)
        points[1, scale.span] = theta[scale.span]
        raised = np.zeros_like(points)
        raised[:, scale.span] = 1
        stretched = np.zeros_like(points)
        stretched[:, effects.span] = points[:, effects.span]
        by_raising = _slopes(density, points, raised).ravel()
        by_stretching = _slopes(density, points, stretched).ravel()
        ratio = _common_ratio(by_raising, by_stretching)
        if ratio is not None:
            power = _to_a_half(-ratio)
            pairs.append(LearnedScale(scale.name, effects.name, power, is_centred=False))
    return pairs


def _common_ratio(top: Floats, bottom: Floats) -> float | None:
    """The factor that makes `top` of `bottom` wherever both are finite, if there is one."""
    finite = np.isfinite(top + bottom)
    top = top[finite].astype(float)
    bottom = bottom[finite].astype(float)
    if not (top.any() and bottom.any()):
        return None
    ratio = float((top @ bottom) / (bottom @ bottom))
    return ratio if np.abs(top - ratio * bottom).max() < 1e-3 * np.abs(top).max() else None


def _to_a_half(power: float) -> float:
    """It shapes the program, so it must not follow a prior's numbers."""
    return round(2 * float(power)) / 2


@run_now
def _slopes(density: Density, points: Array, directions: Array) -> Array:
    def each_row(theta: Array) -> Array:
        return density.log_likelihood(theta, *density.probe.columns)

    return jax.vmap(lambda at, along: jax.jvp(each_row, (at,), (along,))[1])(points, directions)
