"""Quantiles of independent arms, and the chances of their differences, by quadrature.

Each arm has a grid of its own, on which the log odds of its CDF is tabled. That is nearly straight
in either tail, so cubic interpolation keeps a relative accuracy there.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, nn

from pp_bandits.internals.programs import kernel
from pp_bandits.kernels.best import Marginals
from pp_bandits.kernels.linalg import matmul

POINTS = 32
POINTS_FOR_A_QUANTILE = 48
POINTS_FOR_A_RANGE = 96


class Table(NamedTuple):
    """`[n_arms, n]`: points that are even in `arcsinh((point - mode) / scale)`."""

    points: Array
    weights: Array
    """Of the trapezoid rule, which on this grid is all but exact for a smooth integrand."""
    below: Array
    above: Array
    density: Array
    """In the even coordinate, for each step of it."""


def _ends(arms: Marginals) -> tuple[Array, Array]:
    return -jnp.arcsinh(arms.below / arms.scale), jnp.arcsinh(arms.above / arms.scale)


def _numbers_of(arms: Marginals) -> Marginals:
    """Without its functions, so that a kernel can take it."""
    return arms._replace(log_density=None, meeting=None)  # type: ignore[arg-type]


class _Grid(NamedTuple):
    points: Array
    step: Array
    sinh: Array
    cosh: Array


def table_of(arms: Marginals, n: int = POINTS) -> Table:
    grid = _grid_over(_numbers_of(arms), n)
    return _integrated(grid, arms.scale[:, None], *arms.log_density(grid.points))


@kernel("n")
def _grid_over(arms: Marginals, n: int) -> _Grid:
    low, high = (end[:, None] for end in _ends(arms))
    step = (high - low) / (n - 1)
    rise = jnp.exp(low + step * jnp.arange(n, dtype=float)[None])
    sinh = (rise - 1 / rise) / 2
    cosh = (rise + 1 / rise) / 2
    return _Grid(arms.mode[:, None] + arms.scale[:, None] * sinh, step, sinh, cosh)


@kernel()
def _integrated(grid: _Grid, scale: Array, log_density: Array, slope: Array) -> Table:
    points, step, sinh, cosh = grid
    n = points.shape[1]
    density = jnp.exp(log_density.clip(-70)) * cosh
    slope = step * (scale * cosh * slope + sinh / cosh)
    # Exact for an exponential, with a correction for the bend of its log.
    fall = jnp.log(density[:, 1:] / density[:, :-1])
    mean = jnp.where(abs(fall) > 0.01, jnp.diff(density) / fall, density[:, 1:] * (1 - fall / 2))
    bend = (-jnp.diff(slope) / (12 + fall**2 / (4 + abs(fall)))).clip(-1, 1)
    first, last = (density[:, end, None] / abs(slope[:, end, None]).clip(0.1) for end in (0, -1))
    pieces = jnp.hstack([first, mean * (1 + bend + bend**2 / 2), last])
    is_below = jnp.asarray(np.tri(n, n + 1).T, float)
    below = matmul(pieces, is_below)
    above = matmul(pieces, 1 - is_below)
    total = below[:, :1] + above[:, :1]
    weights = density / density.sum(1, keepdims=True)
    return Table(points, weights, below / total, above / total, density / total)


def _cubic(share: Array, start: Array, end: Array, slopes: tuple[Array, Array]) -> Array:
    """Hermite's, between two points at which the slopes are known."""
    rise = end - start
    bend = (1 - share) * (slopes[0] - rise) + share * (rise - slopes[1])
    return start + share * (rise + (1 - share) * bend)


def quantiles(arms: Marginals, level: Array) -> Array:
    """Each arm's, as a value."""
    n = POINTS_FOR_A_QUANTILE
    table = table_of(arms, n)
    passed = table.below * (1 - level) < table.above * level
    cell = (passed.sum(1, jnp.int32) - 1).clip(0, n - 2)
    index = jnp.arange(n, dtype=jnp.int32)[None]
    odds = []
    slopes = []
    for end in (cell, cell + 1):
        is_end = index == end[:, None]
        below, above, density = (jnp.where(is_end, each, 0).sum(1) for each in table[2:])
        odds.append(jnp.log(below / above))
        slopes.append(below * above / density)
    span = odds[1] - odds[0]
    share = ((jnp.log(level / (1 - level)) - odds[0]) / span).clip(0, 1)
    start = cell.astype(float)
    place = _cubic(share, start, start + 1, (span * slopes[0], span * slopes[1]))
    low, high = _ends(arms)
    point = arms.mode + arms.scale * jnp.sinh(low + (high - low) * place / (n - 1))
    return arms.at(point, arms.of_logits)


