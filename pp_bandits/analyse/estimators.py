"""Estimates of a policy's mean reward from a log, with their standard errors."""

from typing import NamedTuple

import numpy as np

from pp_bandits.core.arrays import Floats, Integers

FOLDS = 5
RIDGE = 10.0
FEWEST_DOF = 4


class Estimate(NamedTuple):
    value: float = np.nan
    se: float = np.nan
    ess: float = np.nan
    heaviest: float = np.nan
    """The largest share of the weight that one row has."""
    dof: float = np.inf
    """The degrees of freedom to which `se` is known."""


def _weighted(value: float, se: float, weights: Floats) -> Estimate:
    if not weights.any():
        return Estimate(value=float(value), se=float(se), ess=0.0)
    shares = weights / weights.sum()
    return Estimate(
        value=float(value),
        se=float(se),
        ess=float(1 / (shares**2).sum()),
        heaviest=float(shares.max()),
    )


def _mean_of(terms: Floats, weights: Floats) -> Estimate:
    se = terms.std(ddof=1) / np.sqrt(len(terms)) if len(terms) > 1 else np.nan
    return _weighted(float(terms.mean()), se, weights)


def ips(weights: Floats, reward: Floats, least: float = 0) -> Estimate:
    """Measured from the `least` reward, so that their origin adds no noise."""
    return _mean_of(least + weights * (reward - least), weights)


def snips(weights: Floats, reward: Floats) -> Estimate:
    if not weights.any():
        return Estimate(ess=0.0)
    value = float(np.average(reward, weights=weights))
    se = np.linalg.norm(weights * (reward - value)) / weights.sum()
    return _weighted(value, se, weights)


def doubly_robust(weights: Floats, reward: Floats, on_policy: Floats, on_log: Floats) -> Estimate:
    """`on_policy` and `on_log` are the predicted rewards of the policy's arm and the logged one."""
    return _mean_of(on_policy + weights * (reward - on_log), weights)


def predicted_rewards(x: Floats, arm: Integers, reward: Floats, n_arms: int) -> Floats:
    """Every arm's reward in each row, by ridge regressions that never saw that row."""
    spread = x.std(0)
    design = np.column_stack([np.ones(len(x)), (x - x.mean(0)) / np.where(spread > 0, spread, 1)])
    fold = np.arange(len(x)) % FOLDS
    penalty = RIDGE * np.eye(design.shape[1])
    predicted = np.zeros((len(x), n_arms))
    for number in range(FOLDS):
        held_out = fold == number
        level = reward[~held_out].mean() if len(x) > 1 else 0.0
        fits = []
        for chosen in range(n_arms):
            rows = ~held_out & (arm == chosen)
            part = design[rows]
            fits.append(np.linalg.solve(part.T @ part + penalty, part.T @ (reward[rows] - level)))
        predicted[held_out] = level + design[held_out] @ np.transpose(fits)
    return predicted


def from_replays(
    taken: list[Integers], resampled: list[list[Integers]], reward: Floats
) -> Estimate:
    """From the rows that each seed accepted, and that groups of replays of resampled logs did.

    The mean over seeds is a weighted mean of the log's rewards, which gives a floor for its error.
    But the log's luck also steers what a policy learns, and only resampled logs show by how much.
    """
    used = [rows for rows in taken if len(rows)]
    if not used:
        return Estimate(ess=0.0)
    weights = np.zeros(len(reward))
    for rows in used:
        weights[rows] += 1 / len(rows)
    pooled = snips(weights, reward)
    if not resampled:
        return pooled
    value = pooled.value
    means = np.array([[reward[r].mean() if len(r) else value for r in log] for log in resampled])
    within = means.var(1, ddof=1).mean()
    (n_logs, n_replays) = means.shape
    total = means.mean(1).var(ddof=1)
    between = max(0.0, total - within / n_replays)
    se = max(pooled.se, float(np.sqrt(between + within / len(used))))
    # Satterthwaite's degrees of freedom, since a difference of two variances is known less well.
    doubt = total**2 / (n_logs - 1) + (within / n_replays) ** 2 / (n_logs * (n_replays - 1))
    dof = np.clip(se**4 / doubt, FEWEST_DOF, n_logs - 1) if doubt else n_logs - 1
    return pooled._replace(se=se, dof=float(dof))
