"""A workbook as a grid: choose its sheet, and keep what is wrong with a cell in sight."""

import itertools
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from pp_bandits.core import validate
from pp_bandits.io.tables import grid, header

if TYPE_CHECKING:
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet.worksheet import Worksheet

T = TypeVar("T")
Places = set[tuple[int, int]]
"""Cells, each by its row and its column from 0."""
UNCALCULATED = "#UNCALCULATED"
"""Stands for a formula whose value the workbook does not store."""
# #N/A is not here: people write it for a gap.
ERRORS = ["#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!"]
# Both of the XML parsers that openpyxl may use raise a kind of SyntaxError.
_DAMAGE = (zipfile.BadZipFile, zlib.error, SyntaxError, EOFError, LookupError, OSError)


def read(path: Path, sheet: str | None, wanted: Sequence[str]) -> grid.Grid:
    import openpyxl  # It is slow to import, and most tables are text.

    grid.check_bytes(path, grid.MAX_WORKBOOK_BYTES)
    try:
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            chosen = _choose(book.worksheets, sheet, wanted, path.name)
            rows, valueless = _values(chosen, grid.MAX_ROWS + 1)
        doubtful = enumerate(rows if _awaits_calculation(path) else ())
        zeros = _places(doubtful, lambda value: value == 0 and value is not False)
        if valueless or zeros:
            with closing(openpyxl.load_workbook(path, read_only=True)) as book:
                cells = _rows(book[chosen.title], len(rows))
                formulas = _places(cells, lambda cell: cell.data_type == "f")
            # XlsxWriter stores 0 for want of a value. Among other results, a 0 is one of them.
            calculated = {column for _, column in formulas - valueless - zeros}
            zeros = {place for place in zeros if place[1] not in calculated}
            for row, column in formulas & (valueless | zeros):
                rows[row] += [None] * (column + 1 - len(rows[row]))
                rows[row][column] = UNCALCULATED
    except _DAMAGE as error:
        raise ValueError(
            f"{path.name} is not a readable .xlsx workbook: it is cut off, damaged or another "
            f"kind of file ({error})"
        ) from None
    return _grid(rows)


def _choose(
    sheets: "list[Worksheet]", title: str | None, wanted: Sequence[str], name: str
) -> "Worksheet":
    if title is not None:
        fitting = [sheet for sheet in sheets if grid.key(sheet.title) == grid.key(title)]
    else:
        tops = {sheet: _grid(_values(sheet, header.TOP_ROWS)[0]).cells for sheet in sheets}
        filled = [sheet for sheet, top in tops.items() if len(top)] or sheets[:1]
        fitting = [s for s in filled if header.row_naming(tops[s], wanted) is not None] or filled
    if len(fitting) != 1:
        titles = validate.listing([sheet.title for sheet in sheets])
        raise ValueError(f"{name} has the sheets {titles}; choose one with Format(sheet=)")
    return fitting[0]


def _awaits_calculation(path: Path) -> bool:
    """Whether the workbook says that it was saved without calculating its formulas."""
    from openpyxl.xml.functions import fromstring

    # openpyxl's own `calculation` reports fullCalcOnLoad where the file does not have it.
    with zipfile.ZipFile(path) as archive:
        parts = [archive.read(name) for name in archive.namelist() if name == "xl/workbook.xml"]
    settings = [element for part in parts for element in fromstring(part).findall("{*}calcPr")]
    return any(
        setting.get("fullCalcOnLoad") in ("1", "true")
        or setting.get("calcOnSave") in ("0", "false")
        for setting in settings
    )


def _rows(sheet: "Worksheet", most: int) -> "Iterator[tuple[int, Sequence[ReadOnlyCell]]]":
    sheet.reset_dimensions()  # Some programs record the wrong size.
    return enumerate(itertools.islice(sheet.rows, most))


def _values(sheet: "Worksheet", most: int) -> tuple[list[list[object]], Places]:
    """The rows without their last empty cells, and the places of cells that store no value."""
    from openpyxl.cell.read_only import EMPTY_CELL

    rows = []
    valueless = Places()
    for at, cells in _rows(sheet, most):
        row = [cell.value for cell in cells]
        # A formula that gave empty text has the type "str".
        empty = [c.value is None and c is not EMPTY_CELL and c.data_type != "str" for c in cells]
        valueless |= _places([(at, empty)], bool)
        while row and row[-1] is None:
            row.pop()
        grid.check_size(at + 1, len(row))
        rows.append(row)
    return rows, valueless


def _grid(rows: list[list[object]]) -> grid.Grid:
    return grid.from_frame(grid.padded(rows))


def _places(rows: Iterable[tuple[int, Sequence[T]]], is_wanted: Callable[[T], bool]) -> Places:
    return {(at, place) for at, row in rows for place, cell in enumerate(row) if is_wanted(cell)}
