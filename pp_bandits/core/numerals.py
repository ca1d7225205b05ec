"""Numbers in words and digits, for figures and reports alike."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

SURE_DIGITS = 15
MOST_DECIMALS = 9
LARGEST_IN_FULL = 1e12


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def given(number: float) -> str:
    """A number that the user chose, with all its digits."""
    return f"{number:.{SURE_DIGITS}g}"


def distinct(values: Sequence[float]) -> list[str]:
    """As few digits as tell the values apart, and at least four."""
    tries = ([f"{value:.{digits}g}" for value in values] for digits in range(4, 18))
    return next(texts for texts in tries if len(set(texts)) == len(set(values)))


def last_place(values: ArrayLike, errors: ArrayLike = math.nan) -> int:
    """The power of ten of the last digit worth showing, in a column of values.

    The largest standard error gets two digits, and the smallest at least one.
    """
    value, error = np.broadcast_arrays(np.array(values, float, ndmin=1), np.array(errors, float))
    error = np.where(np.isfinite(error), error, 0)
    # Runs that differ only in the order of a sum have an error of rounding alone.
    rounding = np.minimum(1e-3 * error.max(initial=0), 1e-6 * abs(value))
    if len(real := error[error > np.maximum(rounding, 1e-14 * abs(value))]):
        return min(_power(real.max()) - 1, _power(real.min()))
    if not len(sizes := abs(value[np.isfinite(value) & (value != 0)])):
        return 0
    # With no error to go by: three digits, and enough to show that the values differ.
    spread = np.ptp(sizes) if np.ptp(sizes) > 1e-12 * sizes.max() else 1
    return min(max(_power(sizes.min()) - 2, -3), _power(sizes.max()) - 2, _power(spread), 0)


def rounded(value: float, place: int) -> str:
    value = round(float(value), -place)
    if place >= -MOST_DECIMALS and abs(value) < LARGEST_IN_FULL:
        return f"{value:z.{max(0, -place)}f}"
    if not value or not math.isfinite(value):
        return f"{value:zg}"
    return np.format_float_scientific(value, SURE_DIGITS - 1, trim="-")


def measured(value: float, error: float, place: int | None = None) -> str:
    """`value ± error`, or the value alone where the error is unknown."""
    place = last_place(value, error) if place is None else place
    return rounded(value, place) + ("" if math.isnan(error) else f" ± {rounded(error, place)}")


def with_error(value: float, error: float) -> str:
    """As a paper's cell: to the error's first digit, or to units if that lies to their left."""
    if not math.isfinite(error) or error <= 1e-6 * abs(value):
        return rounded(value, last_place(value))
    return measured(value, error, min(_power(float(f"{error:.0e}")), 0))


def _power(size: float) -> int:
    return math.floor(math.log10(size))
