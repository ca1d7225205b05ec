"""What a log without propensities shows of a drift that could fake a difference between arms."""

import numpy as np
from scipy import special

from pp_bandits.analyse import order
from pp_bandits.core.arrays import Floats, Integers

FALSE_DRIFTS = 0.0002
FALSE_CHANGES_OF_ALLOCATION = 0.01
STANDARD_ERRORS = 2.5


def could_confound(arm: Integers, reward: Floats) -> bool:
    """Whether the arms' shares change over rows that may be in the order of time."""
    arms = np.unique(arm)
    if len(arms) < 2 or order.is_sorted_by_reward(arm, reward):
        return False
    chance = len(arms) * min(_chance_if_steady(1.0 * (arm == each)) for each in arms)
    return chance < FALSE_CHANGES_OF_ALLOCATION


def is_plain(arm: Integers, reward: Floats) -> bool:
    """Whether the rewards plainly drift."""
    arms, codes, pulls = np.unique(arm, return_inverse=True, return_counts=True)
    residual = reward - (np.bincount(codes, reward) / pulls)[codes]
    # Arms mostly drift together, which all the rows show best.
    in_common = _chance_if_steady(residual)
    alone = len(arms) * min(_chance_if_steady(reward[arm == each]) for each in arms)
    return 2 * min(in_common, alone) < FALSE_DRIFTS


def least_concurrent_leads(arm: Integers, reward: Floats, n_arms: int) -> Floats:
    """A normal lower limit on each arm's lead over each other, within short stretches of rows.

    A drift too slight to prove can still fake a lead overall, but hardly within a stretch. The
    limit is NaN where the order says nothing, as in a file that is sorted by arm.
    """
    if order.is_sorted_by_arm(arm):
        return np.full((n_arms, n_arms), np.nan)
    n_stretches = int(np.sqrt(len(arm)))
    stretch = np.arange(len(arm)) * n_stretches // len(arm)
    pulls = np.zeros((n_arms, n_stretches))
    totals = np.zeros((n_arms, n_stretches))
    np.add.at(pulls, (arm, stretch), 1)
    np.add.at(totals, (arm, stretch), reward)
    means = totals / pulls.clip(1)
    variances = [reward[arm == each].var() if pulls[each].any() else 0 for each in range(n_arms)]
    noise = np.array(variances)[:, None] / pulls.clip(1)

    def over_others(one: int) -> Floats:
        weights = pulls[one] * pulls / (pulls[one] + pulls).clip(1)
        lead = (weights * (means[one] - means)).sum(1)
        se = np.sqrt((weights**2 * (noise[one] + noise)).sum(1))
        with np.errstate(invalid="ignore"):
            return (lead - STANDARD_ERRORS * se) / weights.sum(1)

    return np.array([over_others(one) for one in range(n_arms)]).clip(-1)


def _chance_if_steady(series: Floats) -> float:
    """A p-value for a mean that changes: by a trend, or between stretches of any length."""
    if np.ptp(series) < 1e-9:
        return 1.0
    z = (series - series.mean()) / series.std()
    # A stretch's mean is near normal only if it can expect several of the rarer outcomes.
    most_stretches = len(z) / (10 * np.mean(z**4))
    if most_stretches < 2:
        return 1.0
    time = np.linspace(-1, 1, len(z))
    trend = special.chdtrc(1, (z @ time) ** 2 / (time @ time))
    by_length = []
    for count in 2 ** np.arange(1, int(np.log2(most_stretches)) + 1):
        stretch = np.arange(len(z)) * count // len(z)
        squares = np.bincount(stretch, z) ** 2 / np.bincount(stretch)
        by_length.append(special.chdtrc(count - 1, squares.sum()))
    return float(2 * min(trend, len(by_length) * min(by_length)))