def _log_odds_below(arms: Marginals, table: Table, arm: Array, points: Array) -> Array:
    """Of these arms, `[...]`, at their points, `[..., n]`."""
    low, high, mode, scale = (each[arm][..., None] for each in (*_ends(arms), *arms[:2]))
    place = (jnp.arcsinh((points - mode) / scale) - low) / (high - low) * (POINTS - 1)
    cell = place.clip(0, POINTS - 2).astype(jnp.int32)
    odds = jnp.log(table.below / table.above)
    slope = table.density / table.below / table.above
    at = arm[..., None] * POINTS + cell
    ends = [each.ravel().at[at + end].get(mode="clip") for each in (odds, slope) for end in (0, 1)]
    share = (place - cell.astype(float)).clip(0, 1)
    # Where a tail plunges within one cell, the cubic would overshoot.
    return _cubic(share, ends[0], ends[1], (ends[2], ends[3])).clip(ends[0], ends[1])


def _shifted(arms: Marginals, points: Array, by: Array, is_chance: bool) -> Array:
    """The points whose mean rewards are higher `by` so much."""
    if not is_chance:
        return points + by
    chance = arms.at(points, is_chance)
    more = chance + by
    less = nn.sigmoid(-points - arms.origin) - by
    return jnp.log(more.clip(1e-30) / less.clip(1e-30)) - arms.origin


def means(arms: Marginals, is_chance: bool) -> Array:
    table = table_of(arms)
    return (table.weights * arms.at(table.points, is_chance)).sum(1)


def ahead(arms: Marginals, margin: Array, is_chance: bool) -> Array:
    """`[arm, other]`: the chance that the first's mean reward is higher by more than the margin."""
    return _ahead(_numbers_of(arms), table_of(arms), margin, is_chance)


@kernel("is_chance")
def _ahead(arms: Marginals, table: Table, margin: Array, is_chance: bool) -> Array:
    rewards = arms.at(table.points, is_chance)
    centre = (table.weights * rewards).sum(1, keepdims=True)
    width = (table.weights * abs(rewards - centre)).sum(1)
    # Over the narrower of two arms, the other's CDF is smooth.
    first, second = jnp.indices((len(width),) * 2, jnp.int32)
    is_narrower = width[:, None] < width[None]
    narrow = jnp.where(is_narrower, first, second)
    wide = jnp.where(is_narrower, second, first)
    side = jnp.where(is_narrower, 1.0, -1.0)[..., None]
    points = _shifted(arms, table.points[narrow], -side * margin, is_chance)
    odds = _log_odds_below(arms, table, wide, points)
    chance = (table.weights[narrow] * nn.sigmoid(side * odds)).sum(-1)
    return jnp.where(first == second, (margin < 0).astype(float), chance)


def within(arms: Marginals, margin: Array, among: Array, is_chance: bool) -> Array:
    """The chance that the mean rewards of the arms `among` all lie within the margin."""
    table = table_of(arms)
    fine = table_of(arms, POINTS_FOR_A_RANGE)
    index = jnp.arange(len(among), dtype=jnp.int32)

    def misses(lowest: Array, points: Array, weights: Array) -> Array:
        """That this arm is the lowest, and some other is more than the margin above it."""
        both = points, _shifted(arms, points, margin, is_chance)
        over, far = (nn.sigmoid(-_log_odds_below(arms, table, index, at[None])) for at in both)
        is_other = (among & (index != lowest))[:, None]
        all_over, all_near = (jnp.where(is_other, each, 1).prod(0) for each in (over, over - far))
        return (weights * (all_over - all_near)).sum()

    return 1 - jnp.where(among, jax.vmap(misses)(index, fine.points, fine.weights), 0).sum()
