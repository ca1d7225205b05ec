"""Pareto k: how heavy the tail of the importance weights is (Vehtari et al. 2024)."""

import math

import numpy as np

from pp_bandits.core.arrays import Floats

DEEPEST_TAIL = 30
FEWEST_EFFECTIVE = 10
EXACT_SHARE = 0.98
GROSS_K = 2.0
SMALL_SHIFT = 0.1


def pareto_k(log_weights: Floats) -> float:
    """Below `pareto_limit`, the proposal is close enough to be corrected by weighting."""
    from arviz_stats.base import array_stats

    values = np.asarray(log_weights, np.float64).ravel()
    if np.isnan(values).any() or not np.isfinite(values.max()):
        return np.inf
    values = values - values.max()
    # A proposal that is all but exact leaves little but rounding error, which has no tail to fit.
    if np.exp(values).mean() ** 2 > EXACT_SHARE * np.exp(2 * values).mean():
        return 0.0
    tail_length = math.ceil(min(len(values) / 5, 3 * math.sqrt(len(values))))
    depth = -np.sort(values)[-1 - tail_length]
    if not 0 < depth < np.inf:
        return np.inf if depth else 0.0
    # A deep tail would underflow. Taking a root of the weights divides k by the same number.
    root = max(1.0, depth / DEEPEST_TAIL)
    # psislw expects log likelihoods, which it negates.
    return float(root * array_stats.psislw(-np.maximum(values / root, -700))[1])


def estimated_shift(log_weights: Floats, draws: Floats) -> float:
    """The worst error of a mean in sds, as weighting the draws `[n, values]` reveals it.

    Where k is high it is too small, since few draws reach the mass that was missed.
    """
    values = np.asarray(log_weights, np.float64).ravel()
    if np.isnan(values).any() or not np.isfinite(values.max()):
        return np.nan
    weights = np.exp(values - values.max())
    too_few = weights.sum() ** 2 < FEWEST_EFFECTIVE * (weights**2).sum()
    # Truncated as in Ionides (2008), so that no one draw decides.
    weights = np.minimum(weights, weights.mean() * np.sqrt(len(weights)))
    with np.errstate(all="ignore"):
        centred = draws - draws.mean(0, np.float64)
        shift = np.average(centred, 0, weights)
        sd = np.sqrt(np.average((centred - shift) ** 2, 0, weights))
        sd = centred.std(0) if too_few else sd  # So few draws say nothing of the width.
        return float(np.nan_to_num(np.abs(shift) / sd, posinf=0).max())


def is_gross(k: float, shift: float) -> bool:
    """Weights that level off give a wild k, although they move nothing."""
    return bool(k > GROSS_K and not shift < SMALL_SHIFT)


def pareto_limit(n_draws: int) -> float:
    """The highest k at which this many draws still give a reliable weighted estimate."""
    return min(1 - 1 / math.log10(n_draws), 0.7)
