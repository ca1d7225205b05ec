"""Tell an agent, without a trace, that its policy has not been edited since it was traced.

Nothing else may ask: only a trace says that two parts are the same.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Hashable

import jax
import numpy as np

from pp_bandits.core.trees import numbers_digest


def contents(value: object, *unopened: object) -> Hashable:
    """A part's methods and named settings; None if it has code that may read something else.

    The caller answers for any `unopened` code.
    """
    kind: type = type(value)
    if value is None or kind in (float, int, bool, str):
        return kind, value
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return numbers_digest(value)
    if any(value is each for each in unopened):
        return id(value)
    if isinstance(value, tuple | list):
        label: Hashable = kind
        items = list(value)
    elif isinstance(value, dict):
        label = kind, tuple(value)
        items = list(value.values())
    elif kind.__module__.startswith("pp_bandits."):
        label = _methods(kind)(kind), tuple(vars(value))
        items = list(vars(value).values())
    else:
        return None
    found = tuple(contents(each, *unopened) for each in items)
    return None if None in found else (label, found)


@functools.cache
def _methods(kind: type) -> Callable[[type], Hashable]:
    """Reads a class's methods, which may have been patched since."""
    names = [name for name in dir(kind) if inspect.isfunction(getattr(kind, name, None))]
    return operator.attrgetter("__name__", *names)
