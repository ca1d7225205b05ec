"""Checks of users' arguments. Each raises a ValueError that names the argument and the cause."""

import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence, Sized
from numbers import Integral, Real
from typing import TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pp_bandits.core.arrays import Floats

LARGEST_FLOAT = float(np.finfo(np.float32).max)
MOST_LISTED = 10**6
MOST_SEEDS = 10**8
LARGEST_INT32 = 2**31 - 1
T = TypeVar("T")


def whole(name: str, value: object, low: int = 1, high: int = LARGEST_INT32) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise ValueError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}")
    return int(value)


def listed(name: str, given: Iterable[T], most: int = MOST_LISTED) -> list[T]:
    """The entries of a user's iterable, which may be huge or endless."""
    _require_at_most(name, given, most)
    entries = list(itertools.islice(given, most + 1))
    _require_at_most(name, entries, most)
    return entries


def _require_at_most(name: str, given: Iterable[object], most: int) -> None:
    # A range can be too long for `len`.
    is_long = given[most:] if isinstance(given, range) else operator.length_hint(given) > most
    if is_long:
        raise ValueError(f"{name} may have at most {most:,} entries")


def between(name: str, value: object, low: float, high: float = math.inf) -> float:
    """The number as it came, since a description tells 1 from 1.0."""
    if not (isinstance(value, Real) and math.isfinite(value) and low <= float(value) <= high):
        span = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise ValueError(f"{name} must be a number {span}, not {value!r}")
    return cast(float, value)


def broadcasts(
    name: str, value: object, shape: tuple[int, ...], *, above_zero: bool = True
) -> float | NDArray[np.float64]:
    """A prior's setting: the number, or a read-only copy of an array that broadcasts to `shape`."""
    if isinstance(value, Real | str | None):
        if not above_zero:
            return between(name, value, -20, 20)
        if not (isinstance(value, Real) and 0 < float(value) < math.inf):
            raise ValueError(f"{name} must be a number above 0, not {value!r}")
        return cast(float, value)
    if isinstance(value, range):
        _require_at_most(name, value, MOST_LISTED)
    try:
        array = np.array(value, dtype=np.float64)
        np.broadcast_to(array, shape)
    except (TypeError, ValueError):
        wanted = f"a number, or an array of numbers that broadcasts to {shape}"
        raise ValueError(f"{name} must be {wanted}") from None
    if array.size:
        for extreme in (array.min(), array.max()):
            broadcasts(f"each entry of {name}", float(extreme), shape, above_zero=above_zero)
    array.flags.writeable = False
    return array


