"""What a log can support: how wide an estimate's interval must be, and whether to rely on it.

An interval stays inside the rewards' range, unless the log has one row. Each limit supposes one
more row of the heaviest weight at its own end (two, unless rewards are 0/1), and takes the wider of
a beta and a normal quantile. With equal weights that is about Clopper and Pearson's interval. A
learner's error comes from replaying 20 bootstrap copies four times each; where order is kept, each
of n rows is redrawn from within sqrt(n) of it.

An interval is widened in three cases:

- Propensities drift or are serially correlated, as an adaptive logger's are. Each tail is then
  0.1%, every interval includes that of `snips`, and `attrs["note"]` says so.
- The weights' mean is over three standard errors from 1. The same is done, and any missing weight
  may have earned any reward.
- Only 10 to 20 of the rarer outcomes are expected. The tail towards their absence is 0.1%.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from pp_bandits.analyse.estimators import Estimate
from pp_bandits.core.arrays import Floats, Integers

MIN_ROWS = 100
MIN_EVENTS = 10
TAIL = 0.025
# 3.1 standard errors: about what a confidence sequence needs to hold at every sample size at once.
CAUTIOUS_TAIL = 0.001
FALSE_ALARMS = 0.002
ADAPTIVE_NOTE = (
    "the propensities change over time, so the intervals are widened to allow for a logger that "
    "learned from the rewards"
)


class Valued(NamedTuple):
    value: float = np.nan
    se: float = np.nan
    ess: float = np.nan
    lower: float = np.nan
    upper: float = np.nan


class Judged(NamedTuple):
    valued: dict[str, Valued]
    """By estimator."""
    fault: str
    """Why the intervals are unreliable; empty if they are not."""


class Evidence:
    """A log's columns. Both methods return intervals, and why they are unreliable, if they are."""

    def __init__(self, arm: Integers, prob: Floats, reward: Floats, n_arms: int) -> None:
        self.arm = arm
        self.prob = prob
        self.n_arms = n_arms
        binary = bool(np.isin(reward, (0, 1)).all())
        self.low = 0.0 if binary else float(reward.min())
        self.high = 1.0 if binary else float(reward.max())
        self.span = self.high - self.low or 1.0
        # Other rewards may reach beyond the most extreme that the log holds.
        self.unseen_rows = 1 if binary else 2
        scaled = (reward - self.low) / self.span
        self.rare_is_high = bool(scaled.mean() < 0.5)
        rare = scaled if self.rare_is_high else 1 - scaled
        # The rate of the rarer outcome; for other rewards, the share of rows that carry the mean.
        self.event_rate = rare.mean() ** 2 / (rare**2).mean() if rare.any() else 0.0
        self.adaptive = changes_over_time(arm, prob)
        self.note = ADAPTIVE_NOTE if self.adaptive else ""

    def of_weights(self, estimates: dict[str, Estimate], weights: Floats) -> Judged:
        """For a policy that does not learn. `estimates` holds at least its `snips` estimate."""
        rows = estimates["snips"].ess
        matched = float(weights.mean())
        mismatched = _is_not_one(weights, 3)
        cautious = self.adaptive or mismatched
        valued = {name: self._valued(one, rows, cautious) for name, one in estimates.items()}
        if rows and cautious:
            # Weight may be missing, which biases every estimator, and SNIPS the least. The choices
            # that the log never shows could have earned anything.
            missing = max(0.0, 1 - matched) if mismatched else 0.0
            snips = valued["snips"]
            lower = snips.lower - missing * (snips.lower - self.low)
            upper = snips.upper + missing * (self.high - snips.upper)
            for name, interval in valued.items():
                valued[name] = interval._replace(
                    lower=float(np.minimum(interval.lower, lower)),
                    upper=float(np.maximum(interval.upper, upper)),
                )
        return Judged(valued=valued, fault=self._too_little(rows, matched))

    def of_learner(self, estimates: dict[str, Estimate], accepted: float) -> Judged:
        """For a policy that learned from `accepted` rows in each replay."""
        fault = self._too_little(accepted, accepted / (len(self.prob) * float(self.prob.min())))
        # A learner turns from an arm that is seldom on offer, so its own matches hide the gap.
        offers = ((self.arm == arm) / self.prob for arm in range(self.n_arms))
        if not fault and any(_is_not_one(weights, 4) for weights in offers):
            fault = "needs every arm on offer throughout, as often as the propensities imply"
        valued = {
            name: self._valued(one, accepted, self.adaptive) for name, one in estimates.items()
        }
        return Judged(valued=valued, fault=fault)

    def _valued(self, estimate: Estimate, rows: float, cautious: bool) -> Valued:
        unbounded = Valued(value=estimate.value, se=estimate.se, ess=estimate.ess)
        if not estimate.ess > 0:
            return unbounded._replace(value=float(np.clip(estimate.value, self.low, self.high)))
        if np.isnan(estimate.se):  # A log of one row: its weighted reward, which bounds nothing.
            return unbounded._replace(lower=self.low, upper=self.high)
        lower_tail = upper_tail = CAUTIOUS_TAIL if cautious else TAIL
        if MIN_EVENTS <= rows * self.event_rate < 2 * MIN_EVENTS:
            # A log that barely has enough events often has them by luck.
            if self.rare_is_high:
                lower_tail = CAUTIOUS_TAIL
            else:
                upper_tail = CAUTIOUS_TAIL
        scaled = estimate._replace(
            value=(estimate.value - self.low) / self.span, se=estimate.se / self.span
        )
        scaled_ends = limits(scaled, [lower_tail, upper_tail], self.unseen_rows)
        ends = self.low + self.span * np.array(scaled_ends)
        value, lower, upper = np.clip([estimate.value, *ends], self.low, self.high)
        return unbounded._replace(value=value, lower=lower, upper=upper)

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


def changes_over_time(arm: Integers, prob: Floats) -> bool:
    """Whether the order of the rows shows in an arm's propensities.

    A fixed logger leaves no such trace, even if it reads a context that the log lacks.
    """
    _, codes, pulls = np.unique(arm, return_inverse=True, return_counts=True)
    surprise = np.log(prob) - (np.bincount(codes, np.log(prob)) / pulls)[codes]
    level = FALSE_ALARMS / (len(pulls) + 1)

    def shows_order(series: Floats) -> bool:
        if np.ptp(series) < 1e-6:
            return False
        z = (series - series.mean()) / series.std()
        root = np.sqrt(len(series))
        drifts = abs(z.cumsum()).max() / root > special.kolmogi(level)
        lingers = z[1:] @ z[:-1] / root > -special.ndtri(level)
        return bool(drifts or lingers)

    by_arm = (surprise[codes == code] for code in range(len(pulls)))
    return shows_order(surprise) or any(map(shows_order, by_arm))


def _is_not_one(weights: Floats, errors: float) -> bool:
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
    value = estimate.value
    se = estimate.se
    heaviest = estimate.heaviest
    z = special.stdtrit(min(estimate.dof, 1e6), 1 - tail)
    kept = 1 / (1 + unseen_rows * heaviest)
    mean = 1 - kept * (1 - np.clip(value, 0, 1))
    variance = kept**2 * (se**2 + unseen_rows * (heaviest * (1 - mean)) ** 2)
    if not 0 < variance < mean * (1 - mean):
        return 1.0
    size = mean * (1 - mean) / variance - 1
    skewed = special.betaincinv(size * mean, size * (1 - mean), special.ndtr(z))
    # IPS and doubly robust estimates can leave the range, so their error need not skew as a beta's.
    return float(min(1, max(skewed, value + z * se, value)))
