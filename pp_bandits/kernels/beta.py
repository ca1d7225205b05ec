"""Beta draws with no rejection loop, each a ratio of two polynomial Gamma quantiles; quantiles."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial.polynomial import polyvander2d
from numpy.typing import NDArray
from scipy import special

from pp_bandits.internals.programs import kernel
from pp_bandits.kernels import random

_DEGREES = (12, 3)
NEWTON_STEPS = 4
NEAR_THE_MODE = 0.05


@functools.cache
def _coefficients() -> NDArray[np.float64]:
    """Fit the cube root of quantile/shape as a polynomial in z/sqrt(shape) and 1/shape.

    The Wilson-Hilferty formula is its first terms. Points are weighted by the error allowed in
    probability: absolute in the body, relative in the tails.
    """
    z, inverse_root = np.meshgrid(np.linspace(-5.4, 5.4, 109), np.linspace(0.01, 1, 30))
    shape = inverse_root**-2
    cube_root = np.cbrt(special.gammaincinv(shape, special.ndtr(z)) / shape)
    allowed = 4000 * np.exp(-(z**2) / 2) + np.abs(z) * np.where(np.abs(z) < 4.6, 20, 4)
    weight = (allowed / np.gradient(cube_root, axis=1)).ravel()
    powers = polyvander2d((z * inverse_root).ravel(), 1 / shape.ravel(), _DEGREES)
    # The constant is exactly 1, the limit for large shapes.
    fitted = np.linalg.lstsq(powers[:, 1:] * weight[:, None], (cube_root.ravel() - 1) * weight)[0]
    return np.concatenate([[1.0], fitted]).reshape(_DEGREES[0] + 1, _DEGREES[1] + 1)


def gamma_quantile(shape: Array, z: Array) -> Array:
    """The Gamma quantile at the standard normal's CDF of `z`, for shapes of 1 and up."""
    inverse = 1 / shape
    scaled = z * jnp.sqrt(inverse)
    cube_root = jnp.zeros_like(scaled)
    for row in _coefficients()[::-1].tolist():
        cube_root = cube_root * scaled + functools.reduce(lambda a, c: a * inverse + c, row[::-1])
    return shape * cube_root**3


@kernel("small_shapes", "order_only")
def beta_logits(
    key: Array, alpha: Array, beta: Array, small_shapes: bool, order_only: bool = False
) -> Array:
    """The logit of one Beta draw for each arm. Logits stay apart where draws round to 0 or 1.

    For shapes under 1, it uses Gamma(a) = Gamma(a + 1) * U**(1/a). With `order_only`, the result
    may be any increasing function of the logits.
    """

    def one(arguments: tuple[Array, Array, Array]) -> Array:
        arm, a, b = arguments
        u, v = map(random.to_normal, random.uniform_pair(key, 2 * arm))
        if not small_shapes:
            odds = gamma_quantile(a, u) / gamma_quantile(b, v)
            return odds if order_only else jnp.log(odds)
        boost_a, boost_b = random.uniform_pair(key, 2 * arm + 1)
        ratio = gamma_quantile(a + 1, u) / gamma_quantile(b + 1, v)
        return jnp.log(ratio) + jnp.log(boost_a) / a - jnp.log(boost_b) / b

    return random.each(one, (jnp.arange(len(alpha)), alpha, beta))


@kernel()
def beta_quantiles(alpha: Array, beta: Array, z: Array) -> Array:
    """Each arm's, at the standard normal's CDF of `z`, for shapes of 1 and up.

    It inverts Barndorff-Nielsen's r*, a saddlepoint CDF, in a tenth of the time of quadrature.
    """

    def one(shapes: tuple[Array, Array]) -> Array:
        # From the smaller shape's side, so that no large terms cancel.
        side = jnp.where(shapes[0] <= shapes[1], 1.0, -1.0)
        small = jnp.minimum(*shapes)
        total = shapes[0] + shapes[1]
        mean = small / total
        sd = lax.rsqrt(small * (1 - mean))
        skew = 1 - 2 * mean

        def step(_: Array, logit: Array) -> Array:
            """The logit is measured from the mode."""
            rise = mean * (jnp.exp(logit) - 1)
            root = jnp.sign(logit) * jnp.sqrt(2 * (total * jnp.log1p(rise) - small * logit))
            slope = (total - small) * rise / (1 + rise)
            far = logit + (side * z - root - jnp.log(slope * sd / root) / root) * root / slope
            near = logit + sd * (side * z - skew * sd / 3) - logit * (1 + skew * logit / 6)
            return jnp.where(abs(logit) < NEAR_THE_MODE, near, far)

        logit = lax.fori_loop(0, NEWTON_STEPS, step, side * z * sd)
        odds = mean / (1 - mean) * jnp.exp(logit)
        return jnp.where(side > 0, odds, 1) / (1 + odds)

    return random.each(one, (alpha, beta))