def flag(name: str, value: object) -> bool:
    """Text such as "no" would count as true."""
    if not (isinstance(value, bool | np.bool_ | Integral) and value in (0, 1)):
        raise ValueError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def instance(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        given = f"the class {value.__name__}; call it" if isinstance(value, type) else repr(value)
        raise ValueError(f"{name} must be an instance of pb.{kind.__name__}, not {given}")


def numbers(name: str, values: ArrayLike, ndim: int) -> NDArray[np.float64]:
    """A copy of `values` as finite floats with `ndim` axes."""
    if isinstance(values, range):
        _require_at_most(name, values, 10 * MOST_LISTED)
    try:
        array = np.array(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers only: {error}") from None
    if array.ndim != ndim:
        wanted = {1: "a flat list of numbers", 2: "a table, [rows, features]"}[ndim]
        raise ValueError(f"{name} must be {wanted}, but has shape {array.shape}")
    good = np.abs(array) <= LARGEST_FLOAT
    # On one row, counting takes under half the time of `all`.
    if np.count_nonzero(good) < good.size:
        at = np.unravel_index(good.argmin(), array.shape)
        where = f"row {at[0]}" + (f", column {at[1]}" if ndim == 2 else "")
        raise ValueError(f"{name} is {array[at]} at {where}; it must be a finite number")
    return array


def arms(name: str, values: ArrayLike, n_arms: int) -> NDArray[np.int32]:
    array = numbers(name, values, 1)
    bad = (array != np.rint(array)) | (array < 0) | (array >= n_arms)
    if np.count_nonzero(bad):
        row = bad.argmax()
        allowed = f"the {n_arms} arms are numbered 0 to {n_arms - 1}"
        raise ValueError(f"{name} is {array[row]:g} at row {row}, but {allowed}")
    return array.astype(np.int32)


def arm_positions(given: ArrayLike, arm_names: Sequence[str]) -> ArrayLike:
    """Arms as positions. Text is always a name, even if it looks like a number."""
    if np.asarray(given).dtype.kind not in "OUS":
        return given
    cells = np.array(given, object)
    position = {name: at for at, name in enumerate(arm_names)}
    for row, cell in enumerate(cells.flat):
        if isinstance(cell, str | bytes):
            if cell not in position:
                raise ValueError(f"arm is {cell!r} at row {row}, not one of {listing(arm_names)}")
            cells.flat[row] = position[cell]
    return cells


def supported(reward: Floats, accepted: ArrayLike) -> None:
    if not np.all(accepted):
        row = np.argmin(accepted)
        raise ValueError(f"reward is {reward[row]:g} at row {row}, outside the model's support")


def names(name: str, given: Iterable[object] | None, count: int, prefix: str) -> list[str]:
    """The given names as text, or numbered ones."""
    whole("the number of arms or features", count, low=0, high=MOST_LISTED)
    if given is None:
        return [f"{prefix}{index}" for index in range(count)]
    texts = [str(item) for item in listed(name, given)]
    if len(texts) != count or len(set(texts)) != count:
        raise ValueError(f"{name} must be {count} different names, not {listing(texts)}")
    return texts


def row_names(
    name: str, given: Iterable[object] | None, n_features: int, of_arms: int
) -> list[str]:
    """Names for a whole row, from those of the whole row or of its context alone."""
    numbered = names(name, None, n_features + of_arms, "x")
    chosen: list[object] = [*numbered] if given is None else listed(name, given)
    if len(chosen) == n_features:
        chosen += numbered[n_features:]
    return names(name, chosen, len(numbered), "")


def are_positions(given: list[str]) -> bool:
    """Whether these are the default names, which no one chose."""
    return given in (names("", None, len(given), prefix) for prefix in ("", "x"))


def same_features(own: list[str], given: list[str]) -> None:
    """Features go by position, so where both sides have chosen a name, it must be the same."""
    for position, (ours, theirs) in enumerate(zip(own, given, strict=False)):
        unchosen = (f"{position}", f"x{position}")
        if not ours or not theirs or ours in unchosen or theirs in unchosen:
            continue
        if ours.casefold() != theirs.casefold():
            raise ValueError(f"the features are {listing(own)}, not {listing(given)}")


def seed_list(seeds: int | Iterable[int], most: int = MOST_SEEDS) -> NDArray[np.uint32]:
    """`seeds` as an array: a count means 0, 1, and so on."""
    if not isinstance(seeds, Iterable):
        seeds = range(whole("seeds", seeds, high=most))
    _require_at_most("seeds", seeds, most)
    if isinstance(seeds, range) and seeds:
        return _seed_range(seeds)
    array = _checked_seeds(seeds if isinstance(seeds, Sized) else listed("seeds", seeds))
    whole("the number of seeds", len(array), high=most)
    if len(np.unique(array)) != len(array):
        raise ValueError("seeds must all differ: a repeated seed repeats its run")
    return array


def _seed_range(seeds: range) -> NDArray[np.uint32]:
    """Built in place, since this comes before a study asks whether its results would fit."""
    first = _checked_seeds([seeds[0], seeds[-1]])[0]
    try:
        array = np.arange(len(seeds), dtype=np.uint32)
    except MemoryError:
        raise ValueError(f"{len(seeds):,} seeds would not fit in memory; use fewer") from None
    array *= seeds.step % 2**32  # A step down wraps round.
    array += first
    return array


def _checked_seeds(seeds: Iterable[object]) -> NDArray[np.uint32]:
    array = np.array(list(seeds))
    if array.ndim != 1 or array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= 2**32:
        raise ValueError("seeds must be a count, or whole numbers from 0 to 2**32 - 1")
    return array.astype(np.uint32)


def named_policies(policies: Mapping[str, T]) -> dict[str, T]:
    keys = list(policies) if isinstance(policies, Mapping) else []
    if not (keys and all(isinstance(name, str) for name in keys)):
        raise ValueError("policies must be a dict from names to policies, such as {'ts': policy}")
    return dict(policies)


def listing(items: Sequence[object], most: int = 12) -> str:
    shown = ", ".join(repr(item) for item in items[:most])
    return shown + (f" and {len(items) - most:,} more" if len(items) > most else "")
