"""Bounds on means that do not drift, which need no propensities (Waudby-Smith and Ramdas 2024).

A gambler bets, row by row, that a mean is above some candidate. If it is not, the chance that her
wealth ever reaches 40 times her stake is at most 1 in 40 (Ville's inequality), whatever decided
the rows' order, their number or the moment of stopping.
"""

import numpy as np
from scipy import special

from pp_bandits.analyse.averaged import LOG_WEALTH_TO_REJECT
from pp_bandits.core.arrays import Floats, Numbers

# The shares of her wealth that she may stake, and the part of it that backs each.
STAKES = np.geomspace(0.003, 0.9, 12)
BACKING = special.softmax(0.4 * np.log(STAKES) - STAKES / 2)
MOST_LEVELS = 256


class Gambler:
    """The log wealth from betting that terms from 0 to 1 have a mean above each candidate."""

    def __init__(self, terms: Floats) -> None:
        levels, counts = _tally(terms)
        centre = terms.mean() if len(terms) else 0.5
        # Dense round the sample mean, and near 0.
        near = np.concatenate([np.geomspace(1e-4, 0.5, 60), 1 - np.geomspace(0.5, 1e-6, 30)])
        candidates = np.concatenate([centre * (1 - near), centre + (1 - centre) * near, [1]])
        self.candidates = np.unique(candidates.clip(1e-12))
        ratio = levels[:, None, None] / self.candidates[:, None]
        each_stake = np.tensordot(counts, np.log1p(STAKES * (ratio - 1)), 1)
        self.log_wealth = special.logsumexp(each_stake, axis=1, b=BACKING)

    def least(self, log_wealth: Floats | float = LOG_WEALTH_TO_REJECT) -> Floats | np.float64:
        """The least mean that betting has not ruled out by reaching this wealth."""
        return np.interp(-log_wealth, -self.log_wealth, self.candidates, left=0, right=np.inf)

    def least_sum(self, other: "Gambler") -> np.floating:
        """The least sum of two means that the product of their wealths has not ruled out."""
        return (self.candidates + other.least(LOG_WEALTH_TO_REJECT - self.log_wealth)).min()


def _tally(terms: Floats) -> tuple[Floats, Numbers]:
    """Distinct values and their counts. Sharing a term between two levels can only lose wealth."""
    levels, counts = np.unique(terms, return_counts=True)
    if len(levels) <= MOST_LEVELS:
        return levels, counts
    coarse = levels[np.linspace(0, len(levels) - 1, MOST_LEVELS).round().astype(int)]
    place = np.interp(levels, coarse, np.arange(MOST_LEVELS))
    below = np.minimum(place.astype(int), MOST_LEVELS - 2)
    shares = np.concatenate([counts * (below + 1 - place), counts * (place - below)])
    return coarse, np.bincount(np.concatenate([below, below + 1]), shares, MOST_LEVELS)
