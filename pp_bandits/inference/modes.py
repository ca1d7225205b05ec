"""Find posterior modes, and the Gaussians at them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pp_bandits.gaussian.newton import Gaussian, Optimum, minimise
from pp_bandits.kernels import random
from pp_bandits.kernels.linalg import invert_upper, matmul, matvec
from pp_bandits.model.rows import Rows, sum_chunks
from pp_bandits.model.target import Target

GLM_CHUNK, GENERIC_CHUNK = 32, 64
ONE_STEP_TOLERANCE = 0.7


def flatten(target: Target, blocks: Array) -> Array:
    return target.glm.flat(blocks) if target.glm else blocks[0]


def locate(target: Target, gaussian: Gaussian, z: Array) -> Array:
    """The `theta` that lies `z` standard deviations from the Gaussian's mean."""
    return flatten(target, gaussian.mean + matvec(gaussian.root, z.reshape(gaussian.mean.shape)))


def prior_gaussian(target: Target, key: Array) -> Gaussian:
    """The prior of a GLM; for other models, a rough match to it."""
    if target.glm:
        root = np.linalg.inv(target.glm.prior_factor)
        return Gaussian(jnp.asarray(target.glm.prior_mean, float), jnp.asarray(root, float))
    low, centre, high = np.quantile(target.prior_draws, [0.16, 0.5, 0.84], axis=0)
    # A vague prior says nothing of the posterior's scale, and its draws can overflow the model.
    scale = np.clip((high - low) / 2, 1e-6, 10)
    # Exactly 0 is often a stationary point, or a kink in NumPyro's Bernoulli.
    mean = centre.clip(-1e6, 1e6) + 0.01 * scale * random.normals(key, target.size)
    return Gaussian(mean[None], jnp.asarray(np.diag(scale)[None], float))


def _differentiate(log_density: Any, at: Gaussian, always: Any = True) -> tuple[Array, ...]:
    """The expansion of minus any smooth log density, by automatic differentiation."""
    energy_and_slope = jax.value_and_grad(lambda theta: -log_density(theta))
    (energy, slope), along = jax.linearize(energy_and_slope, at.mean[0])
    axes = at.root[0].T
    # A branch that is always taken stops XLA from redoing every exp and log for each axis.
    bends = lax.cond(always, lambda: jax.vmap(along)(axes)[1], lambda: jnp.zeros_like(axes))
    hessian = matmul(axes, bends.T)
    return energy, matvec(axes, slope)[None], (hessian + hessian.T)[None] / 2


def _quadratic(mean: Any, factor: Any, at: Gaussian) -> tuple[Array, ...]:
    residual, axes = matvec(factor, at.mean - mean), matmul(factor, at.root)
    return (residual**2).sum() / 2, matvec(axes.mT, residual), matmul(axes.mT, axes)


def _generic_chunk(target: Target, at: Gaussian, chunk: Rows, is_data: Array) -> tuple[Array, ...]:
    def log_likelihood(theta: Array) -> Array:
        each_row = target.log_likelihood(theta, chunk.x, chunk.arm, chunk.reward)
        return jnp.where(is_data, each_row, 0).sum()

    return _differentiate(log_likelihood, at, always=is_data[0])


def climb(
    target: Target,
    rows: Rows,
    start: Gaussian,
    *,
    first_row: Any = 0,
    fold: Array | None = None,
    tolerance: float,
    max_steps: int,
) -> Optimum:
    """The mode nearest `start`, given the rows from `first_row` on.

    Where `fold` is true, `start` stands in for the prior and all earlier rows.
    """
    glm = target.glm
    size = GLM_CHUNK if glm else GENERIC_CHUNK
    if fold is not None:
        anchor = start.mean, invert_upper(start.root)
    if glm:
        prior = jnp.asarray(glm.prior_mean, float), jnp.asarray(glm.prior_factor, float)
        if fold is not None:
            prior = jnp.where(fold, anchor[0], prior[0]), jnp.where(fold, anchor[1], prior[1])

    def expansion(at: Gaussian) -> tuple[Array, ...]:
        if glm:
            term, base = functools.partial(glm.expansion, *at), _quadratic(*prior, at)
        else:
            term = functools.partial(_generic_chunk, target, at)
            base = _differentiate(target.log_prior, at)
            if fold is not None:
                base = jax.tree.map(
                    functools.partial(jnp.where, fold), _quadratic(*anchor, at), base
                )
        return jax.tree.map(jnp.add, base, sum_chunks(term, rows, first_row, size))

    # If new rows barely move the Gaussian, the energy is all but quadratic, and one step will do.
    first = tolerance if fold is None else jnp.where(fold, ONE_STEP_TOLERANCE, tolerance)
    return minimise(
        expansion,
        start,
        convex=bool(glm),
        tolerance=tolerance,
        first_tolerance=first,
        max_steps=max_steps,
    )


def restart(target: Target, rows: Rows, key: Array, n: int, **options: Any) -> Optimum:
    """Climb from `n` draws of the prior. Not for a GLM, which has one mode."""
    prior, bank = prior_gaussian(target, key), jnp.asarray(target.prior_draws)
    picks = (random.uniforms(random.fork(key, 0), n) * len(bank)).astype(jnp.int32)
    reach = 3 * jnp.diagonal(prior.root[0])
    starts = bank[picks].clip(prior.mean - reach, prior.mean + reach)
    return jax.vmap(lambda at: climb(target, rows, prior._replace(mean=at[None]), **options))(
        starts
    )
