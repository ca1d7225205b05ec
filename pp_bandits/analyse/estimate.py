"""Each arm's value from a log, with intervals that hold however the arms were allocated.

The intervals are confidence sequences by betting (Waudby-Smith and Ramdas 2024; with contexts,
Waudby-Smith et al. 2022). A gambler bets, row by row, that a mean is above some candidate. If it is
not, the chance that her wealth ever reaches 40 times her stake is at most 1 in 40 (Ville's
inequality), whatever decided the rows' order, their number or the moment of stopping.
"""

import itertools
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy import special

from pp_bandits.core import validate
from pp_bandits.core.runtime import provenance
from pp_bandits.io.logs import checked_log, propensities_matter, require_fixed_arms

Floats = NDArray[np.float64]
LOG_WEALTH_TO_REJECT = np.log(40)
# The shares of her wealth that she may stake, and the part of it that backs each.
STAKES = np.geomspace(0.003, 0.9, 12)
BACKING = special.softmax(0.4 * np.log(STAKES) - STAKES / 2)
MOST_LEVELS, PREFIXES = 256, 16


def estimate(log: xr.Dataset, *, bounds: tuple[float, float] = (0, 1)) -> xr.Dataset:
    """Estimate each arm's mean reward, and the differences between arms, with 95% intervals.

    The intervals are confidence sequences, so each holds under adaptive allocation and at any
    stopping time. They assume that the arms' means do not drift, and that whether a row is in the
    log does not depend on its reward. Where allocation may have followed a covariate, in the log or
    not, rows are weighted by their inverse `prob`, and the values are means over all the rows.

    Args:
        log: A log from `pb.as_log`, `pb.tables.read_log` or an agent, or one simulated run.
        bounds: The least and the greatest reward that are possible, `[2]`.

    Returns:
        A Dataset with `value`, `lower`, `upper` and `pulls` over arm, and `difference`,
        `difference_lower` and `difference_upper` over (arm, versus).

    Examples:
        >>> log = pb.as_log(arm=[0, 0, 1, 1] * 100, reward=[0, 1, 1, 1] * 100, n_arms=2)
        >>> found = pb.estimate(log)
        >>> found["value"].values.tolist()
        [0.5, 1.0]
        >>> found["difference_lower"].sel(arm="1", versus="0").item() > 0
        True
    """
    log = checked_log(log)
    require_fixed_arms(log, "estimate", available_too=False)
    low, high = _checked_bounds(bounds, log["reward"].values)
    arm, reward = log["arm"].values, (log["reward"].values - low) / (high - low)
    names, varies = log["arm_name"].values, propensities_matter(log)
    if varies and (unknown := np.isnan(log["prob"].values)).any():
        raise ValueError(
            f"allocation may have followed a covariate, but there is no propensity at row "
            f"{unknown.argmax()}; give each logged arm's probability (simulate a Thompson run "
            "with propensity_draws=200), or if it followed none, leave out the features and all "
            "the propensities"
        )
    chosen = arm == np.arange(len(names))[:, None]
    weights = 1 / log["prob"].values if varies else np.ones(len(arm))
    with np.errstate(invalid="ignore"):
        value = (chosen @ (weights * reward)) / (chosen @ weights)
    least, most_lost, lead = (_weighted if varies else _unweighted)(chosen, weights, reward)
    np.fill_diagonal(lead, 0)
    lower, upper = least, 1 - most_lost
    if (lower > upper).any() or (lead + lead.T > 0).any():
        raise ValueError(
            "no fixed means fit this log; its propensities are wrong, or the arms drift"
        )
    value, span = value.clip(lower, upper), high - low
    by_arm = {"value": value, "lower": lower, "upper": upper}
    found: dict[str, Any] = {name: ("arm", low + span * each) for name, each in by_arm.items()}
    found["pulls"] = "arm", chosen.sum(1)
    leads = {"": (value[:, None] - value).clip(lead, -lead.T), "_lower": lead, "_upper": 0 - lead.T}
    found |= {f"difference{end}": (("arm", "versus"), span * each) for end, each in leads.items()}
    attrs = provenance() | {"rows": len(arm), "assumes": _assumptions(low, high, varies)}
    return xr.Dataset(found, {"arm": names, "versus": names}, attrs)


