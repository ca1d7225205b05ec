"""Confidence limits for a mean reward scaled to [0, 1], however rare or skewed the rewards."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from pp_bandits.analyse.estimators import Estimate


def limits(estimate: Estimate, tails: Sequence[float], unseen_rows: float) -> tuple[float, float]:
    """The lower and upper limit, each wrong with at most about its probability in `tails`.

    A standard error knows nothing of rewards that happen not to be in the log. So each limit
    supposes `unseen_rows` more rows of the heaviest weight at its own end of the range. With one
    such row, 0/1 rewards and equal weights, this is Clopper and Pearson's limit.
    """
    mirrored = estimate._replace(value=1 - estimate.value)
    return 1 - _upper(mirrored, tails[0], unseen_rows), _upper(estimate, tails[1], unseen_rows)


def _upper(estimate: Estimate, tail: float, unseen_rows: float) -> float:
    value, se, _, heaviest, dof = estimate
    z = special.stdtrit(min(dof, 1e6), 1 - tail)
    kept = 1 / (1 + unseen_rows * heaviest)
    mean = 1 - kept * (1 - np.clip(value, 0, 1))
    variance = kept**2 * (se**2 + unseen_rows * (heaviest * (1 - mean)) ** 2)
    if not 0 < variance < mean * (1 - mean):
        return 1.0
    size = mean * (1 - mean) / variance - 1
    skewed = special.betaincinv(size * mean, size * (1 - mean), special.ndtr(z))
    # IPS and doubly robust estimates can leave the range, so their error need not skew as a beta's.
    return float(min(1, max(skewed, value + z * se, value)))
