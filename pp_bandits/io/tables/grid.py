"""A file as a grid of text: find its separator, its sheet and its header."""

import csv
import io
import itertools
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow
import pyarrow.parquet

from pp_bandits.core import validate
from pp_bandits.io.tables.numbers import GAPS, looks_numeric

MAX_BYTES, MAX_WORKBOOK_BYTES = 2 * 10**9, 10**8
MAX_ROWS, MAX_COLUMNS = 5_000_000, 2000
SAMPLE_LINES = 200
SEPARATORS = ("\t", ";", "|", ",", " ")
TEXT = "string[pyarrow]"


def key(text: Any) -> str:
    """What two spellings of one name share."""
    return " ".join(unicodedata.normalize("NFKC", str(text)).casefold().split()).rstrip(".")


def tidy(frame: pd.DataFrame, first_line: int = 1) -> pd.DataFrame:
    """Stripped text without empty rows, indexed by line."""
    check_size(*frame.shape)
    columns = [column.astype(TEXT).str.strip().fillna("") for _, column in frame.items()]
    cells = pd.DataFrame({at: column.array for at, column in enumerate(columns)})
    cells.index += first_line
    return cells[(cells != "").any(axis=1)]


def check_size(n_rows: int, n_columns: int) -> None:
    for count, limit, what in ((n_rows, MAX_ROWS, "rows"), (n_columns, MAX_COLUMNS, "columns")):
        if count > limit:
            raise ValueError(f"the table has more than the limit of {limit:,} {what}")


def check_bytes(path: Path, limit: int) -> None:
    if path.stat().st_size > limit:
        raise ValueError(f"{path.name} is larger than the limit of {limit // 10**6:,} MB")


def read_parquet(path: Path) -> pd.DataFrame:
    check_bytes(path, MAX_BYTES)
    try:
        metadata = pyarrow.parquet.read_metadata(path)
        check_size(metadata.num_rows, metadata.num_columns)
        frame = pd.read_parquet(path)
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path.name} is not a readable Parquet file: {error}") from None
    return frame.reset_index() if any(frame.index.names) else frame


def read_workbook(path: Path, sheet: str | None, wanted: Sequence[str]) -> pd.DataFrame:
    check_bytes(path, MAX_WORKBOOK_BYTES)
    try:
        book = pd.ExcelFile(path, engine="openpyxl")
    except (zipfile.BadZipFile, KeyError, OSError) as error:
        raise ValueError(f"{path.name} is not a readable .xlsx workbook: {error}") from None

    def cells(name: Any, rows: int) -> pd.DataFrame:
        options = {"header": None, "dtype": object, "na_filter": False, "nrows": rows}
        return tidy(pd.read_excel(book, name, **options))

    with book:
        if sheet is not None:
            fitting = [name for name in book.sheet_names if key(name) == key(sheet)]
        else:
            tops = {name: cells(name, 50) for name in book.sheet_names}
            filled = [name for name, top in tops.items() if len(top)] or book.sheet_names[:1]
            fitting = [
                name for name in filled if _row_naming(tops[name], wanted) is not None
            ] or filled
        if len(fitting) != 1:
            raise ValueError(
                f"{path.name} has the sheets {validate.listing(book.sheet_names)}; choose one "
                "with --sheet"
            )
        return cells(fitting[0], MAX_ROWS + 1)


def read_text(path: Path, encoding: str, separator: str | None) -> tuple[pd.DataFrame, str]:
    check_bytes(path, MAX_BYTES)
    try:
        with path.open(encoding=encoding) as file:
            sample = "".join(itertools.islice(iter(lambda: file.readline(2**20), ""), SAMPLE_LINES))
            if "\0" in sample:
                raise UnicodeError("it holds zero bytes")
            separator = separator or max(SEPARATORS, key=lambda each: _regularity(sample, each))
            width = max(_widths(sample, separator), default=1)
            check_size(0, width)
            file.seek(0)
            frame = pd.read_csv(
                file,
                sep=r"\s+" if separator == " " else separator,
                names=range(width),
                dtype=TEXT,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=separator != "\t",
                nrows=MAX_ROWS + 1,
            )
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path.name} is not {encoding.removesuffix('-sig')} text ({error}); name its encoding "
            "with --encoding, such as cp1252 or utf-16"
        ) from None
    except (pd.errors.ParserError, csv.Error, OSError) as error:
        raise ValueError(f"{path.name} cannot be read as a table: {str(error).strip()}") from None
    return tidy(frame), separator


def _widths(sample: str, separator: str) -> list[int]:
    if separator == " ":
        sample = "\n".join(" ".join(line.split()) for line in sample.splitlines())
    rows = csv.reader(io.StringIO(sample), delimiter=separator, skipinitialspace=True)
    return [len(row) for row in rows if any(cell.strip() for cell in row)]


def _regularity(sample: str, separator: str) -> float:
    """How many lines this separator cuts into the same number of cells."""
    counts = Counter(width for width in _widths(sample, separator) if width > 1)
    # Spaces also pad other separators and sit inside names, so they win only clearly.
    return max(counts.values(), default=0) * (0.5 if separator == " " else 1)


def _row_naming(cells: pd.DataFrame, wanted: Sequence[str]) -> int | None:
    """The position of the first row that holds all the wanted column names."""
    names = {key(name) for name in wanted if not name.lstrip("-").isdigit()}
    for position, row in enumerate(cells.head(50).to_numpy().tolist()):
        if names and names <= set(map(key, row)) and sum(map(bool, row)) > 1:
            return position
    return None


def split_header(
    cells: pd.DataFrame, wanted: Sequence[str], header: bool | None
) -> tuple[list[str] | None, pd.DataFrame]:
    """The column names, or None if there are none, and the rows of data."""
    top = cells.head(SAMPLE_LINES)
    filled = (top != "").sum(axis=1).to_numpy()
    named = None if header is False else _row_naming(top, wanted)
    # A title fills at most half as many cells as the rows beneath it.
    first = (
        int((filled > sorted(filled)[len(filled) // 2] / 2).argmax()) if named is None else named
    )
    if header is None:
        header = named is not None or _is_header(top.iloc[first], top.iloc[first + 1 :])
    return cells.iloc[first].tolist() if header else None, cells.iloc[first + header :]


def _is_header(row: pd.Series, below: pd.DataFrame) -> bool:
    names = [name for name in row if name]
    if len(names) > 3 and names in ([str(i + one) for i in range(len(names))] for one in (0, 1)):
        return True
    numeric = [
        at for at in row.index if key(row[at]) not in GAPS and looks_numeric(below[at]).mean() > 0.5
    ]
    if numeric:
        return bool(looks_numeric(row[numeric].astype(TEXT)).mean() < 0.5)
    return not any(row[at] and (below[at] == row[at]).any() for at in row.index)