def _checked_bounds(bounds: Any, reward: Floats) -> tuple[float, float]:
    ends = validate.numbers("bounds", bounds, 1)
    if len(ends) != 2 or ends[0] >= ends[1]:
        raise ValueError(
            f"bounds= must be the least and the greatest possible reward, not {bounds}"
        )
    if (outside := (reward < ends[0]) | (reward > ends[1])).any():
        raise ValueError(
            f"reward is {reward[outside.argmax()]:.15g} at row {outside.argmax()}, outside "
            f"{ends[0]:.15g} to {ends[1]:.15g}; give the least and the greatest possible with "
            "bounds="
        )
    return float(ends[0]), float(ends[1])


def _assumptions(low: float, high: float, weighted: bool) -> str:
    if_weighted = "the propensities are true, and contexts come from one population"
    about_contexts = if_weighted if weighted else "allocation followed no covariate"
    return (
        f"rewards lie from {low:.15g} to {high:.15g}; the arms' means do not drift; no row is "
        f"missing because of its reward; {about_contexts}"
    )


def _unweighted(chosen: NDArray[np.bool_], _: Floats, reward: Floats) -> tuple[Floats, ...]:
    """Lower bounds on each mean, on 1 less each mean, and on each arm's lead over each other.

    An arm's rewards are independent draws, whenever it was pulled. Bets on different arms are made
    at different rows, so their wealths multiply.
    """
    wins, losses = ([_Gambler(each[own]) for own in chosen] for each in (reward, 1 - reward))
    lead = [[a.least_sum(b) - 1 for b in losses] for a in wins]
    return *(np.array([each.least() for each in side]) for side in (wins, losses)), np.array(lead)


def _weighted(chosen: NDArray[np.bool_], weights: Floats, reward: Floats) -> tuple[Floats, ...]:
    """The same from rewards over propensities, whose mean is at most the arm's even if it is shut.

    A shut arm loses every later bet, so the best bound so far is kept.
    """
    ends = np.unique(np.linspace(0, len(reward), PREFIXES + 1).round().astype(int))[1:]

    def least(terms: Floats, most: float = 1) -> float:
        return max(float(_Gambler(terms[:end], most).least()) for end in ends)

    wins, losses = (chosen * (weights * each) for each in (reward, 1 - reward))
    lead = np.zeros((len(chosen),) * 2)
    for a, b in itertools.permutations(range(len(chosen)), 2):
        lead[a, b] = least(wins[a] + losses[b], 2) - 1
    return *(np.array([least(each) for each in side]) for side in (wins, losses)), lead


class _Gambler:
    """The log wealth from betting that terms of at least 0 have a mean above each candidate."""

    def __init__(self, terms: Floats, most: float = 1) -> None:
        levels, counts = _tally(terms)
        centre = min(terms.mean(), most) if len(terms) else most / 2
        # Dense round the sample mean, and near 0.
        near = np.concatenate([np.geomspace(1e-4, 0.5, 60), 1 - np.geomspace(0.5, 1e-6, 30)])
        candidates = np.concatenate([centre * (1 - near), centre + (most - centre) * near, [most]])
        self.candidates = np.unique(candidates.clip(1e-12))
        ratio = levels[:, None, None] / self.candidates[:, None]
        each_stake = np.tensordot(counts, np.log1p(STAKES * (ratio - 1)), 1)
        self.log_wealth = special.logsumexp(each_stake, axis=1, b=BACKING)

    def least(self, log_wealth: Any = LOG_WEALTH_TO_REJECT) -> Any:
        """The least mean that betting has not ruled out by reaching this wealth."""
        return np.interp(-log_wealth, -self.log_wealth, self.candidates, left=0, right=np.inf)

    def least_sum(self, other: "_Gambler") -> Any:
        return (self.candidates + other.least(LOG_WEALTH_TO_REJECT - self.log_wealth)).min()


def _tally(terms: Floats) -> tuple[Floats, NDArray[Any]]:
    """Distinct values and their counts. Sharing a term between two levels can only lose wealth."""
    levels, counts = np.unique(terms, return_counts=True)
    if len(levels) <= MOST_LEVELS:
        return levels, counts
    coarse = levels[np.linspace(0, len(levels) - 1, MOST_LEVELS).round().astype(int)]
    place = np.interp(levels, coarse, np.arange(MOST_LEVELS))
    below = np.minimum(place.astype(int), MOST_LEVELS - 2)
    shares = np.concatenate([counts * (below + 1 - place), counts * (place - below)])
    return coarse, np.bincount(np.concatenate([below, below + 1]), shares, MOST_LEVELS)
