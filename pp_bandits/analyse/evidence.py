"""What a log can support: how wide an estimate's interval must be, and whether to rely on it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from pp_bandits.analyse.estimators import Estimate

MIN_ROWS, MIN_EVENTS = 100, 10
TAIL = 0.025
# 3.1 standard errors: about what a confidence sequence needs to hold at every sample size at once.
CAUTIOUS_TAIL = 0.001
FALSE_ALARMS = 0.002


class Valued(NamedTuple):
    value: float = np.nan
    se: float = np.nan
    ess: float = np.nan
    lower: float = np.nan
    upper: float = np.nan


Judged = tuple[dict[str, Valued], str]


class Evidence:
    """A log's columns. Both methods return intervals, and why they are unreliable, if they are."""

    def __init__(self, arm: NDArray[Any], prob: Any, reward: NDArray[Any], n_arms: int) -> None:
        self.arm, self.prob, self.n_arms = arm, prob, n_arms
        binary = bool(np.isin(reward, (0, 1)).all())
        self.low, self.high = (0.0, 1.0) if binary else (float(reward.min()), float(reward.max()))
        self.span = self.high - self.low or 1.0
        # Other rewards may reach beyond the most extreme that the log holds.
        self.unseen_rows = 1 if binary else 2
        scaled = (reward - self.low) / self.span
        self.rare_is_high = bool(scaled.mean() < 0.5)
        rare = scaled if self.rare_is_high else 1 - scaled
        # The rate of the rarer outcome; for other rewards, the share of rows that carry the mean.
        self.event_rate = rare.mean() ** 2 / (rare**2).mean() if rare.any() else 0.0
        self.adaptive = changes_over_time(arm, prob)
        self.note = self.adaptive * (
            "the propensities change over time, so the intervals are widened to allow for a logger "
            "that learned from the rewards"
        )

    def of_weights(self, found: dict[str, Estimate], weights: NDArray[Any]) -> Judged:
        """For a policy that does not learn. `found` holds at least its `snips` estimate."""
        rows, matched = found["snips"].ess, float(weights.mean())
        mismatched = _is_not_one(weights, 3)
        cautious = self.adaptive or mismatched
        valued = {name: self._valued(each, rows, cautious) for name, each in found.items()}
        if rows and cautious:
            # Weight may be missing, which biases every estimator, and SNIPS the least. The choices
            # that the log never shows could have earned anything.
            missing, own = mismatched * max(0.0, 1 - matched), valued["snips"]
            lower = own.lower - missing * (own.lower - self.low)
            upper = own.upper + missing * (self.high - own.upper)
            for name, each in valued.items():
                low, high = np.minimum(each.lower, lower), np.maximum(each.upper, upper)
                valued[name] = each._replace(lower=float(low), upper=float(high))
        return valued, self._too_little(rows, matched)

    def of_learner(self, found: dict[str, Estimate], accepted: float) -> Judged:
        """For a policy that learned from `accepted` rows in each replay."""
        fault = self._too_little(accepted, accepted / (len(self.prob) * self.prob.min()))
        # A learner turns from an arm that is seldom on offer, so its own matches hide the gap.
        offers = ((self.arm == arm) / self.prob for arm in range(self.n_arms))
        if not fault and any(_is_not_one(weights, 4) for weights in offers):
            fault = "needs every arm on offer throughout, as often as the propensities imply"
        valued = {name: self._valued(each, accepted, self.adaptive) for name, each in found.items()}
        return valued, fault

    def _valued(self, estimate: Estimate, rows: float, cautious: bool) -> Valued:
        value, se, ess = estimate[:3]
        if not ess > 0:
            return Valued(float(np.clip(value, self.low, self.high)), se, ess)
        if np.isnan(se):  # A log of one row: its weighted reward, which bounds nothing.
            return Valued(value, se, ess, self.low, self.high)
        tails = [CAUTIOUS_TAIL if cautious else TAIL] * 2
        if MIN_EVENTS <= rows * self.event_rate < 2 * MIN_EVENTS:
            # A log that barely has enough events often has them by luck.
            tails[not self.rare_is_high] = CAUTIOUS_TAIL
        scaled = estimate._replace(value=(value - self.low) / self.span, se=se / self.span)
        ends = self.low + self.span * np.array(limits(scaled, tails, self.unseen_rows))
        value, lower, upper = np.clip([value, *ends], self.low, self.high)
        return Valued(value, se, ess, lower, upper)

    def _too_little(self, rows: float, matched: float) -> str:
        if rows < MIN_ROWS:
            return f"rests on about {rows:.0f} rows"
        if (events := rows * self.event_rate) < MIN_EVENTS:
            return f"can expect only about {events:.0f} of the rarer outcomes at the log's rate"
        if abs(matched - 1) > 0.05 + 4 / np.sqrt(rows):
            return (
                f"matches the log {matched:.2f} times as often as the propensities imply, so its "
                "arms were not always on offer, or those are not the chances of the arms chosen"
            )
        return ""


def changes_over_time(arm: NDArray[Any], prob: NDArray[Any]) -> bool:
    """Whether the order of the rows shows in an arm's propensities.

    A fixed logger leaves no such trace, even if it reads a context that the log lacks.
    """
    _, codes, pulls = np.unique(arm, return_inverse=True, return_counts=True)
    surprise = np.log(prob) - (np.bincount(codes, np.log(prob)) / pulls)[codes]
    level = FALSE_ALARMS / (len(pulls) + 1)

    def shows_order(series: NDArray[Any]) -> bool:
        if np.ptp(series) < 1e-6:
            return False
        z, root = (series - series.mean()) / series.std(), np.sqrt(len(series))
        drifts = abs(z.cumsum()).max() / root > special.kolmogi(level)
        lingers = z[1:] @ z[:-1] / root > -special.ndtri(level)
        return bool(drifts or lingers)

    by_arm = (surprise[codes == code] for code in range(len(pulls)))
    return shows_order(surprise) or any(map(shows_order, by_arm))


def _is_not_one(weights: NDArray[Any], errors: float) -> bool:
    """Importance weights have mean 1, unless a choice is missing or a propensity is wrong."""
    return bool(abs(weights.mean() - 1) > errors * weights.std() / np.sqrt(len(weights)) + 1e-5)


def limits(estimate: Estimate, tails: list[float], unseen_rows: float) -> tuple[float, float]:
    """Limits for a mean in [0, 1], each wrong with at most about its probability in `tails`.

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
