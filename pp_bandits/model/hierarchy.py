"""Recognise a learned hierarchy, whose joint mode says little about its posterior."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from pp_bandits.core.contracts import Model
from pp_bandits.internals.programs import Program, run_now, traced
from pp_bandits.kernels.random import key_shape, seed_key
from pp_bandits.model import sites
from pp_bandits.model.density import Density
from pp_bandits.model.structure import NormalArms, Structure

REACH, COLLAPSE = 8.0, 0.1


class LearnedScale(NamedTuple):
    """The site `scale` sets how far the site `effects` spreads."""

    scale: str
    effects: str
    power: float
    """Raising the unconstrained scale by 1 is matched by stretching the effects by `exp(power)`."""


def learned_scales(model: Model, structure: Structure) -> tuple[LearnedScale, ...]:
    density = structure.density
    if structure.starts is None or len(density.outline.sites) < 2:
        return ()
    if isinstance(structure, NormalArms):  # Each sd scales one mean, and cannot collapse.
        return ()
    return (*_centred(model, density, structure.prior.mean[0]), *_non_centred(density))


def _centred(model: Model, density: Density, centre: Array) -> list[LearnedScale]:
    """Pairs in which moving one site shrinks the unconstrained draws of another to nothing."""
    outline, found = density.outline, []
    row = [column[:1] for column in density.probe[1:]]
    for effects in outline.sites:
        parents = density.sites_read_by(("priors", effects.name)) - {effects.name}
        if not parents:
            continue

        def draw(theta: Array, key: Array, name: str = effects.name) -> Array:
            trace = sites.run_at(model, outline.split(theta), [*map(jnp.asarray, row)])[0]
            prior = trace[name]["fn"]
            if sites.is_improper(prior):
                return jnp.zeros(1)
            return jnp.ravel(dist.biject_to(prior.support).inv(prior.sample(key)))

        with sites.as_numpyro_expects():
            program = traced(draw, centre, key_shape())
        for scale in (site for site in outline.sites if site.name in parents):
            points = np.tile(centre, (3, 1))
            points[:, scale.span] += np.array([[0], [-REACH], [REACH]])
            draws = _conditional_draws(program, points)
            with np.errstate(invalid="ignore"):
                usual, *moved = np.subtract(*np.quantile(draws, [0.75, 0.25], axis=1))
            # Draws that round to the edge of their support have not really come together.
            inside = np.abs(np.median(draws[1:], axis=1) - np.median(draws[0], 0)) < 1 + 4 * usual
            if (collapses := ((np.array(moved) < COLLAPSE * usual) & inside).all(-1)).any():
                side = int(collapses.argmax())
                fall = np.log(np.median(usual) / max(np.median(moved[side]), 1e-30)) / REACH
                power = _to_a_half(min(fall, 1) * (1 - 2 * side))
                found.append(LearnedScale(scale.name, effects.name, power))
    return found


@run_now
def _conditional_draws(draw: Program, points: Array) -> Array:
    keys = jax.random.split(seed_key(0), 128)
    return jax.vmap(lambda theta: jax.vmap(draw, (None, 0))(theta, keys))(points)


def _non_centred(density: Density) -> list[LearnedScale]:
    """Pairs in which raising one site does to every row just what stretching the other does."""
    theta, all_sites = density.probe[0], density.outline.sites
    other = np.random.RandomState(1).uniform(-1, 1, theta.shape) * np.abs(theta).max()
    found = []
    for scale, effects in itertools.permutations(all_sites, 2):
        points = np.array([theta, other], theta.dtype)
        points[1, scale.span] = theta[scale.span]
        raised, stretched = np.zeros((2, *points.shape), theta.dtype)
        raised[:, scale.span], stretched[:, effects.span] = 1, points[:, effects.span]
        one, two = (_slopes(density, points, way).ravel() for way in (raised, stretched))
        finite = np.isfinite(one + two)
        one, two = one[finite].astype(float), two[finite].astype(float)
        if one.any() and two.any():
            ratio = (one @ two) / (two @ two)
            if np.abs(one - ratio * two).max() < 1e-3 * np.abs(one).max():
                found.append(LearnedScale(scale.name, effects.name, _to_a_half(-ratio)))
    return found


def _to_a_half(power: float) -> float:
    """It shapes the program, so it must not follow a prior's numbers."""
    return round(2 * float(power)) / 2


@run_now
def _slopes(density: Density, points: Array, directions: Array) -> Array:
    def each_row(theta: Array) -> Array:
        return density.log_likelihood(theta, *density.probe[1:])

    return jax.vmap(lambda at, along: jax.jvp(each_row, (at,), (along,))[1])(points, directions)
