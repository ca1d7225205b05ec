"""A table of text cells, whose columns are read as numbers or labels only when used."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pp_bandits.core import validate
from pp_bandits.io.files import PathLike, existing_file
from pp_bandits.io.tables import grid, numbers
from pp_bandits.io.tables.grid import key

note = logging.getLogger("pp_bandits").warning
Source: TypeAlias = PathLike | pd.DataFrame


@dataclass(frozen=True, kw_only=True)
class Format:
    """How a file is written. What is None is worked out from the file."""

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
    """`wanted` names columns that the header must have, which is how a title is told from it."""

    def __init__(self, source: Source, wanted: Sequence[str], format: Format | None) -> None:
        self.format, self.separator = format or Format(), ""
        self.name = "the table"
        if not isinstance(source, pd.DataFrame):
            path = existing_file(source)
            self.name, suffix = path.name, path.suffix.lower()
            if suffix in (".xls", ".ods", ".numbers", ".gz", ".zip"):
                raise ValueError(f"{self.name}: {suffix} is not read; use CSV, Parquet or .xlsx")
            if suffix in (".parquet", ".pq"):
                source = grid.read_parquet(path)
            elif suffix in (".xlsx", ".xlsm"):
                cells = grid.read_workbook(path, self.format.sheet, wanted)
            else:
                encoding = self.format.encoding
                encoding = "utf-8-sig" if key(encoding) in ("utf-8", "utf8") else encoding
                cells, self.separator = grid.read_text(path, encoding, self.format.separator)
        names: list[str] | None = None
        if isinstance(source, pd.DataFrame):
            names, cells = [str(name) for name in source.columns], grid.tidy(source)
        elif len(cells):
            names, cells = grid.split_header(cells, wanted, self.format.header)
        if not len(cells):
            raise ValueError(f"{self.name} has no rows of data")
        self.has_header = names is not None
        self.cells = self._named(names, cells)

    def _named(self, names: list[str] | None, cells: pd.DataFrame) -> pd.DataFrame:
        filled = cells != ""
        if names is None:
            note(f"{self.name} has no header, so its columns are numbered from 1 (see --header)")
        elif (
            beyond := filled.iloc[:, max(np.flatnonzero(names), default=0) + 1 :].any(axis=1)
        ).any():
            raise ValueError(
                f"line {beyond.idxmax()} of {self.name} has more cells than the header; name every "
                "column, and put quotes round text that holds the separator"
            )
        kept = [at for at in cells if filled[at].any() or (names and names[at])]
        labels = [
            " ".join(names[at].split()) if names and names[at] else f"column {position}"
            for position, at in enumerate(kept, 1)
        ]
        keys = pd.Index(map(key, labels))
        if keys.has_duplicates:
            raise ValueError(
                f"{self.name} has two columns named {labels[keys.duplicated().argmax()]!r}"
            )
        return cells[kept].set_axis(labels, axis=1)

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

    def is_gap(self, column: str) -> pd.Series:
        return self.cells[column].str.lower().isin(numbers.GAPS)

    def drop_gaps(self, column: str, why: str) -> int:
        gap = self.is_gap(column)
        if gap.all():
            raise ValueError(f"the column {column!r} of {self.name} is empty")
        if gap.any():
            note(f"dropped {gap.sum():,} of {len(gap):,} rows, which have no {why}")
            self.cells = self.cells[~gap]
        return int(gap.sum())

    def is_numeric(self, column: str) -> bool:
        """Whether at least half its cells are numbers, or all are yes or no."""
        filled = self._filled(column)
        truths = filled.str.lower().isin(numbers.TRUTHS)
        return bool(truths.all() or numbers.looks_numeric(filled).mean() >= 0.5)

    def numbers(self, column: str, advice: str = "") -> pd.Series:
        """The column as floats, NaN in its gaps. Any other word is refused."""
        filled = self._filled(column)
        truth = filled.str.lower().isin(numbers.TRUTHS)
        digits = filled[~truth]
        decimal = self._decimal(column, digits)
        if not (fits := numbers.fits(digits, decimal)).all():
            raise ValueError(f"{self.where(column, ~fits)}, which is not a number{advice}")
        values = numbers.parse(digits, decimal).reindex(self.cells.index)
        if truth.any() and not values.dropna().isin([0, 1]).all():
            raise ValueError(f"{self.where(column, truth)}, which is not a number{advice}")
        if (huge := values.abs() > validate.LARGEST_FLOAT).any():
            raise ValueError(f"{self.where(column, huge)}, which is too large")
        return values.fillna(filled[truth].str.lower().map(numbers.TRUTHS).astype(float))

    def labels(self, column: str, most: int, advice: str) -> tuple[NDArray[np.intp], list[str]]:
        """Each row's number among the column's sorted values, -1 in gaps, and those values.

        Spellings that differ in case, spacing or a final full stop, or are the same number, are
        one value.
        """
        filled = self.cells[column][~self.is_gap(column)]
        counts = filled.value_counts(sort=True)
        keys: Any = counts.index
        if len(counts) <= 10 * most:
            spellings = counts.index.to_series()
            keys = spellings.map(key)
            decimal = (
                self._decimal(column, spellings) if numbers.looks_numeric(spellings).all() else ""
            )
            if decimal and numbers.fits(spellings, decimal).all():
                values = numbers.parse(spellings, decimal)
                # Long codes differ in digits that a float does not keep.
                keys = values if values.abs().max() < 1e15 else keys
        if keys.nunique() > most:
            raise ValueError(
                f"the column {column!r} has {keys.nunique():,} different values, and the limit is "
                f"{most}; {advice}"
            )
        if keys.dtype.kind == "f" and len(
            same := keys.index[keys == keys[keys.duplicated()].min()]
        ):
            note(f"read {validate.listing(same.tolist())} in {column!r} as one number")
        commonest = keys.drop_duplicates().sort_values()
        number = keys.map({value: at for at, value in enumerate(commonest)})
        codes = self.cells[column].map(number.to_dict()).astype(float).fillna(-1).to_numpy(np.intp)
        names = [
            f"{value:.15g}"
            if isinstance(value, float) and not set(spelling) & set("%$€£")
            else " ".join(spelling.split())
            for spelling, value in commonest.items()
        ]
        return codes, names

    def _filled(self, column: str) -> pd.Series:
        cells = self.cells[column]
        return cells[~cells.str.lower().isin(numbers.NUMBER_GAPS)]

    def _decimal(self, column: str, cells: pd.Series) -> str:
        if self.format.decimal:
            return self.format.decimal
        point, comma = numbers.fits(cells, ".").sum(), numbers.fits(cells, ",").sum()
        if point != comma:
            return "." if point > comma else ","
        # Both marks fit every cell, as in 1.234 or 1,234.
        has_comma = cells.str.contains(",", regex=False).astype(bool)
        marked = has_comma | cells.str.contains(".", regex=False).astype(bool)
        if not marked.any() or (not has_comma.any() and self.separator in ("", ",")):
            return "."
        if len(self._marks_in_use) == 1:
            return self._marks_in_use[0]
        if not has_comma.any() and self.separator != ";" and not self._marks_in_use:
            return "."
        line = self.cells[column] == cells[marked].iloc[0]
        raise ValueError(
            f"{self.where(column, line)}, whose mark may be a decimal or a thousands one; say "
            "which mark is the decimal with --decimal"
        )

    @functools.cached_property
    def _marks_in_use(self) -> list[str]:
        """The decimal marks that some column settles beyond doubt."""
        found: set[str] = set()
        for column in self.cells:
            cells = self._filled(column).head(1000)
            fitting = [mark for mark in ".," if numbers.fits(cells, mark).all()]
            found.update(fitting if len(fitting) == 1 else ())
        return sorted(found)
