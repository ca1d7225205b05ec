"""A table as a grid of text cells, and the limits on its size."""

import itertools
import logging
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Number
from pathlib import Path

import pandas as pd
import pyarrow
import pyarrow.parquet

MAX_BYTES = 2 * 10**9
MAX_WORKBOOK_BYTES = 10**8
MAX_ROWS = 5_000_000
MAX_COLUMNS = 2000
SAMPLE_LINES = 200
TOP_ROWS = 50
TEXT = "string[pyarrow]"
note = logging.getLogger("pp_bandits").warning
"""Tells the user what was changed or left out while reading."""


@dataclass(frozen=True)
class Grid:
    """Stripped text without empty rows, indexed by line.

    `typed` marks the cells that the source held as numbers, to which no decimal mark applies.
    A text file also gives its `separator` and its first `lines`.
    """

    cells: pd.DataFrame
    typed: pd.DataFrame
    separator: str = ""
    lines: list[str] = field(default_factory=list)


def spelling(text: object) -> str:
    """A name as it looks on the page."""
    return " ".join(unicodedata.normalize("NFC", str(text)).split())


def key(text: object) -> str:
    """What two spellings of one name share."""
    return " ".join(unicodedata.normalize("NFKC", str(text)).casefold().split()).rstrip(".")


def from_frame(frame: pd.DataFrame, lines: pd.Index | None = None) -> Grid:
    """The values of a frame, whose rows are on the given lines or else are counted from 1."""
    check_size(*frame.shape)
    index = pd.RangeIndex(1, len(frame) + 1) if lines is None else lines
    columns = dict(enumerate(column for _, column in frame.items()))
    texts = {at: column.astype(TEXT).str.strip().fillna("").array for at, column in columns.items()}
    cells = pd.DataFrame(texts, index)
    typed = pd.DataFrame({at: _typed(column) for at, column in columns.items()}, index)
    filled = (cells != "").any(axis=1)
    return Grid(cells[filled], typed[filled])


def padded(rows: Iterable[Sequence[object]]) -> pd.DataFrame:
    """Rows of any lengths as a frame."""
    return pd.DataFrame(dict(enumerate(itertools.zip_longest(*rows))), dtype=object)


def _typed(column: pd.Series) -> bool | list[bool]:
    """Whether its cells were held as numbers: one answer for all, or one for each."""
    if isinstance(column.dtype, pd.StringDtype) or column.dtype.kind in "iuf":
        return column.dtype.kind in "iuf"
    return [isinstance(value, Number) for value in column]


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
