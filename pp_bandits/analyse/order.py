"""What the order of a log's rows can be trusted for, and whether two logs share rows."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pp_bandits.core.arrays import Floats, Integers, Numbers
from pp_bandits.core.records import Columns

TELLING_SDS = 5
WINDOW = 64
_SCATTER = np.uint64(0x9E3779B97F4A7C15)
"""Knuth's multiplier, which sends near numbers far apart."""


def sorted_groups(arm: Integers, reward: Floats, prob: Floats) -> Integers | None:
    """If the rows were sorted or dealt out, a group for each, within which time survives."""
    # Rows kept with these chances have independent, equally likely arms, whatever the logger did.
    kept = np.random.default_rng(0).random(len(arm)) * prob <= prob.min()
    by_arm = _is_patterned(arm[kept])
    by_reward = is_sorted_by_reward(arm, reward)
    if by_reward and _is_sorted(reward, within=np.zeros_like(arm)):
        # Drift alone bunches the arms among equal rewards.
        by_arm = by_arm and _is_sorted(arm, within=reward)
    keys: list[Numbers] = []
    if by_arm:
        keys.append(arm)
    if by_reward:
        keys.append(reward)
    if not keys:
        return None
    _, groups = np.unique(np.column_stack(keys), axis=0, return_inverse=True)
    return groups


def is_sorted_by_reward(arm: Integers, reward: Floats) -> bool:
    return bool(np.ptp(reward)) and _is_sorted(reward, within=arm)


def is_sorted_by_arm(arm: Integers) -> bool:
    return _is_sorted(arm, within=np.zeros_like(arm))


def _is_sorted(values: Numbers, within: Numbers) -> bool:
    """Or nearly, as after rows are appended to a sorted file, or when each day's are sorted."""

    def steps_against(series: Numbers) -> int:
        order = np.argsort(within, kind="stable")
        steps = np.diff(series[order])[np.diff(within[order]) == 0]
        return int(min((steps > 0).sum(), (steps < 0).sum()))

    mixed = np.random.default_rng(0).permutation(len(values))
    shuffled = np.empty_like(values)
    shuffled[np.argsort(within, kind="stable")] = values[np.lexsort((mixed, within))]
    return steps_against(values) <= steps_against(shuffled) // 20


def _is_patterned(arm: Integers) -> bool:
    """Whether an arm follows itself far more often, or far less, than chance allows."""
    chance = ((np.bincount(arm) / len(arm)) ** 2).sum()
    repeats = (arm[1:] == arm[:-1]).sum()
    n = len(arm) - 1
    return bool(abs(repeats - n * chance) > TELLING_SDS * np.sqrt(n * chance * (1 - chance)) + 1)


def interleaved(rows: Integers, groups: Integers, generator: np.random.Generator) -> Integers:
    """The rows in a random order that keeps each group's own."""
    places = generator.permutation(groups[rows])
    result = np.empty_like(rows)
    result[np.argsort(places, kind="stable")] = rows[np.argsort(groups[rows], kind="stable")]
    return result


def share_rows(one: Columns, other: Columns) -> bool:
    """Whether rows, or runs of rows, recur between two logs far more than they do within one."""
    ours = _hashes(one)
    theirs = _hashes(other)
    shortest = min(len(ours), len(theirs))
    if shortest < WINDOW // 4:
        return False
    if np.array_equal(np.sort(ours), np.sort(theirs)) and len(np.unique(ours)) > 8:
        return True
    if _recur(ours, theirs) and _outcomes_recur(one, other, _pairs(ours, theirs)):
        return True
    length = min(WINDOW, shortest)
    return _recur(_windows(ours, length), _windows(theirs, length))


def _outcomes_recur(one: Columns, other: Columns, equal_rows: float) -> bool:
    """The same people may return, and then some meet the same arm and reward by chance."""

    def people(log: Columns) -> NDArray[np.uint64]:
        blank = np.zeros_like(log["arm"])
        return _hashes(log | {"arm": blank, "reward": blank})

    def outcomes(log: Columns) -> NDArray[np.uint64]:
        return _hashes(log | {"x": log["x"][:, :0]})

    chance = max(_chance(outcomes(one)), _chance(outcomes(other)))
    return equal_rows > min(2 * chance, (1 + chance) / 2) * _pairs(people(one), people(other))


def _hashes(columns: Columns) -> NDArray[np.uint64]:
    # Rounded, since a row that was encoded twice comes back with other last digits.
    numbers = [columns["x"].round(4) + 0.0, columns["arm"], columns["reward"].astype(np.float32)]
    frame = pd.DataFrame(np.column_stack(numbers))
    return np.asarray(pd.util.hash_pandas_object(frame, index=False))


def _windows(hashes: NDArray[np.uint64], length: int) -> NDArray[np.uint64]:
    """A hash of each run of so many rows."""
    runs = np.zeros(len(hashes) - length + 1, np.uint64)
    for at in range(length):
        runs = runs * _SCATTER + hashes[at:][: len(runs)]
    return runs


def _pairs(one: NDArray[np.uint64], other: NDArray[np.uint64]) -> float:
    """The number of ways to take an equal hash from each."""
    a, in_one = np.unique(one, return_counts=True)
    b, in_other = np.unique(other, return_counts=True)
    _, at_a, at_b = np.intersect1d(a, b, assume_unique=True, return_indices=True)
    return float(in_one[at_a] @ in_other[at_b])


def _chance(hashes: NDArray[np.uint64]) -> float:
    """That two of these are the same."""
    return (_pairs(hashes, hashes) - len(hashes)) / max(1, len(hashes) * (len(hashes) - 1))


def _recur(one: NDArray[np.uint64], other: NDArray[np.uint64]) -> bool:
    expected = max(_chance(one), _chance(other)) * len(one) * len(other)
    few = min(4, len(one) - 1, len(other) - 1)
    return bool(_pairs(one, other) > 2 * expected + TELLING_SDS * np.sqrt(expected) + few)
