"""Delimited text as a grid: find its separator, and lose no row to a stray quote."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow

from pp_bandits.io.tables import grid
from pp_bandits.io.tables.grid import note

SEPARATORS = ("\t", ";", "|", ",", " ")
CHUNK_CELLS = 300_000
ALWAYS_KEPT = 50
Rows = Iterator[tuple[int, Sequence[str]]]


def read(path: Path, encoding: str, separator: str | None, used: Sequence[str] = ()) -> grid.Grid:
    """If the only columns `used` are named, most others of a wide file are not kept."""
    grid.check_bytes(path, grid.MAX_BYTES)
    codec = "utf-8-sig" if grid.key(encoding) in ("utf-8", "utf8") else encoding
    try:
        with path.open(encoding=codec) as file:
            top = list(itertools.islice(iter(lambda: file.readline(2**20), ""), grid.SAMPLE_LINES))
            if any("\0" in line for line in top):
                raise UnicodeError("it holds zero bytes")
            separator = separator or max(SEPARATORS, key=lambda each: _regularity(top, each))
            file.seek(0)
            frame = _frame(_narrowed(_rows(file, separator, path.name), used))
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path.name} is not {encoding} text ({error}); name its encoding with "
            "Format(encoding=), such as cp1252 or utf-16"
        ) from None
    except (csv.Error, OSError) as error:
        raise ValueError(f"{path.name} cannot be read as a table: {error}") from None
    return replace(grid.from_frame(frame, frame.index), separator=separator, lines=top)


def split(lines: Iterable[str], separator: str, strict: bool = False) -> Iterator[list[str]]:
    if separator == " ":
        lines = (" ".join(line.split()) + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _regularity(lines: list[str], separator: str) -> float:
    """How many lines this separator cuts into the same number of cells."""
    rows = (row for row in split(lines, separator) if any(cell.strip() for cell in row))
    counts = Counter(len(row) for row in rows if len(row) > 1)
    # Spaces also pad other separators and sit inside names, so they win only clearly.
    return max(counts.values(), default=0) * (0.5 if separator == " " else 1)


def _narrowed(rows: Rows, used: Sequence[str]) -> Rows:
    """The first columns stay, to settle a decimal mark, and so does any cell past the header's."""
    top = list(itertools.islice(rows, grid.TOP_ROWS))
    names = set(map(grid.key, used))
    rows = itertools.chain(top, rows)
    header = next((row for _, row in top if names <= set(map(grid.key, row))), ())
    # Longer rows may start with row names, which only their full width shows.
    if not names or len(header) <= ALWAYS_KEPT or max(len(row) for _, row in top) > len(header):
        return rows
    last = len(header) - 1
    kept = [at for at in range(last) if at < ALWAYS_KEPT or grid.key(header[at]) in names]
    return ((line, (*(row[at] for at in kept if at < len(row)), *row[last:])) for line, row in rows)


def _frame(rows: Rows) -> pd.DataFrame:
    chunks = []
    n_rows = 0
    width = grid.MAX_COLUMNS
    while chunk := dict(itertools.islice(rows, CHUNK_CELLS // width)):
        n_rows = n_rows + len(chunk)
        width = max(map(len, chunk.values()))
        grid.check_size(n_rows, width)
        texts = itertools.zip_longest(*chunk.values())
        columns = (pyarrow.array(each, "large_string") for each in texts)
        cells = dict(enumerate(map(pd.arrays.ArrowStringArray, columns)))
        chunks.append(pd.DataFrame(cells, np.fromiter(chunk, int)))
    return pd.concat(chunks) if chunks else pd.DataFrame()


def _rows(file: Iterable[str], separator: str, name: str) -> Rows:
    """The line on which each filled row starts, and that row without its last empty cells."""
    lines: list[str] = []

    def recorded() -> Iterator[str]:
        for line in file:
            lines.append(line)
            yield line

    start = 1
    long_rows = []
    doubtful = []
    try:
        for row in split(recorded(), separator):
            if len(lines) > 1:
                # A quote that never closes, or closes inside a cell, is an error when strict.
                unpadded = lines if separator == " " else [line.replace(" ", "") for line in lines]
                list(split(unpadded, separator, strict=True))
                long_rows.append(start)
                if _look_like_rows(lines, row, separator):
                    doubtful.append(start)
            while row and not row[-1]:
                row.pop()
            if row:
                yield start, tuple(row)  # Unlike lists, these cost the garbage collector little.
            start += len(lines)
            lines.clear()
    except csv.Error:
        if len(lines) == 1:
            raise
        raise _stray_quote(start, name) from None
    # Where cells often hold several lines, a few will look like rows by chance.
    if len(doubtful) > len(long_rows) / 2:
        raise _stray_quote(doubtful[0], name)
    if long_rows:
        rows = f"{len(long_rows):,} rows of {name}"
        note(f"{rows} have a quoted cell of several lines, the first on line {long_rows[0]}")


def _look_like_rows(lines: list[str], row: list[str], separator: str) -> bool:
    """Whether the lines of one row would each be a row, were its quotes plain text."""
    ends = f"{separator} ", f"{separator}\n"
    punctuated = any("\n" in cell and end in cell for cell in row for end in ends)
    if punctuated and separator in ",;" and len(lines) <= 3:
        return False
    plain = split((line.replace('"', "x") for line in lines if line.strip()), separator)
    widths = [len(cells) for cells in plain]
    return len(row) > 1 and widths.count(len(row)) > len(widths) / 2


def _stray_quote(line: int, name: str) -> ValueError:
    return ValueError(
        f"line {line} of {name} opens a quote that takes in the lines after it; remove that "
        "quote, or double it and put quotes round its cell"
    )
