"""Notice numbers that float32 would spoil, and do the work in float64 instead."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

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
    each = [np.ravel(column) for column in (*np.transpose(x), *columns)]
    levels = np.array([np.abs(column).max(initial=0) for column in each], float)
    spreads = [np.std(c, dtype=float) if len(c) >= TELLING_ROWS else 0 for c in each]
    return np.abs(x).max(initial=0) > LARGEST_FEATURE or _loses_digits(levels, np.array(spreads))


def _loses_digits(level: Any, spread: Any) -> bool:
    is_far = level > MOST_SDS_FROM_ZERO * np.where(spread > 1e-13 * level, spread, 1)
    is_extreme = (level > LARGEST_SQUARED) | ((level > 0) & (level < 1 / LARGEST_SQUARED))
    return bool((is_far | is_extreme).any())


class Extents(NamedTuple):
    """The largest of each of these that a run has met."""

    x: Any
    minus_x: Any
    mean: Any
    gap: Any
    noise: Any

    def outgrow_float32(self, steps: int) -> bool:
        """The gaps between arms, and the noise, must each show beside the level of the means."""
        size, tells = np.maximum(self.x, self.minus_x), steps >= TELLING_ROWS
        return bool(
            (size > LARGEST_FEATURE).any()
            or _loses_digits(size, tells * (self.x + self.minus_x) / 4)
            # Two arms may be all but equal by chance, which is no fault of float32's.
            or _loses_digits(self.mean, np.maximum(1, 64 * self.gap))
            or _loses_digits(np.maximum(self.mean, self.noise), tells * self.noise / 2)
        )


def require_digits(x: Any, *columns: Any) -> None:
    if precision() == "float32" and outgrows_float32(x, *columns):
        raise NeedsFloat64


def require_resolved(health: Mapping[str, Any]) -> None:
    if precision() == "float32" and np.any(health.get("rounded_fits", 0)):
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
