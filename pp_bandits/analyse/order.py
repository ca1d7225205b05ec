"""What the order of a log's rows can be trusted for, and whether two logs share rows."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

TELLING_SDS = 5
WINDOW = 64


def sorted_groups(arm: NDArray[Any], reward: NDArray[Any], prob: NDArray[Any]) -> Any:
    """If the rows were sorted or dealt out, a group for each, within which time survives."""
    # Rows kept with these chances have independent, equally likely arms, whatever the logger did.
    kept = np.random.default_rng(0).random(len(arm)) * prob <= prob.min()
    by_arm = _is_patterned(arm[kept])
    by_reward = is_sorted_by_reward(arm, reward)
    if by_reward and _is_sorted(reward, within=0 * arm):
        # Drift alone bunches the arms among equal rewards.
        by_arm = by_arm and _is_sorted(arm, within=reward)
    keys = [arm] * by_arm + [reward] * by_reward
    return np.unique(np.column_stack(keys), axis=0, return_inverse=True)[1] if keys else None


def is_sorted_by_reward(arm: NDArray[Any], reward: NDArray[Any]) -> bool:
    return bool(np.ptp(reward)) and _is_sorted(reward, within=arm)


def is_sorted_by_arm(arm: NDArray[Any]) -> bool:
    return _is_sorted(arm, within=0 * arm)


def _is_sorted(values: NDArray[Any], within: NDArray[Any]) -> bool:
    """Or nearly, as after rows are appended to a sorted file, or when each day's are sorted."""

    def steps_against(each: NDArray[Any]) -> int:
        order = np.argsort(within, kind="stable")
        steps = np.diff(each[order])[np.diff(within[order]) == 0]
        return int(min((steps > 0).sum(), (steps < 0).sum()))

    mixed = np.random.default_rng(0).permutation(len(values))
    shuffled = np.empty_like(values)
    shuffled[np.argsort(within, kind="stable")] = values[np.lexsort((mixed, within))]
    return steps_against(values) <= steps_against(shuffled) // 20


def _is_patterned(arm: NDArray[Any]) -> bool:
    """Whether an arm follows itself far more often, or far less, than chance allows."""
    chance = ((np.bincount(arm) / len(arm)) ** 2).sum()
    repeats, n = (arm[1:] == arm[:-1]).sum(), len(arm) - 1
    return bool(abs(repeats - n * chance) > TELLING_SDS * np.sqrt(n * chance * (1 - chance)) + 1)


def interleaved(rows: NDArray[Any], groups: NDArray[Any], generator: Any) -> NDArray[Any]:
    """The rows in a random order that keeps each group's own."""
    places = generator.permutation(groups[rows])
    result = np.empty_like(rows)
    result[np.argsort(places, kind="stable")] = rows[np.argsort(groups[rows], kind="stable")]
    return result


def share_rows(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether rows, or runs of rows, recur between two logs far more than they do within one."""
    rows = [_hashes(each) for each in (one, other)]
    shortest = min(map(len, rows))
    if shortest < WINDOW // 4:
        return False
    if np.array_equal(np.sort(rows[0]), np.sort(rows[1])) and len(np.unique(rows[0])) > 8:
        return True
    recur = _recur(*rows) and _outcomes_recur(one, other, rows)
    return recur or _recur(*(_windows(each, min(WINDOW, shortest)) for each in rows))


def _outcomes_recur(one: dict[str, Any], other: dict[str, Any], rows: list[Any]) -> bool:
    """The same people may return, and then some meet the same arm and reward by chance."""
    people = [_hashes(e | dict.fromkeys(("arm", "reward"), 0 * e["arm"])) for e in (one, other)]
    chance = max(_chance(_hashes(each | {"x": each["x"][:, :0]})) for each in (one, other))
    return _pairs(*rows) > min(2 * chance, (1 + chance) / 2) * _pairs(*people)


def _hashes(columns: dict[str, Any]) -> NDArray[np.uint64]:
    # Rounded, since a row that was encoded twice comes back with other last digits.
    numbers = [columns["x"].round(4) + 0.0, columns["arm"], columns["reward"].astype(np.float32)]
    frame = pd.DataFrame(np.column_stack(numbers))
    return np.asarray(pd.util.hash_pandas_object(frame, index=False))


def _windows(hashes: NDArray[np.uint64], length: int) -> NDArray[np.uint64]:
    found = np.zeros(len(hashes) - length + 1, np.uint64)
    for at in range(length):
        found = found * np.uint64(0x9E3779B97F4A7C15) + hashes[at:][: len(found)]
    return found


def _pairs(one: NDArray[np.uint64], other: NDArray[np.uint64]) -> float:
    (a, in_one), (b, in_other) = (np.unique(each, return_counts=True) for each in (one, other))
    _, at_a, at_b = np.intersect1d(a, b, assume_unique=True, return_indices=True)
    return float(in_one[at_a] @ in_other[at_b])


def _chance(hashes: NDArray[np.uint64]) -> float:
    """That two of these are the same."""
    return (_pairs(hashes, hashes) - len(hashes)) / max(1, len(hashes) * (len(hashes) - 1))


def _recur(one: NDArray[np.uint64], other: NDArray[np.uint64]) -> bool:
    expected = max(_chance(one), _chance(other)) * len(one) * len(other)
    few = min(4, len(one) - 1, len(other) - 1)
    return bool(_pairs(one, other) > 2 * expected + TELLING_SDS * np.sqrt(expected) + few)
