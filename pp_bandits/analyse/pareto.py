"""Pareto k: how heavy the tail of the importance weights is (Vehtari et al. 2024)."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray


def pareto_k(log_weights: NDArray[Any]) -> float:
    """Below `pareto_limit`, the proposal is close enough to be corrected by weighting."""
    from arviz_stats.base import array_stats

    values = np.asarray(log_weights, np.float64).ravel()
    if np.isnan(values).any() or not np.isfinite(values.max()):
        return np.inf
    values = np.maximum(values - values.max(), -700)
    # An exact proposal leaves only rounding error, which has no tail to fit.
    if values.min() > -0.1 or np.quantile(values, 0.97) == 0:
        return 0.0
    # psislw expects log likelihoods, which it negates.
    return float(array_stats.psislw(-values)[1])


def estimated_shift(log_weights: NDArray[Any], draws: NDArray[Any]) -> float:
    """The worst error of a mean in sds, as weighting the draws `[n, values]` reveals it.

    Where k is high it is too small, since few draws reach the mass that was missed.
    """
    values = np.asarray(log_weights, np.float64).ravel()
    if np.isnan(values).any() or not np.isfinite(values.max()):
        return np.nan
    weights = np.exp(values - values.max())
    # Truncated as in Ionides (2008), so that no one draw decides.
    weights = np.minimum(weights, weights.mean() * np.sqrt(len(weights)))
    with np.errstate(all="ignore"):
        centred = draws - draws.mean(0, np.float64)
        shift = np.average(centred, 0, weights)
        sd = np.sqrt(np.average((centred - shift) ** 2, 0, weights))
        return float(np.nan_to_num(np.abs(shift) / sd, posinf=0).max())


def pareto_limit(n_draws: int) -> float:
    """The highest k at which this many draws still give a reliable weighted estimate."""
    return min(1 - 1 / math.log10(n_draws), 0.7)
