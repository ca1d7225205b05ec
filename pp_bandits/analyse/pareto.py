"""Pareto k: how heavy the tail of the importance weights is (Vehtari et al. 2024)."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def pareto_k(log_weights: NDArray[Any]) -> float:
    """Below 0.7, the proposal is close enough to the posterior to be corrected by weighting."""
    from arviz_stats.base import array_stats

    values = np.asarray(log_weights, np.float64).ravel()
    if np.isnan(values).any() or not np.isfinite(values.max()):
        return np.inf
    values = np.maximum(values - values.max(), -700)
    # An exact proposal leaves only rounding error, which has no tail to fit.
    if values.min() > -0.1:
        return 0.0
    # psislw expects log likelihoods, which it negates.
    return float(array_stats.psislw(-values)[1])
