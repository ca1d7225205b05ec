"""Each arm's chance of being best, by quadrature, where arms are independent.

All arms share one grid, the union of a few points laid over each, so a narrow posterior beside a
wide one is resolved. Integrals use the trapezoid rule with its end correction, which is of fourth
order.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

POINTS_AN_ARM = 32


class Curves(NamedTuple):
    """Each arm's density, the slope of its log, and its CDF, `[n_arms, points]`, on a grid."""

    gaps: Array
    density: Array
    slope: Array
    cdf: Array


def normal_curves(mean: Array, sd: Array) -> Curves:
    # Measured from the leader, so that a large common level costs no digits.
    mean = mean - mean.max()
    sd = jnp.maximum(sd, 1e-5 * jnp.abs(mean) + 1e-15)
    grid = _grid(mean, 2 * sd, 6 * sd, 6 * sd)
    z = (grid[None] - mean[:, None]) / sd[:, None]
    return _curves(grid, -(z**2) / 2, -z / sd[:, None])


def beta_curves(alpha: Array, beta: Array) -> Curves:
    """On the logit scale, where a Beta density is smooth and bounded whatever its shapes."""
    mode, sd = jnp.log(alpha / beta), jnp.sqrt(1 / alpha + 1 / beta)
    grid = _grid(mode, jnp.minimum(sd, 1.5), 5 * sd + 10 / alpha, 5 * sd + 10 / beta)
    # Written round the mode, and from the smaller shape's side, so that no large terms cancel.
    side = jnp.where(alpha <= beta, 1.0, -1.0)[:, None]
    small, total = jnp.minimum(alpha, beta)[:, None], (alpha + beta)[:, None]
    offset = side * (grid[None] - mode[:, None])
    near = jnp.minimum(offset, 40)
    rise = small / total * jnp.expm1(near)
    log_density = small * offset - total * (jnp.log1p(rise) + offset - near)
    return _curves(grid, log_density, side * (small - total) * rise / (1 + rise))


def chances(curves: Curves, among: Array) -> Array:
    """Of being the best of the arms `among`; 0 for the others."""
    gaps, density, slope, cdf = curves
    cdf = jnp.where(among[:, None], cdf.clip(1e-12), 1)
    hazard = jnp.where(among[:, None], density / cdf, 0)
    integrand = hazard * cdf.prod(0, keepdims=True)
    log_slope = slope + hazard.sum(0, keepdims=True) - hazard
    found = _pieces(gaps, integrand, log_slope).sum(1)
    return found / found.sum()


def _grid(centre: Array, scale: Array, below: Array, above: Array) -> Array:
    """Even within `scale` of each centre, and ever sparser beyond."""
    unit = jnp.linspace(-1, 1, POINTS_AN_ARM, dtype=centre.dtype)[None]
    reach = jnp.arcsinh(jnp.where(unit < 0, below[:, None], above[:, None]) / scale[:, None])
    return jnp.sort(
        (centre[:, None] + scale[:, None] * jnp.sinh(unit * reach)).ravel(), stable=False
    )


def _curves(grid: Array, log_density: Array, slope: Array) -> Curves:
    gaps, density = jnp.diff(grid)[None], jnp.exp(log_density)
    cdf = jnp.pad(jnp.cumsum(_pieces(gaps, density, slope), 1), ((0, 0), (1, 0)))
    return Curves(gaps, density / cdf[:, -1:], slope, cdf / cdf[:, -1:])


def _pieces(gaps: Array, values: Array, log_slope: Array) -> Array:
    rising = jnp.where(values > 0, values * log_slope, 0)
    plain = gaps * (values[:, :-1] + values[:, 1:]) / 2
    correction = gaps**2 * (rising[:, :-1] - rising[:, 1:]) / 12
    # Across a gap far wider than an arm, that arm's density is all but nothing at both ends.
    return plain + correction.clip(-plain, plain)
