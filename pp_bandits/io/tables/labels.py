"""Decide which spellings in a column are one label."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pp_bandits.core import validate
from pp_bandits.io.tables import numbers
from pp_bandits.io.tables.grid import TEXT, key, note, spelling

Groups = dict[str, list[str]]
"""Each label's name, in order, and the cells that stand for it."""


def group(cells: Iterable[str], values: Mapping[str, float], exact: bool) -> Groups:
    """Sorted labels, each named after its first cell. `values` holds all cells' numbers or none."""
    alike: dict[tuple[float | str, str], list[str]] = {}
    for cell in cells:
        loose = values[cell] if values else key(cell)
        alike.setdefault((loose, spelling(cell) if exact else ""), []).append(cell)

    def name(cell: str) -> str:
        plain = values and not exact and not set(cell) & set("%$€£")
        return repr(values[cell]).removesuffix(".0") if plain else spelling(cell)

    return {name(same[0]): same for _, same in sorted(alike.items())}


def match(
    cells: pd.Series, names: Sequence[str], values: Callable[[pd.Series], Mapping[str, float]]
) -> Groups:
    """Give each cell to the name spelt alike, or else to the only one of its key or number."""
    groups: Groups = {name: [] for name in names}

    def assign(
        left: Iterable[str], of_cell: Callable[[str], Hashable], of_names: Iterable[Hashable]
    ) -> list[str]:
        only = pd.Series(names, of_names)
        owner = only[~only.index.duplicated(keep=False) & only.index.notna()].to_dict()
        unmatched: list[str] = []
        for cell in left:
            groups.get(owner.get(of_cell(cell)), unmatched).append(cell)
        return unmatched

    left = assign(cells.unique(), spelling, names)
    left = assign(left, key, [key(name) for name in names])
    if left:
        value = values(cells[cells.isin(left)]).get
        for mark in ".,":
            left = assign(left, value, numbers.parse(pd.Series(names, dtype=TEXT), mark))
    return groups


def codes(cells: pd.Series, groups: Groups, column: str, apart: str) -> NDArray[np.intp]:
    """Each cell's position among the groups, or -1. Spellings that were merged are reported."""
    spellings = (list(dict.fromkeys(map(spelling, same))) for same in groups.values())
    if merged := [validate.listing(same) for same in spellings if len(same) > 1]:
        more = f", and {len(merged) - 1} more like it" if len(merged) > 1 else ""
        note(f"read {merged[0]} in {column!r} as one value{more}; to keep them apart, {apart}")
    position = {cell: at for at, same in enumerate(groups.values()) for cell in same}
    return np.asarray(cells.map(position).astype(float).fillna(-1), np.intp)
