"""Columns as model features: an intercept, standardised numbers and centred indicators."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pp_bandits.core import validate
from pp_bandits.io.tables.header import is_index
from pp_bandits.io.tables.notes import note
from pp_bandits.io.tables.table import Table

MAX_CATEGORIES, MAX_FEATURES, MAX_CELLS = 100, 500, 2 * 10**8
ID_ROWS = 20
_DROP = "leave it out with drop="


def standardised(values: NDArray[Any]) -> NDArray[np.float64]:
    """Centred, and scaled to sd 1 unless the values are an indicator's."""
    indicator = np.isin(values, (0, 1)).all()
    return (values - values.mean()) / (1 if indicator else values.std() or 1)


def encode(
    table: Table, columns: Sequence[str], declared: bool
) -> tuple[NDArray[np.float64], list[str]]:
    """Columns that the user `declared` as features, or as categories, are never taken for IDs."""
    n_rows = len(table.cells)
    features: dict[str, Any] = {"intercept": np.ones(n_rows)}
    constant = []
    for column in columns:
        if column in table.categorical:
            found = _from_categories(table, column, declared=True)
        elif not declared and _is_index(table, column):
            found = {}
        else:
            read = _from_numbers if table.is_numeric(column) else _from_categories
            found = read(table, column, declared)
        if not found:
            constant.append(column)
        for name, values in found.items():
            features[f"{name} (column)" if name in features else name] = values
        if len(features) > MAX_FEATURES or len(features) * n_rows > MAX_CELLS:
            raise ValueError(
                f"at the column {column!r} the features pass the limit of {MAX_FEATURES}, or of "
                f"{MAX_CELLS:,} cells; choose fewer with features= or drop="
            )
    if constant:
        note(f"left out as constant or an index: {validate.listing(constant)}")
    x = np.ones((n_rows, len(features)))
    for at, values in enumerate(list(features.values())[1:], 1):
        x[:, at] = standardised(values.astype(float))
    return x, list(features)


def _is_index(table: Table, column: str) -> bool:
    """The unnamed first column that pandas and R write."""
    return column == "column 1" and table.has_header and is_index(table.cells[column])


def _from_numbers(table: Table, column: str, declared: bool) -> dict[str, Any]:
    values = table.numbers(column, f"; mend it, {_DROP}, or use categorical=")
    if values.nunique(dropna=False) < 2:
        return {}
    if not declared and len(values) >= ID_ROWS and (values % 1 == 0).all() and values.is_unique:
        counts_rows = values.max() - values.min() < 1.1 * len(values)
        if counts_rows or re.search(r"(?i:(^|[\W_])id$)|[a-z]I[dD]$", column):
            raise _identifier(column)
    gaps = values.isna()
    if not gaps.any():
        return {column: values.to_numpy()}
    note(f"filled {gaps.sum():,} gaps in {column!r} with its median, {values.median():g}")
    if values.nunique() == 1:
        return {f"{column} missing": gaps.to_numpy()}
    return {column: values.fillna(values.median()).to_numpy()}


def _from_categories(table: Table, column: str, declared: bool) -> dict[str, Any]:
    codes, names = table.labels(
        column, MAX_CATEGORIES, f"if it is an ID, a date or free text, {_DROP}"
    )
    if not declared and len(codes) >= ID_ROWS and len(names) > 0.9 * len(codes):
        raise _identifier(column)
    indicators = {f"{column}={name}": codes == at for at, name in enumerate(names)}
    if (gaps := codes < 0).any():
        note(f"gave the {gaps.sum():,} gaps in {column!r} a category of their own")
        indicators[f"{column} missing"] = gaps
    # Of two categories, one indicator says it all; of one, none is needed.
    return indicators if len(indicators) > 2 else dict(list(indicators.items())[1:])


def _identifier(column: str) -> ValueError:
    return ValueError(
        f"the column {column!r} looks like an ID, with a new value in each row; {_DROP}"
    )
