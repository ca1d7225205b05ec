"""Refuse a row that sums up the others, which would otherwise become an arm."""

import math
import re

import numpy as np

from pp_bandits.core.arrays import Floats
from pp_bandits.io.tables.table import Table

_SUMMARY = re.compile(r"(?i)((grand )?totals?|sum|summe|gesamt|average|avg|mean|overall|all)\W*")


def refuse(table: Table, column: str) -> None:
    """`column` holds the arms. A total has an arm that no other row has."""
    arms = table.cells[column]
    alone = ~arms.duplicated(keep=False)
    total = alone & arms.str.contains(r"\btotals?\b", case=False).astype(bool)
    total |= arms.str.contains(r"\bsub-?totals?\b", case=False).astype(bool)
    first, last = arms.index[[0, -1]]
    total[last] |= alone[last] and any(map(_SUMMARY.fullmatch, table.cells.loc[last]))
    for line in (first, last):
        total[line] |= alone[line] and any(_sums(table, other, line) for other in table.cells)
    if total.any():
        raise ValueError(
            f"{table.where(column, total)}, and looks like a row of totals; remove it, or list "
            "every arm in arms= if it is data"
        )


def refuse_among_rewards(
    table: Table, columns: list[str], values: Floats, *, declared: bool
) -> None:
    """Each column is an arm. Unless they were named, one that numbers the rows is none."""
    for line in table.cells.index[[0, -1]]:
        if sum(_sums(table, column, line) for column in columns) > len(columns) / 2:
            raise ValueError(f"line {line} of {table.name} looks like a row of totals; remove it")
    counting = (np.diff(values, axis=0) > 0).all(0) & (len(values) > 3)
    if not declared and counting.any():
        raise ValueError(
            f"the column {columns[counting.argmax()]!r} rises in every row, like an ID or a time; "
            "leave it out with drop=, or name the arms' columns in rewards="
        )


def _sums(table: Table, column: str, line: int) -> bool:
    """Whether the cell on this line is the sum of the rest of its column."""
    try:
        values = table.numbers(column)
    except ValueError:
        return False
    rest = values.drop(line).dropna()
    # A sum of two or three terms, or one that is among its terms, is easily a coincidence.
    telling = len(rest) > 3 and not (rest == values[line]).any()
    return telling and math.isclose(rest.sum(), values[line], rel_tol=1e-6)
