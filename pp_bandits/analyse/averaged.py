"""Bounds on the arms' means, averaged over a log's rows, that hold under any drift.

They follow Waudby-Smith et al. (2024), "Anytime-valid off-policy inference for contextual bandits".
Let a row's term X have a conditional mean of at most m, and let c be known before the row. The
product over rows of (1 + s (X - c)) exp(-s (m - c)) is then a supermartingale for any stake s that
keeps it positive. It depends on the means only through their sum, which Ville's inequality bounds.

The plain term is the reward over its propensity. A doubly robust one is far steadier, but needs an
arm's propensity in rows that chose another, which no log holds. So the hedge here is made of the
other arms' weights, less 1 each. Its mean is never positive, even if arms are shut, and it makes
the doubly robust term wherever each arm's last propensity foretells its next.

Past 50 million rows times arms squared, with over three arms, a difference's limits come from its
two arms' limits, which is wider.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

from pp_bandits.core.arrays import Floats

LOG_WEALTH_TO_REJECT = np.log(40)
STAKES = 3.6 / 2.0 ** np.arange(17)
BACKING = special.softmax(0.4 * np.log(STAKES) - 1.5 * np.log1p(STAKES))
# The wealth behind hedged terms, and behind plain ones, which suit propensities that jump about.
SHARES = (0.7, 0.3)
MOST_LOST_IN_A_ROW = 0.9


class Terms(NamedTuple):
    """For each row, X is `gain + hedge + centre`. The last two may be scaled down together."""

    gain: Floats
    hedge: Floats
    centre: Floats
    risk: Floats
    """Known before the row, as `centre` is. The hedge is at least its negative."""


class Averaged:
    """A log with propensities, in the order of time, and with rewards from 0 to 1."""

    def __init__(self, arm: NDArray[np.int32], prob: Floats, reward: Floats, n_arms: int) -> None:
        self.n_arms = n_arms
        self.arm = arm
        self.prob = prob
        self.reward = reward
        self.previous = _previous_pulls(arm)
        self.total = np.zeros(len(arm))
        of_chosen = np.zeros(len(arm))
        for each in range(n_arms):
            forecast = self._forecast(each)
            self.total += forecast
            of_chosen += forecast * (arm == each)
        self.forecast_over_true = of_chosen / self.total / prob

    def wins(self, arm: int) -> list[Terms]:
        """Each kind of term for an arm's mean."""
        return self._terms(arm, self.reward)

    def losses(self, arm: int) -> list[Terms]:
        """The same for 1 less its mean."""
        return self._terms(arm, 1 - self.reward)

    def _terms(self, arm: int, reward: Floats) -> list[Terms]:
        chosen = self.arm == arm
        gain = chosen * reward / self.prob
        rows = np.arange(1, len(gain) + 1)
        level = ((0.5 + _sum_before(gain)) / rows).clip(max=1)
        plain = Terms(gain, hedge=-level, centre=level, risk=level)

        mean = (0.5 + _sum_before(chosen * reward)) / (1 + _sum_before(chosen))
        chance = self._forecast(arm) / self.total
        # An arm that is all but shut has no weights to offset.
        size = np.divide(mean, chance, out=np.zeros(len(gain)), where=chance * rows > 1)
        hedge = size * (~chosen * self.forecast_over_true - 1)
        return [Terms(gain, hedge, centre=size * chance, risk=size), plain]

    def _forecast(self, arm: int) -> Floats:
        """The arm's last propensity, cut to what the arms that were pulled since then leave."""
        rows = np.arange(len(self.arm))
        pulled_at = np.maximum.accumulate(np.where(self.arm == arm, rows, -1))
        replaced = np.where(self.previous > pulled_at, self.prob[self.previous], 0)
        claimed = np.cumsum(self.prob - replaced)
        is_seen = pulled_at >= 0
        left = 1 - (claimed - np.where(is_seen, claimed[pulled_at], 0))
        last = np.where(is_seen, self.prob[pulled_at], 1 / self.n_arms)
        return np.append(1 / self.n_arms, left.clip(0, last))[:-1]


def summed(one: list[Terms], other: list[Terms]) -> list[Terms]:
    """The terms for a sum of two means."""
    return [Terms(*map(np.add, *pair)) for pair in zip(one, other, strict=True)]


def least_mean(kinds: list[Terms], rows: int, most: float = 1) -> float:
    """A 97.5% lower bound on the mean over the first rows, which holds for all counts at once."""
    stakes = []
    log_wealths = []
    for share, whole in zip(SHARES, kinds, strict=True):
        terms = Terms(*(column[:rows] for column in whole))
        for at in _worth_trying(terms):
            stakes.append(STAKES[at])
            log_wealths.append(np.log(share * BACKING[at]) + _log_wealth(terms, STAKES[at]))
    slopes = rows * np.array(stakes)

    def excess(mean: float) -> float:
        return float(np.logaddexp.reduce(log_wealths - slopes * mean)) - LOG_WEALTH_TO_REJECT

    if excess(0) <= 0:
        return 0.0
    return most if excess(most) >= 0 else float(optimize.brentq(excess, 0, most))


def _worth_trying(terms: Terms) -> NDArray[np.intp]:
    """The best stake is near 3 over the root of the sum of squares. To skip one only widens."""
    squares = (terms.gain + terms.hedge) ** 2
    smallest = min(0.5 / np.sqrt(1 + squares.sum()), STAKES[0])
    # A few heavy rows cost a large stake little.
    largest = max(20 / np.sqrt(1 + squares.clip(max=1).sum()), STAKES[-1])
    return np.flatnonzero((smallest <= STAKES) & (largest >= STAKES))


def _log_wealth(terms: Terms, stake: float) -> float:
    """If every mean were 0."""
    scale = MOST_LOST_IN_A_ROW / np.maximum(stake * terms.risk, MOST_LOST_IN_A_ROW)
    growth = np.log1p(stake * (terms.gain + scale * terms.hedge))
    return float(growth.sum() + stake * (scale * terms.centre).sum())


def _sum_before(values: NDArray[np.generic]) -> Floats:
    return np.append(0.0, np.cumsum(values))[:-1]


def _previous_pulls(arm: NDArray[np.int32]) -> NDArray[np.intp]:
    """For each row, the last one before it with the same arm, or -1."""
    order = np.argsort(arm, kind="stable")
    previous = np.full(len(arm), -1)
    previous[order[1:]] = np.where(np.diff(arm[order]) == 0, order[:-1], -1)
    return previous
