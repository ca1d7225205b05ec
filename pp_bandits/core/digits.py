"""When work moves from float32 to float64, for fits, studies, replays and agents.

It moves on any of these signs that float32 would spoil it: rows that lie too far from 0, a run
that met such numbers, or a posterior that rounding has hidden. Work that can start again calls
`require_...` within `precisely`. An agent cannot start again, and holds a `Precision`.
"""

import enum
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpy.typing import NDArray

from pp_bandits.core.records import Observation
from pp_bandits.core.runtime import precision

T = TypeVar("T")
Floats = NDArray[np.floating]
Health = Mapping[str, ArrayLike]

MOST_SDS_FROM_ZERO = 2.0**10
"""Further out, float32 keeps under four digits of a column's variation."""
LARGEST_FEATURE = 2.0**20
"""A model may subtract two features, such as a start and an end, which must then be exact."""
LARGEST_SQUARED = 2.0**40
"""A number beyond this, or its inverse, is near the end of float32's range once it is squared."""
TELLING_ROWS = 16
"""Fewer say nothing of a column's spread."""
FEWEST_FLOATS_IN_AN_SD = 16


# The signs.


def outgrows_float32(x: Floats, reward: Floats) -> bool:
    """Of features `[n, n_features]` and rewards `[n]`."""
    columns = [np.ravel(column) for column in (*np.transpose(x), reward)]
    levels = [np.abs(column).max(initial=0) for column in columns]
    spreads = [np.std(each, dtype=float) if len(each) >= TELLING_ROWS else 0 for each in columns]
    return _has_large_feature(x) or _loses_digits(np.array(levels, float), np.array(spreads))


def _has_large_feature(x: Floats) -> bool:
    return bool(np.abs(x).max(initial=0) > LARGEST_FEATURE)


def _loses_digits(level: Floats, spread: Floats) -> bool:
    is_far = level > MOST_SDS_FROM_ZERO * np.where(spread > 1e-13 * level, spread, 1)
    is_extreme = (level > LARGEST_SQUARED) | ((level > 0) & (level < 1 / LARGEST_SQUARED))
    return bool((is_far | is_extreme).any())


class Extents(NamedTuple):
    """The largest of each of these that a simulated run has met, since its rows are not kept."""

    x: Array
    minus_x: Array
    mean: Array
    gap: Array
    noise: Array

    @classmethod
    def before_any(cls, n_features: int) -> "Extents":
        unmet = jnp.full(n_features, -jnp.inf, float)
        zero = jnp.zeros(())
        return cls(x=unmet, minus_x=unmet, mean=zero, gap=zero, noise=zero)

    def after(self, row: Observation, means: Array, best_mean: Array) -> "Extents":
        # A success is exact, however near to 1 its chance was.
        noise = jnp.where(row.reward == 1, 0, abs(row.reward - means[row.arm]))
        gap = best_mean - means.min()
        met = Extents(x=row.x, minus_x=-row.x, mean=abs(best_mean), gap=gap, noise=noise)
        return jax.tree.map(jnp.maximum, self, met)

    def outgrow_float32(self, steps: int) -> bool:
        """The gaps between arms, and the noise, must each show beside the level of the means."""
        x, minus_x, mean, gap, noise = map(np.asarray, self)
        size = np.maximum(x, minus_x)
        spreads_tell = steps >= TELLING_ROWS
        return (
            bool((size > LARGEST_FEATURE).any())
            or _loses_digits(size, spreads_tell * (x + minus_x) / 4)
            # Two arms may be all but equal by chance, which is no fault of float32's.
            or _loses_digits(mean, np.maximum(1, 64 * gap))
            or _loses_digits(np.maximum(mean, noise), spreads_tell * noise / 2)
        )


def _has(health: Health, kind: str) -> bool:
    return bool(np.any(health.get(kind, 0)))


# Work that can start again.


class NeedsFloat64(Exception):
    """Ends an attempt in float32, which `precisely` then makes again."""


def precisely(work: Callable[[], T]) -> T:
    try:
        return work()
    except NeedsFloat64:
        pass
    with in_float64():
        return work()


@contextmanager
def in_float64() -> Iterator[None]:
    try:
        with jax.enable_x64(True):
            yield
    except ValueError as error:
        error.add_note("This ran in float64, since float32 would lose digits of these numbers.")
        raise


def _move_if(sign: Callable[[], bool]) -> None:
    if precision() == "float32" and sign():
        raise NeedsFloat64


def require_digits(x: Floats, reward: Floats) -> None:
    """Of the rows of a log, before any work."""
    _move_if(lambda: outgrows_float32(x, reward))


def require_extents(extents: Extents, steps: int) -> None:
    """Of simulated runs."""
    _move_if(lambda: extents.outgrow_float32(steps))


def require_resolved(health: Health) -> None:
    """Of the posteriors in simulated or replayed runs."""
    _move_if(lambda: _has(health, "rounded_fits"))


def require_fine_draws(
    theta: Floats, health: Health, *, is_convex: bool, has_formula: bool
) -> None:
    """Of a fit's draws, `[checkpoint, chain, draw, size]`."""

    def are_coarse() -> bool:
        over_draws = (1, 2)
        if not (has_formula or np.ptp(theta, axis=over_draws).any()):
            return False  # A method that gives one point has no width to lose.
        spacing = np.abs(np.spacing(theta.mean(over_draws)))
        is_narrow = theta.std(over_draws, np.float64) < FEWEST_FLOATS_IN_AN_SD * spacing
        # A convex fit has nothing but rounding to fail on.
        return bool(is_narrow.any() or (is_convex and _has(health, "failed_fits")))

    _move_if(are_coarse)


# Work that goes on.


class Precision(enum.Enum):
    """What an agent has decided so far. Whenever that changes, it rebuilds its state."""

    USUAL = enum.auto()
    FLOAT64 = enum.auto()
    HELD = enum.auto()
    """Float64 was tried, and the policy's own code holds to float32."""

    def scope(self) -> AbstractContextManager[None]:
        return in_float64() if self is Precision.FLOAT64 else nullcontext()

    def for_rows(self, x: Floats, reward: Floats) -> "Precision":
        """Before a state is built from all the rows."""
        return Precision.FLOAT64 if outgrows_float32(x, reward) else self

    def attempt_after(self, health: Health, dtype: str) -> "Precision":
        """A failed fit may come of rounding too, and an agent loses little by trying once."""
        may_be_rounding = _has(health, "failed_fits") or _has(health, "rounded_fits")
        is_open = self is Precision.USUAL and dtype == "float32"
        return Precision.FLOAT64 if is_open and may_be_rounding else self


def has_outgrown(dtype: str, x: Floats, reward: Floats, n_before: int) -> bool:
    """Whether an agent's rows need float64, now that more have followed the first `n_before`.

    They are all read only when they have doubled or look suspect, which bounds the cost.
    """
    has_doubled = len(reward).bit_length() > n_before.bit_length()
    is_due = has_doubled or _has_large_feature(x[n_before:])
    return dtype == "float32" and is_due and outgrows_float32(x, reward)


def working_in(dtype: str) -> AbstractContextManager[object]:
    """The precision that a state was built in, whatever the caller's is."""
    return jax.enable_x64(dtype == "float64")
