"""Each arm's value from a log, with intervals that hold however the arms were allocated."""

from typing import NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from pp_bandits.analyse import drift, order, propensities
from pp_bandits.analyse.averaged import Averaged, least_mean, summed
from pp_bandits.analyse.steady import Gambler
from pp_bandits.core import validate
from pp_bandits.core.arrays import Floats, Variable
from pp_bandits.core.runtime import provenance
from pp_bandits.io.logs import checked_log, propensities_matter, require_fixed_arms

# Pairs of arms, times rows. Past this, a bet on each pair would take minutes.
MOST_PAIRED_ROWS = 5 * 10**7
PULLS_MISSED_BY_A_SHUT_ARM = 10


class _Rows(NamedTuple):
    arm: NDArray[np.int32]
    prob: Floats
    reward: Floats
    """From 0 to 1."""


class _Intervals(NamedTuple):
    """For rewards from 0 to 1: three numbers for each arm, then two for each pair of arms."""

    value: Floats
    lower: Floats
    upper: Floats
    difference: Floats
    least_lead: Floats


def estimate(log: xr.Dataset, *, bounds: tuple[float, float] = (0, 1)) -> xr.Dataset:
    """Estimate each arm's mean reward, and the differences between arms, with 95% intervals.

    The intervals are confidence sequences, so each holds under adaptive allocation and at any
    stopping time. With propensities, they are for the means averaged over the log's rows, and hold
    under any drift. An arm may then have earned anything in rows where it could not be chosen.
    Without propensities, the means must not drift while the allocation changes: a log that plainly
    does both is refused, and a difference must also hold between rows that are near in time.
    Whether a row is in the log must not depend on its reward.

    Args:
        log: A log from `pb.as_log`, `pb.tables.read_log` or an agent, or one simulated run.
        bounds: The least and the greatest reward that are possible, `[2]`.

    Returns:
        A Dataset with `value`, `lower`, `upper` and `pulls` over arm, and `difference`,
        `difference_lower` and `difference_upper` over (arm, versus). `open_rows` counts the rows up
        to a dropped arm's last pull, or else all of them. `open_value`, `open_difference` and their
        limits, such as `open_lower`, are for those rows alone: for a pair, the rows that both have.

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
    rows = _Rows(
        arm=log["arm"].values,
        prob=log["prob"].values,
        reward=(log["reward"].values - low) / (high - low),
    )
    names = log["arm_name"].values.tolist()
    all_rows = np.full(len(names), len(rows.arm))
    is_weighted = bool(len(rows.arm)) and not np.isnan(rows.prob).any()
    if is_weighted:
        rows = _ready_to_weight(rows, names)
        open_rows = _open_rows(rows, len(names))
        whole = _averaged(rows, all_rows)
        while_open = _averaged(rows, open_rows) if (open_rows < all_rows).any() else whole
    else:
        open_rows = all_rows
        whole = while_open = _unweighted(log, rows, len(names))

    variables = _variables(whole, low, high)
    variables["pulls"] = "arm", np.bincount(rows.arm, minlength=len(names))
    variables["open_rows"] = "arm", open_rows
    for name, variable in _variables(while_open, low, high).items():
        variables[f"open_{name}"] = variable
    attrs = provenance() | {"device": "cpu", "rows": len(rows.arm)}
    attrs["assumes"] = _assumptions(low, high, is_weighted)
    return xr.Dataset(variables, {"arm": names, "versus": names}, attrs)


def _variables(found: _Intervals, low: float, high: float) -> dict[str, Variable]:
    """In the rewards' units. An interval is widened, if need be, to hold its estimate."""
    lead = np.fmin(found.least_lead, found.difference)
    np.fill_diagonal(lead, 0)
    by_arm = {
        "value": found.value,
        "lower": np.fmin(found.lower, found.value),
        "upper": np.fmax(found.upper, found.value),
    }
    by_pair = {
        "difference": found.difference,
        "difference_lower": lead,
        "difference_upper": 0 - lead.T,
    }
    span = high - low
    variables: dict[str, Variable] = {}
    for name, values in by_arm.items():
        variables[name] = "arm", low + span * values
    for name, values in by_pair.items():
        variables[name] = ("arm", "versus"), span * values
    return variables


def _checked_bounds(bounds: ArrayLike, reward: Floats) -> tuple[float, float]:
    ends = validate.numbers("bounds", bounds, 1)
    if len(ends) != 2 or ends[0] >= ends[1]:
        raise ValueError(
            f"bounds= must be the least and the greatest possible reward, not {bounds!s}"
        )
    if (outside := (reward < ends[0]) | (reward > ends[1])).any():
        raise ValueError(
            f"reward is {reward[outside.argmax()]:.15g} at row {outside.argmax()}, outside "
            f"{ends[0]:.15g} to {ends[1]:.15g}; give the least and the greatest possible with "
            "bounds="
        )
    return float(ends[0]), float(ends[1])


def _assumptions(low: float, high: float, is_weighted: bool) -> str:
    about_allocation = "allocation followed no covariate; the arms' means do not drift"
    if is_weighted:
        about_allocation = "the propensities are true"
    return (
        f"rewards lie from {low:.15g} to {high:.15g}; no row is missing because of its reward; "
        f"{about_allocation}"
    )


