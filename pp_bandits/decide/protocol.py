"""Check a trial's settings, and refuse a design that contradicts itself."""

from collections.abc import Iterable, Mapping
from numbers import Integral, Real

import numpy as np
from numpy.typing import NDArray

from pp_bandits.core import validate
from pp_bandits.core.records import Problem

ByLook = float | list[float]
"""One number for every look, or a list with one for each."""
MarginByLook = tuple[ByLook, ByLook]
"""A margin's size and its probability."""
Arm = int | str
"""A position or a name."""


def require_consistent(
    *,
    has_control: bool,
    has_superiority: bool,
    has_success: bool,
    has_futility: bool,
    promote: bool,
) -> None:
    if has_futility and not has_control:
        raise ValueError("futility is a lead too small over a control, so it needs control=")
    if has_success and not has_control:
        raise ValueError("success is a lead over a control, so it needs control=")
    if promote and not has_control:
        raise ValueError("promote= lets an arm take the control's place, so it needs control=")
    if has_success and has_superiority:
        raise ValueError(
            "give success= or superiority=, not both; a superiority of p is the criterion (0, p)"
        )
    if has_success and promote:
        raise ValueError(
            "success= holds each arm against a control that stays, so it does not go with promote="
        )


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


def checked_margin(name: str, given: object, n_looks: int) -> MarginByLook:
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise ValueError(
            f"{name} must be (margin, probability), such as (0.05, 0.9), not {given!r}"
        )
    least = 0 if name == "equivalence" else -np.inf
    size = by_look(f"the margin of {name}", given[0], n_looks, least)
    if name == "equivalence" and not np.all(size):
        raise ValueError("the margin of equivalence must be above 0, or no arms could meet it")
    least = 0 if name == "success" else 0.5
    return size, by_look(f"the probability of {name}", given[1], n_looks, least, 1)


def checked_success(given: object, n_looks: int) -> list[MarginByLook]:
    """One criterion may stand by itself."""
    if not isinstance(given, tuple | list) or not given:
        raise ValueError(
            f"success must list (margin, probability) pairs, such as [(0, 0.975)], not {given!r}"
        )
    criteria = [given] if isinstance(given[0], Real) else given
    checked = [checked_margin("success", criterion, n_looks) for criterion in criteria]
    if max(np.min(probability) for _, probability in checked) < 0.5:
        raise ValueError(
            "success needs a criterion whose probability is at least 0.5; each is "
            "(margin, probability)"
        )
    return checked


def checked_joins(given: object, last_look: int) -> dict[Arm, int]:
    if not isinstance(given, Mapping):
        raise ValueError(
            f"joins must map arms to numbers of patients, such as {{'late': 800}}, not {given!r}"
        )
    joins = {arm: validate.whole(f"joins[{arm!r}]", n, low=0) for arm, n in given.items()}
    for arm, n_patients in joins.items():
        if n_patients >= last_look:
            raise ValueError(
                f"arm {arm!r} joins after {n_patients:,} patients, so the last look, at "
                f"{last_look:,} outcomes, could not judge it"
            )
    return joins


def joining_times(joins: Mapping[Arm, int], control: Arm | None, problem: Problem) -> list[int]:
    """For each arm, the number of patients before it opens."""
    by_position = {position_of("an arm in joins", arm, problem): n for arm, n in joins.items()}
    if len(by_position) < len(joins):
        raise ValueError("joins gives one arm twice, by its name and by its position")
    times = [by_position.get(arm, 0) for arm in range(problem.n_arms)]
    if control is not None and times[position_of("control", control, problem)]:
        raise ValueError("the control cannot join late, since every arm is held against it")
    if min(times):
        raise ValueError("every arm joins late, so the first patient would have none")
    return times


def position_of(role: str, arm: Arm, problem: Problem) -> int:
    """Text is always a name, even if it looks like a number."""
    names = validate.names("", problem.arm_names or None, problem.n_arms, "")
    if isinstance(arm, Integral):
        return validate.whole(role, arm, low=0, high=problem.n_arms - 1)
    if arm not in names:
        raise ValueError(f"{role} is {arm!r}, not one of {validate.listing(names)}")
    return names.index(str(arm))
