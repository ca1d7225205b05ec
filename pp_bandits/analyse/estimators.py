"""Estimates of a policy's mean reward from a log, with their standard errors."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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


def _weighted(value: float, se: float, weights: NDArray[Any]) -> Estimate:
    if not weights.any():
        return Estimate(float(value), float(se), 0.0)
    shares = weights / weights.sum()
    return Estimate(float(value), float(se), float(1 / (shares**2).sum()), float(shares.max()))


def _mean_of(terms: NDArray[Any], weights: NDArray[Any]) -> Estimate:
    se = terms.std(ddof=1) / np.sqrt(len(terms)) if len(terms) > 1 else np.nan
    return _weighted(terms.mean(), se, weights)


def ips(weights: NDArray[Any], reward: NDArray[Any], least: float = 0) -> Estimate:
    """Measured from the `least` reward, so that their origin adds no noise."""
    return _mean_of(least + weights * (reward - least), weights)


def snips(weights: NDArray[Any], reward: NDArray[Any]) -> Estimate:
    if not weights.any():
        return Estimate(ess=0.0)
    value = np.average(reward, weights=weights)
    se = np.linalg.norm(weights * (reward - value)) / weights.sum()
    return _weighted(value, se, weights)


def doubly_robust(
    weights: NDArray[Any], reward: NDArray[Any], on_policy: NDArray[Any], on_log: NDArray[Any]
) -> Estimate:
    """`on_policy` and `on_log` are the predicted rewards of the policy's arm and the logged one."""
    return _mean_of(on_policy + weights * (reward - on_log), weights)


def predicted_rewards(x: NDArray[Any], arm: NDArray[Any], reward: NDArray[Any], n_arms: int) -> Any:
    """Every arm's reward in each row, by ridge regressions that never saw that row."""
    spread = x.std(0)
    design = np.column_stack([np.ones(len(x)), (x - x.mean(0)) / np.where(spread > 0, spread, 1)])
    fold, penalty = np.arange(len(x)) % FOLDS, RIDGE * np.eye(design.shape[1])
    predicted = np.zeros((len(x), n_arms))
    for held_out in (fold == number for number in range(FOLDS)):
        level = reward[~held_out].mean() if len(x) > 1 else 0.0
        fits = []
        for rows in (~held_out & (arm == each) for each in range(n_arms)):
            part = design[rows]
            fits.append(np.linalg.solve(part.T @ part + penalty, part.T @ (reward[rows] - level)))
        predicted[held_out] = level + design[held_out] @ np.transpose(fits)
    return predicted


def from_replays(
    taken: list[NDArray[Any]], resampled: list[list[NDArray[Any]]], reward: NDArray[Any]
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
    found = snips(weights, reward)
    if not resampled:
        return found
    value = found.value
    means = np.array([[reward[r].mean() if len(r) else value for r in log] for log in resampled])
    within = means.var(1, ddof=1).mean()
    (n_logs, n_replays), total = means.shape, means.mean(1).var(ddof=1)
    between = max(0.0, total - within / n_replays)
    se = max(found.se, float(np.sqrt(between + within / len(used))))
    # Satterthwaite's degrees of freedom, since a difference of two variances is known less well.
    doubt = total**2 / (n_logs - 1) + (within / n_replays) ** 2 / (n_logs * (n_replays - 1))
    dof = np.clip(se**4 / doubt, FEWEST_DOF, n_logs - 1) if doubt else n_logs - 1
    return found._replace(se=se, dof=float(dof))
