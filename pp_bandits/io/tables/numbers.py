"""Numbers as people write them."""

import pandas as pd

GAPS = ["", "na", "n/a", "nan", "null", "#n/a", "<na>", "?"]
NUMBER_GAPS = [*GAPS, "none", "-", "–", "—", "."]
TRUTHS = {"yes": 1.0, "true": 1.0, "y": 1.0, "t": 1.0, "no": 0.0, "false": 0.0, "n": 0.0, "f": 0.0}
# A letter is a truth only beside its own kind: in T, F and N, the N is a third answer.
_VOCABULARIES = (
    {"yes", "no", "true", "false", "0", "1"},
    {"yes", "no", "y", "n"},
    {"true", "false", "t", "f"},
)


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
    point = fits(cells, ".")
    return point if point.all() else point | fits(cells, ",")


def are_truths(cells: pd.Series) -> bool:
    """Whether the cells are all ways of writing yes and no."""
    if not cells.head(100).str.lower().isin([*TRUTHS, "0", "1"]).all():
        return False
    used = cells.drop_duplicates().str.lower()
    return any(used.isin(words).all() for words in _VOCABULARIES)


def are_plain(cells: pd.Series) -> bool:
    """Whether all are numbers as a program writes them, whose point can only be a decimal one.

    Large files mostly are, and such cells need none of the dearer steps.
    """
    plain = r"-?[0-9]+(?:\.[0-9]+)?(?:e[+-]?[0-9]+)?"
    return not fits(cells.head(1000), ",").all() and bool(cells.str.fullmatch(plain).all())


def parse(cells: pd.Series, decimal: str) -> pd.Series:
    """The cells' values under this decimal mark, or NaN."""
    digits = cells[fits(cells, decimal)]
    plain = digits.str.replace("−", "-").str.replace(f"[^0-9eE+{decimal}-]", "", regex=True)
    values = (
        plain.str.replace(",", ".").str.replace("--", "").astype("float64[pyarrow]").astype(float)
    )
    return values.where(~digits.str.endswith("%").astype(bool), values / 100).reindex(cells.index)
