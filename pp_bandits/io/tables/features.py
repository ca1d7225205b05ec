"""Columns as model features: an intercept, standardised numbers and centred indicators."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pp_bandits.core import validate
from pp_bandits.io.tables.table import Table, note

MAX_CATEGORIES, MAX_FEATURES, MAX_CELLS = 100, 500, 2 * 10**8
ID_ROWS = 20
_DROP = "leave it out with --drop"


def standardised(values: NDArray[Any]) -> NDArray[np.float64]:
    """Centred, and scaled to sd 1 unless the values are an indicator's."""
    indicator = np.isin(values, (0, 1)).all()
    return (values - values.mean()) / (1 if indicator else values.std() or 1)


def encode(
    table: Table, columns: Sequence[str], categorical: Sequence[str]
) -> tuple[NDArray[np.float64], list[str]]:
    n_rows = len(table.cells)
    features: dict[str, Any] = {"intercept": np.ones(n_rows)}
    constant = []
    for column in columns:
        numeric = column not in categorical and table.is_numeric(column)
        found = _from_numbers(table, column) if numeric else _from_categories(table, column)
        if not found:
            constant.append(column)
        for name, values in found.items():
            features[f"{name} (column)" if name in features else name] = values
        if len(features) > MAX_FEATURES or len(features) * n_rows > MAX_CELLS:
            raise ValueError(
                f"at the column {column!r} the features pass the limit of {MAX_FEATURES}, or of "
                f"{MAX_CELLS:,} cells; choose fewer with --features or --drop"
            )
    if constant:
        note(f"left out as constant or an index: {validate.listing(constant)}")
    x = np.ones((n_rows, len(features)))
    for at, values in enumerate(list(features.values())[1:], 1):
        x[:, at] = standardised(values.astype(float))
    return x, list(features)


def _from_numbers(table: Table, column: str) -> dict[str, Any]:
    values = table.numbers(column, f"; mend it, {_DROP}, or use --categorical")
    if values.nunique(dropna=False) < 2:
        return {}
    if len(values) >= ID_ROWS and (values % 1 == 0).all() and values.is_unique:
        counts_rows = values.max() - values.min() < 1.1 * len(values)
        if column == "column 1" and table.has_header:
            return {}  # The unnamed index that pandas and R write.
        if counts_rows or re.search(r"(?i:(^|[\W_])id$)|[a-z]I[dD]$", column):
            raise _identifier(column)
    gaps = values.isna()
    if not gaps.any():
        return {column: values.to_numpy()}
    note(f"filled {gaps.sum():,} gaps in {column!r} with its median, {values.median():g}")
    if values.nunique() == 1:
        return {f"{column} missing": gaps.to_numpy()}
    return {column: values.fillna(values.median()).to_numpy()}


def _from_categories(table: Table, column: str) -> dict[str, Any]:
    codes, names = table.labels(
        column, MAX_CATEGORIES, f"if it is an ID, a date or free text, {_DROP}"
    )
    if len(codes) >= ID_ROWS and len(names) > 0.9 * len(codes):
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
