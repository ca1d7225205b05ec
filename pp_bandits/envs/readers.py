"""Read a labelled table as an environment, or a table of decisions as a log."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from pp_bandits.core import validate
from pp_bandits.core.arrays import Integers
from pp_bandits.envs.labelled import Labelled, RewardTable
from pp_bandits.io.logs import as_log, encoded
from pp_bandits.io.tables import totals
from pp_bandits.io.tables.encoding import Encoding
from pp_bandits.io.tables.features import encode
from pp_bandits.io.tables.grid import spelling
from pp_bandits.io.tables.table import Format, Source, Table
from pp_bandits.io.terms import Terms

MAX_ARMS = 200
Column = str | int
Like = xr.Dataset | Labelled | RewardTable
"""A log or a table that was read before, whose arms and features are to be made again."""


class Selection(NamedTuple):
    """Which columns become features, and how."""

    features: Sequence[Column] | None
    drop: Sequence[Column]
    categorical: Sequence[Column]
    like: Like | None = None


def read_labelled(
    source: Source,
    *,
    label: Column,
    features: Sequence[Column] | None = None,
    drop: Sequence[Column] = (),
    categorical: Sequence[Column] = (),
    arms: Sequence[str] | None = None,
    format: Format | None = None,
    like: Like | None = None,
) -> Labelled:
    """Read a classification table as an environment, with one arm for each label.

    The features become an intercept, standardised numbers and centred indicators of categories.
    A column is given by its name, or by its position from 1, or back from -1.

    Args:
        source: The path of a CSV, TSV, Parquet or xlsx file, or a pandas DataFrame.
        label: The column of labels.
        features: The columns to learn from; by default, all the others.
        drop: Columns to leave out of the features.
        categorical: Columns in which each spelling is a category, even if it is a number.
        arms: All the labels in order, `[n_arms]`. A cell spelt as one of them is that label, even
            "NA" or "1.10". By default, the labels are sorted.
        format: How the file is written, where that cannot be detected.
        like: A log or a table that was read before. Its arms and features are made again, with its
            centres, scales, fills and categories.

    Examples:
        >>> table = pd.DataFrame({"light": [0.3, 1.2, 0.8], "size": ["small", "large", "large"]})
        >>> env = pb.tables.read_labelled(table, label="size")
        >>> env.arm_names, env.feature_names
        (['large', 'small'], ['intercept', 'light'])
    """
    table = Table(source, [str(label)], format)
    return labelled_from(
        table,
        label,
        arms,
        Selection(features=features, drop=drop, categorical=categorical, like=like),
    )


def labelled_from(
    table: Table, label: Column, arms: Sequence[str] | None, selection: Selection
) -> Labelled:
    column = table.find(label)
    table.categorical.update(_find(table, selection.categorical))
    labels, arm_names = _arms(table, column, "label", arms, selection.like)
    x, encoding = _features(table, [column], selection)
    env = Labelled(x, labels, arm_names=arm_names, feature_names=encoding.names)
    env._encoding = encoding
    return env


def read_log(
    source: Source,
    *,
    arm: Column,
    reward: Column,
    propensity: Column | None = None,
    features: Sequence[Column] | None = (),
    drop: Sequence[Column] = (),
    categorical: Sequence[Column] = (),
    arms: Sequence[str] | None = None,
    format: Format | None = None,
    like: Like | None = None,
) -> xr.Dataset:
    """Read a table of past decisions as a log, for `pb.fit`, `pb.replay` or `pb.estimate`.

    Args:
        source: The path of a CSV, TSV, Parquet or xlsx file, or a pandas DataFrame.
        arm: The column of chosen arms, by name or by position from 1.
        reward: The column of rewards.
        propensity: The column that holds each chosen arm's probability, if there is one.
        features: The columns to learn from, or None for all the others. Logs often hold columns
            recorded after the decision, so by default the only feature is an intercept.
        drop: Columns to leave out of the features.
        categorical: Columns in which each spelling is a category, even if it is a number.
        arms: All the arms' names in order, `[n_arms]`, including any that were never chosen.
        format: How the file is written, where that cannot be detected.
        like: A log or a table that was read before. Its arms and features are made again, with its
            centres, scales, fills and categories.

    Returns:
        A log, as `pb.as_log` makes.

    Examples:
        >>> table = pd.DataFrame({"item": ["b", "a", "b"], "click": ["yes", "no", "no"]})
        >>> log = pb.tables.read_log(table, arm="item", reward="click")
        >>> log["arm"].values.tolist(), log["reward"].values.tolist()
        ([1, 0, 1], [1.0, 0.0, 0.0])
    """
    wanted = [column for column in (arm, reward, propensity) if column is not None]
    lists = features, drop, categorical
    is_listed = like is None and not drop and all(isinstance(each, list | tuple) for each in lists)
    used = [*wanted, *(features or ()), *categorical] if is_listed else []
    table = Table(source, list(map(str, wanted)), format, list(map(str, used)))
    roles = [table.find(column) for column in wanted]
    if len(set(roles)) < len(roles):
        raise ValueError("the arm, the reward and the propensity must be different columns")
    table.categorical.update(_find(table, categorical))
    chosen, arm_names = _arms(table, table.find(arm), "arm", arms, like)
    rewards = _complete(table, table.find(reward))
    prob = None if propensity is None else _propensities(table, table.find(propensity))
    selection = Selection(features=features, drop=drop, categorical=categorical, like=like)
    x, encoding = _features(table, roles, selection)
    log = as_log(
        x=x,
        arm=chosen,
        reward=rewards,
        prob=prob,
        n_arms=len(arm_names),
        arm_names=arm_names,
        feature_names=encoding.names,
    )
    return encoded(log, encoding)


def read_rewards(
    source: Source,
    *,
    rewards: Sequence[Column] | None = None,
    features: Sequence[Column] | None = None,
    drop: Sequence[Column] = (),
    categorical: Sequence[Column] = (),
    format: Format | None = None,
    like: Like | None = None,
) -> RewardTable:
    """Read a table with one reward column for each arm as an environment.

    Each run meets the rows in its own order. Regret is against the best reward in each row.

    Args:
        source: The path of a CSV, TSV, Parquet or xlsx file, or a pandas DataFrame.
        rewards: The arms' columns, `[n_arms]`; by default, all but `features` and `drop`.
        features: The columns to learn from; by default, all the others.
        drop: Columns to leave out.
        categorical: Columns in which each spelling is a category, even if it is a number.
        format: How the file is written, where that cannot be detected.
        like: A log or a table that was read before. Its arms and features are made again, with its
            centres, scales, fills and categories.
    """
    if like is not None and not rewards:
        rewards = Terms.of(like).arm_names
    table = Table(source, [str(column) for column in rewards or ()], format)
    return rewards_from(
        table, rewards, Selection(features=features, drop=drop, categorical=categorical, like=like)
    )


def rewards_from(
    table: Table, rewards: Sequence[Column] | None, selection: Selection
) -> RewardTable:
    table.categorical.update(_find(table, selection.categorical))
    spoken_for = _find(table, selection.features or ()) + _find(table, selection.drop)
    columns = _find(table, rewards or ()) or [c for c in table.cells if c not in spoken_for]
    if not 2 <= len(set(columns)) == len(columns) <= MAX_ARMS:
        raise ValueError(f"rewards= must name from 2 to {MAX_ARMS} different columns")
    values = np.column_stack([_complete(table, column) for column in columns])
    totals.refuse_among_rewards(table, columns, values, declared=bool(rewards))
    x, encoding = _features(table, columns, selection)
    return RewardTable(x, values, columns, encoding)


def _complete(table: Table, column: str) -> pd.Series:
    values = table.numbers(column)
    # Dropping these rows would bias every estimate, since gaps are rarely random.
    if values.isna().any():
        raise ValueError(f"{table.where(column, values.isna())}; fill that gap or remove the row")
    return values


def _propensities(table: Table, column: str) -> pd.Series:
    values = _complete(table, column)
    if (bad := (values <= 0) | (values > 1)).any():
        raise ValueError(f"{table.where(column, bad)}; a propensity is above 0 and at most 1")
    return values


def _find(table: Table, columns: Sequence[Column]) -> list[str]:
    return [table.find(column) for column in ([columns] if isinstance(columns, str) else columns)]


def _arms(
    table: Table, column: str, role: str, order: Sequence[str] | None, like: Like | None
) -> tuple[Integers, list[str]]:
    """Each row's arm, and the arms' names. Rows that have none are dropped from the table."""
    if order is None and like is not None:
        order = Terms.of(like).arm_names
    names = [] if order is None else [spelling(name) for name in order]
    table.drop_gaps(column, f"{role} in {column!r}", names, " unless arms= lists it")
    if order is None:
        advice = "each becomes an arm, so is this the right column?"
        codes, names = table.labels(column, MAX_ARMS, advice, "list each in arms=")
        totals.refuse(table, column)
    else:
        codes = table.declared_labels(column, validate.names("arms=", names, len(names), ""))
        if len(unknown := table.cells[column][codes < 0]):
            raise ValueError(
                f"arms= lacks {validate.listing(unknown.unique().tolist())}, found in {column!r} "
                f"from line {unknown.index[0]} of {table.name}"
            )
    if len(names) < 2:
        raise ValueError(f"the column {column!r} has only the value {names[0]!r}; two are needed")
    return codes, names


def _features(
    table: Table, roles: Sequence[str], selection: Selection
) -> tuple[NDArray[np.float64], Encoding]:
    features = selection.features
    drop = selection.drop
    if selection.like is not None:
        if features or drop:
            raise ValueError("like= settles the features, so leave out features= and drop=")
        terms = Terms.of(selection.like)
        encoding = terms.encoding or Encoding([])
        if encoding.names != terms.feature_names:
            raise ValueError("like= must have been read from a table, or it has no columns")
        return encoding.filled(encoding.of_table(table)), encoding
    others = [column for column in table.cells if column not in roles]
    chosen = others if features is None else _find(table, features)
    if leaked := [column for column in chosen if column in roles]:
        raise ValueError(f"the column {leaked[0]!r} holds the answer, so it cannot be a feature")
    dropped = _find(table, drop)
    kept = [column for column in dict.fromkeys(chosen) if column not in dropped]
    x, encoding = encode(table, kept, declared=features is not None)
    return encoding.filled(x), encoding
