"""Describe settings as text, for the record. Nothing is looked up by this text."""

import dataclasses
import functools
import hashlib
import types
from collections.abc import Mapping
from numbers import Number
from typing import TypeVar

import jax
import numpy as np

T = TypeVar("T")
_DATA = (Number, str, np.ndarray, jax.Array, list, tuple, dict)


def describe(value: object, depth: int = 6) -> str:
    """Text that is the same in every process. It misses much that a user's code may read."""

    def fields(items: Mapping[str, object]) -> str:
        return ", ".join(f"{name}={describe(item, depth - 1)}" for name, item in items.items())

    if value is None or isinstance(value, Number | str):
        return repr(value)
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if isinstance(value, np.ndarray | jax.Array):
        array = np.asarray(value)
        if array.size <= 20 or array.dtype == object:
            return repr(array.tolist())
        return f"array{array.shape}#{hashlib.sha256(array.tobytes()).hexdigest()[:12]}"
    if depth == 0 or isinstance(value, type | types.ModuleType):
        return getattr(value, "__name__", type(value).__name__)
    if isinstance(value, list | tuple):
        return f"[{', '.join(describe(item, depth - 1) for item in value)}]"
    if isinstance(value, Mapping):
        return f"{{{fields(value)}}}"
    if isinstance(value, functools.partial):
        return describe((value.func, value.args, value.keywords), depth - 1)
    if isinstance(value, types.FunctionType):
        return f"{value.__name__}({fields(_captured(value))})"
    attributes = getattr(value, "__dict__", {})
    settings = {name: item for name, item in attributes.items() if _is_setting(value, name)}
    return f"{type(value).__name__}({fields(settings)})"


def _captured(function: types.FunctionType) -> dict[str, object]:
    """What a function reads from outside its body, such as a prior scale in a notebook's global."""
    code = function.__code__
    scope = function.__globals__
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    used = {name: scope[name] for name in code.co_names if isinstance(scope.get(name), _DATA)}
    return used | dict(zip(code.co_freevars, cells, strict=True))


def option(default: T) -> T:
    """A field that is described only when set, so that records made before it existed match."""
    return dataclasses.field(default=default, metadata={"option": True})


def _is_setting(value: object, name: str) -> bool:
    field = getattr(value, "__dataclass_fields__", {}).get(name)
    is_unused = field and field.metadata.get("option") and getattr(value, name) is field.default
    is_derived = isinstance(getattr(type(value), name, None), functools.cached_property)
    return not (name[0] == "_" or is_unused or is_derived)
