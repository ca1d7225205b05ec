"""Columns as model features: an intercept, standardised numbers and centred indicators."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pp_bandits.core import validate
from pp_bandits.core.arrays import Floats
from pp_bandits.io.tables.encoding import GAP, Column, Encoding, Feature
from pp_bandits.io.tables.grid import note
from pp_bandits.io.tables.header import is_index
from pp_bandits.io.tables.table import Table

MAX_CATEGORIES = 100
MAX_FEATURES = 500
MAX_CELLS = 2 * 10**8
ID_ROWS = 20
_DROP = "leave it out with drop="


def encode(
    table: Table, columns: Sequence[str], declared: bool
) -> tuple[NDArray[np.float64], Encoding]:
    """Columns that the user `declared` as features, or as categories, are never taken for IDs."""
    n_rows = len(table.cells)
    encoded = []
    names = {"intercept"}
    for name in columns:
        if name in table.categorical:
            column, raw = _from_categories(table, name, declared=True)
        elif not declared and _is_index(table, name):
            continue
        else:
            read = _from_numbers if table.is_numeric(name) else _from_categories
            column, raw = read(table, name, declared)
        features = [
            replace(each, name=f"{each.name} (column)") if each.name in names else each
            for each in column.features
        ]
        names.update(each.name for each in features)
        if len(names) > MAX_FEATURES or len(names) * n_rows > MAX_CELLS:
            raise ValueError(
                f"at the column {name!r} the features pass the limit of {MAX_FEATURES}, or of "
                f"{MAX_CELLS:,} cells; choose fewer with features= or drop="
            )
        features = [_standardised(each, column.encode(raw, each), column.fill) for each in features]
        encoded.append((replace(column, features=features), raw))
    used = {column.name for column, _ in encoded if column.features}
    if constant := [name for name in columns if name not in used]:
        note(f"left out as constant or an index: {validate.listing(constant)}")
    x = np.ones((n_rows, len(names)))
    parts = (column.encode(raw, each) for column, raw in encoded for each in column.features)
    for at, values in enumerate(parts, 1):
        x[:, at] = values
    return x, Encoding([column for column, _ in encoded])


def _standardised(feature: Feature, values: Floats, fill: float | None) -> Feature:
    """Centred, and scaled to sd 1 unless the values are an indicator's."""
    values = np.nan_to_num(values, nan=fill or 0)
    is_indicator = np.isin(values, (0, 1)).all()
    centre = float(values.mean())
    scale = 1.0 if is_indicator else float(values.std())
    reach = float(np.abs(values - centre).max()) / scale
    return replace(feature, centre=centre, scale=scale, reach=reach)


def _is_index(table: Table, column: str) -> bool:
    """The unnamed first column that pandas and R write."""
    return column == "column 1" and table.has_header and is_index(table.cells[column])


def _is_constant(values: pd.Series) -> bool:
    """But for rounding, in float64; or in float32, if they are fractions that it wrote."""
    span = values.max() - values.min()
    size = values.abs().max()
    if not span > 1e-13 * size:
        return True
    if span > 4e-7 * size or (values % 1 == 0).sum() == values.count():
        return False
    singles = values.dropna().unique()
    return all(each in (float(np.float32(each)), float(str(np.float32(each)))) for each in singles)


def _from_numbers(table: Table, name: str, declared: bool) -> tuple[Column, NDArray[np.float64]]:
    values = table.numbers(name, f"; mend it, {_DROP}, or use categorical=")
    if not declared and len(values) >= ID_ROWS and (values % 1 == 0).all() and values.is_unique:
        counts_rows = values.max() - values.min() < 1.1 * len(values)
        if counts_rows or re.search(r"(?i:(^|[\W_])id$)|[a-z]I[dD]$", name):
            raise _identifier(name)
    gaps = len(values) - values.count()
    features = []
    fill = float(values.median()) if values.count() else None
    if fill is not None and gaps:
        note(f"filled {gaps:,} gaps in {name!r} with its median, {fill:g}")
    if not _is_constant(values):
        features = [Feature(name, None)]
    elif fill is not None and gaps:
        features = [Feature(f"{name} missing", GAP)]
    return Column(name, None, fill, features), values.to_numpy(float)


def _from_categories(table: Table, name: str, declared: bool) -> tuple[Column, NDArray[np.float64]]:
    advice = f"if it is an ID, a date or free text, {_DROP}"
    codes, levels = table.labels(name, MAX_CATEGORIES, advice)
    if not declared and len(codes) >= ID_ROWS and len(levels) > 0.9 * len(codes):
        raise _identifier(name)
    features = [Feature(f"{name}={level}", at) for at, level in enumerate(levels)]
    if (gaps := codes < 0).any():
        note(f"gave the {gaps.sum():,} gaps in {name!r} a category of their own")
        features.append(Feature(f"{name} missing", GAP))
    # Of two categories, one indicator says it all; of one, none is needed.
    features = features if len(features) > 2 else features[1:]
    return Column(name, levels, None, features), np.where(gaps, np.nan, codes)


def _identifier(column: str) -> ValueError:
    symptom = "looks like an ID, with a new value in each row"
    return ValueError(f"the column {column!r} {symptom}; {_DROP}")
