"""Each arm's chance of being best, by quadrature, where arms are independent.

All arms share one grid, the union of a few points laid over each, so a narrow posterior beside a
wide one is resolved. Integrals use the trapezoid rule with its end correction, which is of fourth
order.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax, nn

from pp_bandits.internals.programs import kernel
from pp_bandits.kernels.linalg import matmul
from pp_bandits.kernels.sums import in_order, running_totals

POINTS_AN_ARM = 32
LOG_POINTS_AN_ARM = 14
LOG_POINTS_A_MEETING = 6


class Marginals(NamedTuple):
    """Independent arms, each with a smooth density on one unbounded scale."""

    mode: Array
    scale: Array
    below: Array
    above: Array
    """How far from its mode an arm's mass reaches."""
    log_density: Callable[[Array], tuple[Array, Array]]
    """At points `[1 or n_arms, n]`: each arm's, less its value at the mode, and its slope."""
    meeting: Callable[[Array], tuple[Array, Array]]
    """The mode and the scale of each arm's density times that of one given arm."""
    origin: Array | float = 0.0
    """What must be added to a point to make it a value, or the logit of one."""
    of_logits: bool = False

    def at(self, points: Array, is_chance: bool) -> Array:
        return nn.sigmoid(points + self.origin) if is_chance else points + self.origin

    def mirrored(self) -> "Marginals":
        """Of minus each point. A chance then becomes 1 minus itself."""

        def log_density(grid: Array) -> tuple[Array, Array]:
            value, slope = self.log_density(-grid)
            return value, -slope

        def meeting(arm: Array) -> tuple[Array, Array]:
            mode, scale = self.meeting(arm)
            return -mode, scale

        return self._replace(
            mode=-self.mode,
            below=self.above,
            above=self.below,
            log_density=log_density,
            meeting=meeting,
            origin=-self.origin,
        )


class Curves(NamedTuple):
    """Each arm's density, the slope of its log, and its CDF, `[n_arms, points]`, on a grid."""

    grid: Array
    density: Array
    slope: Array
    cdf: Array


def normal_arms(mean: Array, sd: Array) -> Marginals:
    # Measured from the leader, so that a large common level costs no digits.
    origin = mean.max()
    mean = mean - origin
    sd = jnp.maximum(sd, 1e-5 * jnp.abs(mean) + 1e-15)

    def log_density(grid: Array) -> tuple[Array, Array]:
        z = (grid - mean[:, None]) / sd[:, None]
        return -(z**2) / 2, -z / sd[:, None]

    def meeting(arm: Array) -> tuple[Array, Array]:
        share = sd / jnp.hypot(sd, sd[arm])
        return mean + share**2 * (mean[arm] - mean), share * sd[arm]

    return Marginals(mean, 2 * sd, 6 * sd, 6 * sd, log_density, meeting, origin)


def student_arms(centre: Array, scale: Array, freedom: Array) -> Marginals:
    like = normal_arms(centre, scale)
    dof = jnp.broadcast_to(freedom, centre.shape)[:, None]
    scale = like.scale[:, None] / 2

    def log_density(grid: Array) -> tuple[Array, Array]:
        z = (grid - like.mode[:, None]) / scale
        return -(dof + 1) / 2 * jnp.log1p(z**2 / dof), -(dof + 1) * z / (dof + z**2) / scale

    reach = (scale * jnp.sqrt(dof * jnp.expm1(36 / (dof + 1))))[:, 0]
    return like._replace(below=reach, above=reach, log_density=log_density)


def beta_arms(alpha: Array, beta: Array) -> Marginals:
    """On the logit scale, where a Beta density is smooth and bounded whatever its shapes."""

    def peak(a: Array, b: Array) -> tuple[Array, Array]:
        return jnp.log(a / b), jnp.sqrt(1 / a + 1 / b)

    def log_density(grid: Array) -> tuple[Array, Array]:
        # Written round the mode, and from the smaller shape's side, so that no large terms cancel.
        side = jnp.where(alpha <= beta, 1.0, -1.0)[:, None]
        small = jnp.minimum(alpha, beta)[:, None]
        total = (alpha + beta)[:, None]
        offset = side * (grid - mode[:, None])
        rise = small / total * jnp.expm1(jnp.minimum(offset, 40))
        from_mode = small * offset - total * (jnp.log1p(rise) + jnp.maximum(offset - 40, 0))
        return from_mode, side * (small - total) * rise / (1 + rise)

    def meeting(arm: Array) -> tuple[Array, Array]:
        return peak(alpha + alpha[arm], beta + beta[arm])

    mode, sd = peak(alpha, beta)
    below = 5 * sd + 10 / alpha
    above = 5 * sd + 10 / beta
    return Marginals(mode, jnp.minimum(sd, 1.5), below, above, log_density, meeting, 0.0, True)


def curves_of(arms: Marginals, points_an_arm: int = POINTS_AN_ARM) -> Curves:
    grid = in_order(points_over(*arms[:4], points_an_arm).ravel())[None]
    log_density, slope = arms.log_density(grid)
    gaps = jnp.diff(grid)
    density = jnp.exp(log_density)
    cdf = jnp.pad(running_totals(_pieces(gaps, density, slope)), ((0, 0), (1, 0)))
    return Curves(grid, density / cdf[:, -1:], slope, cdf / cdf[:, -1:])


