"""Read a labelled table as an environment, or a table of decisions as a log."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pp_bandits.core import validate
from pp_bandits.envs.labelled import Labelled
from pp_bandits.io.logs import as_log
from pp_bandits.io.tables.features import encode
from pp_bandits.io.tables.grid import key
from pp_bandits.io.tables.table import Format, Source, Table

MAX_ARMS = 200
Column = str | int


def read_labelled(
    source: Source,
    *,
    label: Column,
    features: Sequence[Column] | None = None,
    drop: Sequence[Column] = (),
    categorical: Sequence[Column] = (),
    arms: Sequence[str] | None = None,
    format: Format | None = None,
) -> Labelled:
    """A CSV, TSV, Parquet or xlsx file, or a DataFrame, as a bandit problem with an arm a label.

    Columns are names or positions from 1. `features` defaults to all other columns, less `drop`.
    `categorical` columns are categories even if they hold numbers. `arms` orders the labels.
    """
    table = Table(source, [str(label)], format)
    return labelled_from(table, label, features, drop, categorical, arms)


def labelled_from(
    table: Table,
    label: Column,
    features: Sequence[Column] | None,
    drop: Sequence[Column],
    categorical: Sequence[Column],
    arms: Sequence[str] | None,
) -> Labelled:
    column = table.find(label)
    table.drop_gaps(column, f"label in {column!r}")
    labels, arm_names = _arms(table, column, arms)
    x, feature_names = _features(table, [column], features, drop, categorical)
    return Labelled(x, labels, arm_names=arm_names, feature_names=feature_names)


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
) -> xr.Dataset:
    """A table of decisions as a log, with the options of `read_labelled`.

    Logs often hold columns recorded after the decision, so by default the only feature is an
    intercept; `features=None` takes all other columns. `arms` may list arms that were never pulled.
    """
    wanted = [column for column in (arm, reward, propensity) if column is not None]
    table = Table(source, [str(column) for column in wanted], format)
    roles = [table.find(column) for column in wanted]
    if len(set(roles)) < len(roles):
        raise ValueError("the arm, the reward and the propensity must be different columns")
    table.drop_gaps(roles[0], f"arm in {roles[0]!r}")
    values = [table.numbers(column) for column in roles[1:]]
    for column, found in zip(roles[1:], values, strict=True):
        # Dropping these rows would bias every estimate, since gaps are rarely random.
        if found.isna().any():
            raise ValueError(
                f"{table.where(column, found.isna())}; fill that gap or remove the row"
            )
    if propensity is not None and (bad := (values[1] <= 0) | (values[1] > 1)).any():
        raise ValueError(f"{table.where(roles[2], bad)}; a propensity is above 0 and at most 1")
    chosen, arm_names = _arms(table, roles[0], arms)
    x, feature_names = _features(table, roles, features, drop, categorical)
    return as_log(
        x=x,
        arm=chosen,
        reward=values[0],
        prob=None if propensity is None else values[1],
        n_arms=len(arm_names),
        arm_names=arm_names,
        feature_names=feature_names,
    )


def _arms(table: Table, column: str, order: Sequence[str] | None) -> tuple[NDArray[Any], list[str]]:
    codes, names = table.labels(
        column, MAX_ARMS, "each becomes an arm, so is this the right column?"
    )
    if order is not None:
        place = {key(name): at for at, name in enumerate(order)}
        if unknown := [name for name in names if key(name) not in place]:
            raise ValueError(f"--arms lacks {validate.listing(unknown)}, found in {column!r}")
        codes = np.array([place[key(name)] for name in names])[codes]
        names = [str(name).strip() for name in order]
    if len(names) < 2:
        raise ValueError(f"the column {column!r} has only the value {names[0]!r}; two are needed")
    return codes, names


def _features(
    table: Table,
    roles: Sequence[str],
    features: Sequence[Column] | None,
    drop: Sequence[Column],
    categorical: Sequence[Column],
) -> tuple[NDArray[np.float64], list[str]]:
    def found(columns: Sequence[Column]) -> list[str]:
        return [
            table.find(column) for column in ([columns] if isinstance(columns, str) else columns)
        ]

    chosen = [c for c in table.cells if c not in roles] if features is None else found(features)
    if leaked := [column for column in chosen if column in roles]:
        raise ValueError(f"the column {leaked[0]!r} holds the answer, so it cannot be a feature")
    dropped = found(drop)
    return encode(table, [c for c in dict.fromkeys(chosen) if c not in dropped], found(categorical))
