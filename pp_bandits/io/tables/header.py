"""Tell a grid's title, header and row names from its data."""

import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from pp_bandits.io.tables import delimited
from pp_bandits.io.tables.grid import SAMPLE_LINES, TEXT, TOP_ROWS, Grid, key, note
from pp_bandits.io.tables.numbers import GAPS, looks_numeric


def split(
    table: Grid, wanted: Sequence[str], header: bool | None, name: str
) -> tuple[list[str] | None, pd.DataFrame]:
    """The column names, or None if there are none, and the rows of data."""
    cells = table.cells
    top = table.cells.head(SAMPLE_LINES)
    first = None if header is False else row_naming(top, wanted)
    if first is not None:
        header = True
    else:
        # A title fills at most half as many cells as the rows beneath it.
        filled = (top != "").sum(axis=1).to_numpy()
        first = int((filled > sorted(filled)[len(filled) // 2] / 2).argmax())
        below = top.iloc[first + 1 :]
        header = _is_header(top.iloc[first], below) if header is None else header
        if not header:
            titles = (_is_title(top.iloc[at], top.iloc[first:]) for at in range(first))
            first = len(list(itertools.takewhile(bool, titles)))
    if first:
        note(f"skipped what stands above line {cells.index[first]} of {name}, as a title")
    if not header:
        note(f"{name} has no header, so its columns are numbered from 1 (see Format(header=))")
        return None, cells.iloc[first:]
    names = cells.iloc[first].tolist()
    rows = cells.iloc[first + 1 :]
    if _has_row_names(table, cells.index[first], rows):
        note(f"left out the first cell of each row of {name}: the header has no name for it")
        names = names[:-1]
        rows = rows.iloc[:, 1:]
    if (beyond := (rows.iloc[:, np.flatnonzero(names)[-1] + 1 :] != "").any(axis=1)).any():
        raise ValueError(
            f"line {beyond.idxmax()} of {name} has more cells than the header; name every "
            "column, and put quotes round text that holds the separator"
        )
    return names, rows


def row_naming(cells: pd.DataFrame, wanted: Sequence[str]) -> int | None:
    """The position of the first row that holds all the wanted column names."""
    names = {key(name) for name in wanted if not name.lstrip("-").isdigit()}
    for position, row in enumerate(cells.head(TOP_ROWS).to_numpy().tolist()):
        if names and names <= set(map(key, row)) and sum(map(bool, row)) > 1:
            return position
    return None


def is_index(column: pd.Series) -> bool:
    """Whether a column could name the rows: all different, and whole numbers or all text."""
    whole = column.str.fullmatch("[0-9]+").all()
    return bool(column.is_unique and (whole or not looks_numeric(column).any()))


def _holds_numbers(column: pd.Series) -> bool:
    return bool(looks_numeric(column[~column.str.lower().isin(GAPS)]).mean() > 0.5)


def _is_header(row: pd.Series, below: pd.DataFrame) -> bool:
    names = [name for name in row if name]
    if len(names) > 3 and names in ([str(i + one) for i in range(len(names))] for one in (0, 1)):
        return True
    numeric = [at for at in row.index if key(row[at]) not in GAPS and _holds_numbers(below[at])]
    if numeric:
        return bool(looks_numeric(row[numeric].astype(TEXT)).mean() < 0.5)
    return not _is_data(row, below)


def _is_title(row: pd.Series, below: pd.DataFrame) -> bool:
    """A title stops short of the last column. Otherwise the row is data with many gaps."""
    return not row.iloc[-1] and not _is_data(row, below)


def _is_data(row: pd.Series, below: pd.DataFrame) -> bool:
    """Whether any cell is a number above numbers, or recurs in its column."""
    number = looks_numeric(row.astype(TEXT))
    filled = row[row != ""].items()
    return any((below[i] == c).any() or (number[i] and _holds_numbers(below[i])) for i, c in filled)


def _has_row_names(table: Grid, header_line: int, rows: pd.DataFrame) -> bool:
    """R's write.table starts each row with a name, and gives that column no cell in the header."""
    lines = [line for line in table.lines[header_line - 1 :] if line.strip(f"{table.separator} \n")]
    if len(lines) < 2:
        return False
    names, *widths = map(len, delimited.split(lines, table.separator))
    if set(widths) != {names + 1} or rows.shape[1] != names + 1 or not is_index(rows[0]):
        return False
    # Between commas, the extra cell may be half of a number such as 1,5.
    return table.separator != "," or all(line.startswith('"') for line in lines[1:])
