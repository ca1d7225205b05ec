"""A table of text cells, whose columns are read as numbers or labels only when used."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pp_bandits.core import validate
from pp_bandits.io.files import PathLike, existing_file
from pp_bandits.io.tables import delimited, grid, header, labels, numbers, workbook
from pp_bandits.io.tables.grid import key, note

Source: TypeAlias = PathLike | pd.DataFrame


@dataclass(frozen=True, kw_only=True)
class Format:
    """How a table's file is written. An option left as None is detected from the file.

    Args:
        encoding: The text encoding, such as "cp1252".
        separator: The one character between cells.
        decimal: The decimal mark, "." or ",".
        header: Whether a row names the columns.
        sheet: The name of a workbook's sheet.
    """

    encoding: str = "utf-8"
    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"the decimal mark must be '.' or ',', not {self.decimal!r}")
        if self.separator is not None and len(self.separator) != 1:
            raise ValueError(f"the separator must be one character, not {self.separator!r}")


class Table:
    """`wanted` names columns that the header must have, which is how a title is told from it.

    `used`, unless it is empty, names all the columns that will be read.
    """

    def __init__(
        self, source: Source, wanted: Sequence[str], format: Format | None, used: Sequence[str] = ()
    ) -> None:
        self.format = format or Format()
        self.name = "the table"
        self.categorical: set[str] = set()
        """Columns declared to be categories, in which each spelling is a value of its own."""
        if not isinstance(source, pd.DataFrame):
            path = existing_file(source)
            self.name = path.name
            source = self._read(path, wanted, used)
        names: list[str] | None = None
        if isinstance(source, pd.DataFrame):
            content = grid.from_frame(source)
            names = [str(name) for name in source.columns]
            cells = content.cells
        else:
            content = source
            cells = content.cells
            if len(cells):
                names, cells = header.split(content, wanted, self.format.header, self.name)
        if not len(cells):
            raise ValueError(f"{self.name} has no rows of data")
        self.has_header = names is not None
        self._separator = content.separator
        kept = self._columns(names or [""] * cells.shape[1], cells)
        self.cells = cells[list(kept)].rename(columns=kept)
        self._typed = content.typed[list(kept)].rename(columns=kept)

    def _read(
        self, path: Path, wanted: Sequence[str], used: Sequence[str]
    ) -> pd.DataFrame | grid.Grid:
        """A frame if the file names its columns, or else a grid whose header is yet to be found."""
        suffix = path.suffix.lower()
        if suffix in (".xls", ".ods", ".numbers", ".gz", ".zip"):
            raise ValueError(f"{self.name}: {suffix} is not read; use CSV, Parquet or .xlsx")
        if suffix in (".parquet", ".pq"):
            return grid.read_parquet(path)
        if suffix in (".xlsx", ".xlsm"):
            return workbook.read(path, self.format.sheet, wanted)
        by_position = any(name.lstrip("-").isdigit() for name in used)
        if by_position or self.format.header is False:
            used = ()  # Leaving columns out would renumber the rest.
        return delimited.read(path, self.format.encoding, self.format.separator, used)

    def _columns(self, names: list[str], cells: pd.DataFrame) -> dict[int, str]:
        """The name of each column that is not empty."""
        tidied = zip(cells, (" ".join(name.split()) for name in names), strict=True)
        kept = [(at, name) for at, name in tidied if name or (cells[at] != "").any()]
        named = {at: name or f"column {position}" for position, (at, name) in enumerate(kept, 1)}
        if (twice := pd.Series(named).map(key).duplicated()).any():
            raise ValueError(f"{self.name} has two columns named {named[twice.idxmax()]!r}")
        return named

    def find(self, wanted: str | int) -> str:
        """A column by name, in any letter case, or by position: 1 is the first, -1 the last."""
        columns = list(self.cells.columns)
        if not isinstance(wanted, int) and (found := [c for c in columns if key(c) == key(wanted)]):
            return found[0]
        if str(wanted).removeprefix("-").isdecimal() and 0 < abs(int(wanted)) <= len(columns):
            return columns[int(wanted) - (int(wanted) > 0)]
        raise ValueError(
            f"{self.name} has no column {wanted!r}; it has {validate.listing(columns)} "
            "(positions count from 1, or back from -1)"
        )

    def where(self, column: str, bad: pd.Series) -> str:
        """The first bad cell, for a message."""
        line = bad.idxmax()
        return f"line {line} of {self.name} has {self.cells.at[line, column]!r} in {column!r}"

    def text(self, column: str) -> pd.Series:
        """The column's cells. A spreadsheet's error is neither a gap nor a name, and is refused."""
        cells = self.cells[column]
        if (bad := cells == workbook.UNCALCULATED).any():
            raise ValueError(
                f"line {bad.idxmax()} of {self.name} has a formula with no stored value in "
                f"{column!r}; open the workbook in a spreadsheet program, recalculate it and "
                "save it"
            )
        if (bad := cells.isin(workbook.ERRORS)).any():
            raise ValueError(f"{self.where(column, bad)}, a formula's error; mend or empty it")
        return cells

    def is_gap(self, column: str) -> pd.Series:
        return self.cells[column].str.lower().isin(numbers.GAPS)

    def drop_gaps(self, column: str, why: str, names: Sequence[str] = (), advice: str = "") -> int:
        """Drop the rows with a gap in this column. None of the `names` is a gap.

        `advice` says how to keep a word such as NA.
        """
        cells = self.cells[column]
        gap = self.is_gap(column) & ~cells.str.lower().isin([key(name) for name in names])
        words = [word for word in cells[gap].unique() if word]
        hint = f"; {validate.listing(words)} counts as a gap{advice}" if words else ""
        if gap.all():
            raise ValueError(f"the column {column!r} of {self.name} is empty{hint}")
        if gap.any():
            note(f"dropped {gap.sum():,} of {len(gap):,} rows, which have no {why}{hint}")
            self.cells = self.cells[~gap]
        return int(gap.sum())

    def is_numeric(self, column: str) -> bool:
        """Whether at least half its cells are numbers, or all are yes or no."""
        if numbers.are_truths(self.cells[column][~self.is_gap(column)]):
            return True
        return bool(numbers.looks_numeric(self._filled(column)).mean() >= 0.5)

    def numbers(self, column: str, advice: str = "") -> pd.Series:
        """The column as floats, NaN in its gaps. Any other word is refused."""
        filled = self._filled(column)
        values = self._parse(column, filled)
        words = filled[values.isna()].str.lower()
        digits = values.dropna().drop_duplicates().head(3).map("{:g}".format).astype(grid.TEXT)
        if len(words) and not numbers.are_truths(pd.concat([words, digits])):
            odd = ~words.isin(numbers.TRUTHS)
            raise ValueError(f"{self.where(column, odd)}, which is not a number{advice}")
        if (huge := values.abs() > validate.LARGEST_FLOAT).any():
            raise ValueError(f"{self.where(column, huge)}, which is too large")
        return values.fillna(words.map(numbers.TRUTHS).astype(float)).reindex(self.cells.index)

    def labels(
        self, column: str, most: int, advice: str, apart: str = "name the column in categorical="
    ) -> tuple[NDArray[np.intp], list[str]]:
        """Each row's number among the column's sorted values, -1 in gaps, and those values.

        Spellings that differ in case, spacing or a final full stop, or are the same number, are
        one value unless the column was declared categorical. `apart` says how to prevent that.
        """
        cells = self.text(column)
        exact = column in self.categorical
        filled = cells[cells != ""] if exact else cells[~self.is_gap(column)]
        commonest_first = filled.value_counts().index
        groups = commonest_first  # Far too many are refused without the work of grouping them.
        if len(commonest_first) <= 10 * most:
            groups = labels.group(commonest_first, self._values(column, filled, exact), exact)
        if len(groups) > most:
            raise ValueError(
                f"the column {column!r} has {len(groups):,} different values, and the limit is "
                f"{most}; {advice}"
            )
        return labels.codes(cells, groups, column, apart), list(groups)

    def declared_labels(self, column: str, names: Sequence[str]) -> NDArray[np.intp]:
        """Each row's position among the names, or -1."""
        cells = self.text(column)
        groups = labels.match(cells, names, lambda left: self._values(column, left, False))
        return labels.codes(cells, groups, column, "list each in arms=")

    def _values(self, column: str, cells: pd.Series, codes: bool) -> dict[str, float]:
        """The number that each spelling stands for, or nothing unless all are numbers.

        `codes` need a value only for their order, so no decimal mark is asked for.
        """
        spellings = cells.drop_duplicates()
        if not numbers.looks_numeric(spellings).all():
            return {}
        values = self._parse(column, spellings, self.format.decimal or ("." if codes else None))
        # Long codes differ in digits that a float does not keep.
        return dict(zip(spellings, values, strict=True)) if (values.abs() < 1e15).all() else {}

    def _filled(self, column: str) -> pd.Series:
        cells = self.text(column)
        return cells[~cells.str.lower().isin(numbers.NUMBER_GAPS)]

    def _parse(self, column: str, cells: pd.Series, decimal: str | None = None) -> pd.Series:
        if (decimal or self.format.decimal) != "," and numbers.are_plain(cells):
            return cells.astype("float64[pyarrow]").astype(float)
        typed = self._typed[column].loc[cells.index]
        written = cells[~typed]
        values = numbers.parse(written, decimal or self._decimal(column, written))
        return values.reindex(cells.index).fillna(numbers.parse(cells[typed], "."))

    def _decimal(self, column: str, cells: pd.Series) -> str:
        if self.format.decimal:
            return self.format.decimal
        point = numbers.fits(cells, ".")
        comma = numbers.fits(cells, ",")
        if point.sum() != comma.sum():
            return "." if point.sum() > comma.sum() else ","
        # Both marks fit as many cells, as they do 1.234 or 1,234.
        cells = cells[point | comma]
        marked = cells.str.contains("[.,]").astype(bool)
        if not marked.any():
            return "."
        # Beside 950, a program would have written 1.200 as 1.2, or 950 as 950.000.
        grouped = not marked.all() and cells[marked].str.contains(r"\.[0-9]{2}0").any()
        if self._separator in ("", ",") and not grouped and not cells.str.contains(",").any():
            return "."
        if len(self._marks_in_use) == 1:
            return self._marks_in_use[0]
        raise ValueError(
            f"{self.where(column, marked)}, whose mark may be a decimal or a thousands one; say "
            "which mark is the decimal with Format(decimal=)"
        )

    @functools.cached_property
    def _marks_in_use(self) -> list[str]:
        """The decimal marks that some column of text settles beyond doubt."""
        marks: set[str] = set()
        for column, cells in self.cells.head(1000).items():
            gap = cells.str.lower().isin(numbers.NUMBER_GAPS)
            written = cells[~gap & ~self._typed[column].loc[cells.index]]
            fitting = [mark for mark in ".," if numbers.fits(written, mark).all()]
            if len(fitting) == 1:
                marks.update(fitting)
        return sorted(marks)
