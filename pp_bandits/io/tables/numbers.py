"""Numbers as people write them."""

import pandas as pd

GAPS = ["", "na", "n/a", "nan", "null", "#n/a", "<na>", "?"]
NUMBER_GAPS = [*GAPS, "none", "-", "–", "—", "."]
TRUTHS = {"yes": 1.0, "true": 1.0, "y": 1.0, "t": 1.0, "no": 0.0, "false": 0.0, "n": 0.0, "f": 0.0}


def _pattern(decimal: str) -> str:
    mark, group = (r"\.", ",") if decimal == "." else (",", r"\.")
    whole = rf"(?:[1-9][0-9]{{0,2}}(?:[{group} '’\xa0\u202f][0-9]{{3}})+|[0-9]+)"
    digits = rf"(?:{whole}(?:{mark}[0-9]*)?|{mark}[0-9]+)(?:[eE][+-]?[0-9]+)?"
    pattern = rf"[+−-]?[$€£]? ?-?{digits}[ \xa0]?[%$€£]?"
    return pattern.replace(r"\xa0", "\xa0").replace(r"\u202f", "\u202f")


def fits(cells: pd.Series, decimal: str) -> pd.Series:
    """Which cells are numbers under this decimal mark."""
    return cells.str.fullmatch(_pattern(decimal)).astype(bool)


def looks_numeric(cells: pd.Series) -> pd.Series:
    return fits(cells, ".") | fits(cells, ",")


def parse(cells: pd.Series, decimal: str) -> pd.Series:
    """The values of cells that all fit the decimal mark."""
    plain = cells.str.replace("−", "-").str.replace(f"[^0-9eE+{decimal}-]", "", regex=True)
    values = (
        plain.str.replace(",", ".").str.replace("--", "").astype("float64[pyarrow]").astype(float)
    )
    return values.where(~cells.str.endswith("%").astype(bool), values / 100)
