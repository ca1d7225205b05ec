"""Tell, without a trace, that a part is as it was. This may save time, and changes no program."""

import functools
import inspect
import operator
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np

from pp_bandits.core.runtime import on_cpu, precision
from pp_bandits.core.trees import numbers_digest

T = TypeVar("T")


def contents(value: Any, *unopened: Any) -> Hashable:
    """All that decides what a part computes now; None if other code than ours has a say.

    That code may read anything, unless it is `unopened`, which the caller then answers for.
    """
    kind: Any = type(value)
    if value is None or kind in (float, int, bool, str):
        return kind, value
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return numbers_digest(value)
    if any(value is each for each in unopened):
        return id(value)
    if kind in (tuple, list):
        found = tuple(contents(each, *unopened) for each in value)
    elif kind.__module__.startswith("pp_bandits."):
        found = (_methods(kind)(kind), *(contents(v, *unopened) for v in vars(value).values()))
    else:
        return None
    return None if None in found else found


@functools.lru_cache(maxsize=96)
def place_for(*key: Hashable) -> list[Any]:
    """Where the one result for this key is kept, until others crowd it out."""
    return []


def remembered(function: Callable[..., T]) -> Callable[..., T]:
    """Reuse a result for as long as the arguments' contents are known to be the same."""

    @functools.wraps(function)
    def call(*arguments: Any) -> T:
        key = contents(arguments)
        place: list[T] = place_for(function, key, precision(), on_cpu()) if key else []
        if not place:
            place.append(function(*arguments))
        return place[0]

    return call


@functools.cache
def _methods(kind: type) -> Any:
    """Reads a class's methods, which may have been patched since."""
    names = [name for name in dir(kind) if inspect.isfunction(getattr(kind, name, None))]
    return operator.attrgetter("__name__", *names)
