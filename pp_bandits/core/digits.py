"""Notice numbers that float32 would spoil, and do the work in float64 instead."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
import numpy as np

from pp_bandits.core.runtime import precision

T = TypeVar("T")
MOST_SDS_FROM_ZERO = 2.0**10
"""Further out, float32 keeps under four digits of a column's variation."""
LARGEST_FEATURE = 2.0**20
"""A model may subtract two features, such as a start and an end, which must then be exact."""
LARGEST_SQUARED = 2.0**40
TELLING_ROWS = 16


class NeedsFloat64(Exception):
    """Ends an attempt in float32, which `precisely` then makes again."""


def outgrows_float32(x: Any, *columns: Any) -> bool:
    """Of features `[n, n_features]`, and of other numbers such as rewards."""
    if np.abs(x).max(initial=0) > LARGEST_FEATURE:
        return True
    for column in (*np.transpose(x), *columns):
        if not (level := float(np.abs(column).max(initial=0))):
            continue
        spread = np.std(column, dtype=np.float64)
        varies = np.size(column) >= TELLING_ROWS and spread > 1e-13 * level
        if level > MOST_SDS_FROM_ZERO * max(spread, float(not varies)):
            return True
        if level > LARGEST_SQUARED or level < 1 / LARGEST_SQUARED:
            return True
    return False


def require_digits(x: Any, *columns: Any) -> None:
    if precision() == "float32" and outgrows_float32(x, *columns):
        raise NeedsFloat64


@contextmanager
def in_float64() -> Iterator[None]:
    try:
        with jax.enable_x64(True):
            yield
    except ValueError as error:
        error.add_note("This ran in float64, since float32 would lose digits of these numbers.")
        raise


def precisely(work: Callable[[], T]) -> T:
    try:
        return work()
    except NeedsFloat64:
        pass
    with in_float64():
        return work()