@kernel()
def chances(curves: Curves, among: Array) -> Array:
    """Of being the best of the arms `among`; 0 for the others."""
    totals = _where_best(curves, among).sum(1)
    return totals / totals.sum()


def _where_best(curves: Curves, among: Array) -> Array:
    """The chance that an arm is the best and lies in each gap of the grid."""
    grid, density, slope, cdf = curves
    cdf = jnp.where(among[:, None], cdf.clip(1e-12), 1)
    hazard = jnp.where(among[:, None], density / cdf, 0)
    integrand = hazard * cdf.prod(0, keepdims=True)
    return _pieces(jnp.diff(grid), integrand, slope + hazard.sum(0, keepdims=True) - hazard)


def means_if_best(arms: Marginals, among: Array, is_chance: bool) -> Array:
    """`[best, 1 + arm]`: the chance that each is best, then every arm's mean reward times that."""
    # This is asked at every step, and many arms share each other's points.
    curves = curves_of(arms, min(POINTS_AN_ARM, max(12, 120 // len(among))))
    wins = _where_best(curves, among)
    rewards = _middles(arms.at(curves.grid, is_chance))
    below = jnp.pad(running_totals(jnp.diff(curves.cdf) * rewards), ((0, 0), (1, 0)))
    # An arm that loses to a point lies below it.
    beaten = jnp.where(curves.cdf > 1e-12, below / curves.cdf, arms.at(curves.grid, is_chance))
    of_others = matmul(wins, _middles(beaten).T)
    of_best = (wins * rewards).sum(1)
    is_rival = ~jnp.eye(len(of_best), dtype=bool)
    totals = jnp.column_stack([wins.sum(1), jnp.where(is_rival, of_others, of_best[:, None])])
    return totals / wins.sum()


def _middles(values: Array) -> Array:
    return (values[:, :-1] + values[:, 1:]) / 2


def log_chances(arms: Marginals, among: Array) -> Array:
    """The log of `chances`, to a relative accuracy however small they are.

    An arm far behind is best only where it meets the leader, so the grid has points there too.
    """
    centre, scale = arms.meeting(jnp.where(among, arms.mode, -jnp.inf).argmax())
    meetings = points_over(centre, 2 * scale, 5 * scale, 5 * scale, LOG_POINTS_A_MEETING)
    grid = in_order(jnp.append(points_over(*arms[:4], LOG_POINTS_AN_ARM), meetings))
    gaps = jnp.diff(grid)[None]
    (log_density, slope) = arms.log_density(grid[None])
    # Below the grid, a density is taken to fall as it does at the first point.
    tail = log_density[:, 0] - jnp.log(slope[:, 0].clip(1e-30))
    # On a CPU, `lax.cumlogsumexp` takes a quadratic time.
    pieces = _log_pieces(gaps, log_density, slope).T
    log_cdf = lax.scan(lambda total, piece: (jnp.logaddexp(total, piece),) * 2, tail, pieces)[1]
    log_cdf = jnp.vstack([tail, log_cdf]).T
    hazard = jnp.where(among[:, None], jnp.exp(log_density - log_cdf), 0)
    total = log_cdf[:, -1:]
    log_cdf = jnp.where(among[:, None], log_cdf - total, 0)
    integrand = log_density - total + log_cdf.sum(0, keepdims=True) - log_cdf
    pieces = _log_pieces(gaps, integrand, slope + hazard.sum(0, keepdims=True) - hazard)
    return nn.log_softmax(jnp.where(among, nn.logsumexp(pieces, 1), -jnp.inf))


def points_over(centre: Array, scale: Array, below: Array, above: Array, n: int) -> Array:
    """`[n_arms, n]`: even within `scale` of each centre, and ever sparser beyond."""
    unit = jnp.linspace(-1, 1, n, dtype=centre.dtype)[None]
    reach = jnp.arcsinh(jnp.where(unit < 0, below[:, None], above[:, None]) / scale[:, None])
    return centre[:, None] + scale[:, None] * jnp.sinh(unit * reach)


def _log_pieces(gaps: Array, log_values: Array, slope: Array) -> Array:
    """Exact for an exponential, with a correction for the bend of its log."""
    fall = jnp.abs(jnp.diff(log_values)).clip(1e-4)
    bend = gaps * (slope[:, :-1] - slope[:, 1:]) / (12 + fall**2 / (4 + fall))
    width = (gaps * -jnp.expm1(-fall) / fall).clip(1e-30)
    return jnp.maximum(log_values[:, :-1], log_values[:, 1:]) + jnp.log(width) + bend.clip(0, 1)


def _pieces(gaps: Array, values: Array, log_slope: Array) -> Array:
    rising = jnp.where(values > 0, values * log_slope, 0)
    plain = gaps * (values[:, :-1] + values[:, 1:]) / 2
    correction = gaps**2 * (rising[:, :-1] - rising[:, 1:]) / 12
    # Across a gap far wider than an arm, that arm's density is all but nothing at both ends.
    return plain + correction.clip(-plain, plain)
