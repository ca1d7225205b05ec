"""Estimates of a policy's mean reward from a log, with intervals that reflect the log's size."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

FOLDS = 5
RIDGE = 10.0


class Estimate(NamedTuple):
    value: float = np.nan
    se: float = np.nan
    ess: float = np.nan


def interval(estimate: Estimate, *, binary: bool, dof: float = np.inf) -> tuple[float, float]:
    """95%, for an error known to `dof` degrees of freedom.

    For 0/1 rewards it is Wilson's, which stays honest when few or no rows were rewarded.
    """
    value, se, ess = estimate
    if not ess > 0:
        return np.nan, np.nan
    if not binary or (se > 0 and not 0 < value < 1):
        half = se * special.stdtrit(min(dof, ess - 1), 0.975) if ess > 1 else np.inf
        return value - half, value + half
    share, z = min(max(value, 0), 1), special.stdtrit(min(dof, 1e6), 0.975)
    n = share * (1 - share) / se**2 if se > 0 else ess
    centre, half = share + z**2 / (2 * n), z * np.sqrt(share * (1 - share) / n + (z / (2 * n)) ** 2)
    return (centre - half) / (1 + z**2 / n), (centre + half) / (1 + z**2 / n)


def _ess(weights: NDArray[Any]) -> float:
    return float(weights.sum() ** 2 / (weights**2).sum()) if weights.any() else 0.0


def _mean_of(terms: NDArray[Any], weights: NDArray[Any]) -> Estimate:
    se = terms.std(ddof=1) / np.sqrt(len(terms)) if len(terms) > 1 else np.nan
    return Estimate(float(terms.mean()), float(se), _ess(weights))


def ips(weights: NDArray[Any], reward: NDArray[Any]) -> Estimate:
    return _mean_of(weights * reward, weights)


def snips(weights: NDArray[Any], reward: NDArray[Any]) -> Estimate:
    if not weights.any():
        return Estimate(ess=0.0)
    value = np.average(reward, weights=weights)
    se = np.linalg.norm(weights * (reward - value)) / weights.sum()
    return Estimate(float(value), float(se), _ess(weights))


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
    value, floor, ess = snips(weights, reward)
    if not resampled:
        return Estimate(value, floor, ess)
    means = np.array([[reward[r].mean() if len(r) else value for r in log] for log in resampled])
    within = means.var(1, ddof=1).mean()
    between = max(0.0, means.mean(1).var(ddof=1) - within / means.shape[1])
    return Estimate(value, max(floor, float(np.sqrt(between + within / len(used)))), ess)
