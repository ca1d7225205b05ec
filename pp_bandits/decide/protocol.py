"""Check a trial's settings, and refuse a design that contradicts itself."""

from collections.abc import Iterable
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from pp_bandits.core import validate
from pp_bandits.core.records import Problem

ByLook = float | list[float]
"""One number for every look, or a list with one for each."""


def checked_looks(looks: object) -> NDArray[np.int32]:
    listed = validate.listed("looks", looks) if isinstance(looks, Iterable) else []
    counts = [validate.whole("a look", look) for look in listed]
    if not counts or (np.diff(counts) <= 0).any():
        shown = validate.listing(counts) or repr(looks)
        raise ValueError(f"looks must be increasing numbers of outcomes, not {shown}")
    return np.array(counts, np.int32)


def by_look(name: str, given: object, n_looks: int, low: float, high: float = np.inf) -> ByLook:
    if isinstance(given, str) or not isinstance(given, Iterable):
        return validate.between(name, given, low, high)
    listed = validate.numbers(name, validate.listed(name, given), 1).tolist()
    if len(listed) != n_looks:
        raise ValueError(
            f"{name} has {len(listed)} entries, but there are {n_looks} looks; give one number, or "
            "one for each look"
        )
    return [validate.between(name, number, low, high) for number in listed]


def checked_margin(name: str, given: object, n_looks: int) -> tuple[ByLook, ByLook]:
    """The margin's size and its probability."""
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise ValueError(
            f"{name} must be (margin, probability), such as (0.05, 0.9), not {given!r}"
        )
    size = by_look(f"the margin of {name}", given[0], n_looks, 0)
    if name == "equivalence" and not np.all(size):
        raise ValueError("the margin of equivalence must be above 0, or no arms could meet it")
    return size, by_look(f"the probability of {name}", given[1], n_looks, 0.5, 1)


def control_position(control: int | str, problem: Problem) -> int:
    """Text is always a name, even if it looks like a number."""
    names = validate.names("", problem.arm_names or None, problem.n_arms, "")
    if isinstance(control, Integral):
        return validate.whole("control", control, low=0, high=problem.n_arms - 1)
    if control not in names:
        raise ValueError(f"control is {control!r}, not one of {validate.listing(names)}")
    return names.index(str(control))