def _unweighted(log: xr.Dataset, rows: _Rows, n_arms: int) -> _Intervals:
    """Plain means compare arms only if the arms met like rows."""
    advice = "give each row's propensity (simulate a Thompson run with propensity_draws=200)"
    if len(rows.arm) and propensities_matter(log):
        raise ValueError(
            f"allocation may have followed a covariate, but there is no propensity at row "
            f"{np.isnan(rows.prob).argmax()}; {advice}, or if it followed none, leave out the "
            "features and all the propensities"
        )
    found = _steady(rows, n_arms)
    if not drift.could_confound(rows.arm, rows.reward):
        return found
    if drift.is_plain(rows.arm, rows.reward):
        raise ValueError(
            "the rewards drift over this log while the arms' shares change, which can fake a "
            f"difference between arms, and only propensities can undo that; {advice}, or estimate "
            "a stretch of rows in which the allocation was fixed"
        )
    concurrent = drift.least_concurrent_leads(rows.arm, rows.reward, n_arms)
    return found._replace(least_lead=np.fmin(found.least_lead, concurrent))


def _steady(rows: _Rows, n_arms: int) -> _Intervals:
    """An arm's rewards are independent draws, whenever it was pulled.

    Bets on different arms are made at different rows, so their wealths multiply.
    """
    rewards = [rows.reward[rows.arm == arm] for arm in range(n_arms)]
    wins = [Gambler(of_arm) for of_arm in rewards]
    losses = [Gambler(1 - of_arm) for of_arm in rewards]
    value = np.array([of_arm.mean() if len(of_arm) else np.nan for of_arm in rewards])
    return _Intervals(
        value=value,
        lower=np.array([gambler.least() for gambler in wins]),
        upper=1 - np.array([gambler.least() for gambler in losses]),
        difference=value[:, None] - value,
        least_lead=np.array([[one.least_sum(other) - 1 for other in losses] for one in wins]),
    )


def _ready_to_weight(rows: _Rows, names: list[str]) -> _Rows:
    prob = propensities.adding_to_one(rows.arm, rows.prob)
    if fault := propensities.contradiction(rows.arm, prob, names):
        propensities.require_of_chosen_arm(rows.arm, rows.prob, names)
        raise ValueError(fault)
    rows = rows._replace(prob=prob)
    # Each bet is sized by the rows before it, which in a sorted file would give the row away.
    if propensities.are_bunched(rows.arm, prob) or order.is_sorted_by_reward(rows.arm, rows.reward):
        mixed = np.random.default_rng(0).permutation(len(prob))
        return _Rows(arm=rows.arm[mixed], prob=prob[mixed], reward=rows.reward[mixed])
    return rows


def _open_rows(rows: _Rows, n_arms: int) -> NDArray[np.int64]:
    """The bounds hold for every count of rows at once, so the log itself may choose the counts."""
    counts = np.full(n_arms, len(rows.arm))
    for arm in np.unique(rows.arm):
        last = np.flatnonzero(rows.arm == arm)[-1]
        if (len(rows.arm) - 1 - last) * rows.prob[last] > PULLS_MISSED_BY_A_SHUT_ARM:
            counts[arm] = last + 1
    return counts


def _averaged(rows: _Rows, counts: NDArray[np.int64]) -> _Intervals:
    """Each arm over its count of first rows, and each pair over the smaller of their counts."""
    log = Averaged(rows.arm, rows.prob, rows.reward, n_arms=len(counts))
    arms = range(len(counts))
    shared = np.minimum.outer(counts, counts)
    means = {count: _weighted_means(rows, int(count), len(arms)) for count in np.unique(counts)}
    value = np.array([[means[count][arm] for count in shared[arm]] for arm in arms])
    lower = np.array([least_mean(log.wins(arm), counts[arm]) for arm in arms])
    upper = 1 - np.array([least_mean(log.losses(arm), counts[arm]) for arm in arms])

    is_affordable = len(arms) <= 3 or len(arms) ** 2 * len(rows.arm) <= MOST_PAIRED_ROWS
    # The geometric mean of two arms' wealths is a fair bet too, so over the same rows their limits
    # subtract.
    lead = lower[:, None] - upper
    for one in arms:
        wins = log.wins(one)
        for other in arms:
            if one != other and (is_affordable or counts[one] != counts[other]):
                both = summed(wins, log.losses(other))
                lead[one, other] = least_mean(both, shared[one, other], most=2) - 1
    return _Intervals(
        value=value.diagonal(),
        lower=lower,
        upper=upper,
        difference=value - value.T,
        least_lead=lead,
    )


def _weighted_means(rows: _Rows, count: int, n_arms: int) -> Floats:
    arm = rows.arm[:count]
    prob = rows.prob[:count]
    reward = rows.reward[:count]
    with np.errstate(invalid="ignore"):
        return np.bincount(arm, reward / prob, n_arms) / np.bincount(arm, 1 / prob, n_arms)
