"""Describe settings as text, to record them and to know when compiled code can be reused."""

import functools
import hashlib
import types
from collections.abc import Callable, Mapping
from importlib import metadata
from numbers import Number
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")
_DATA = (Number, str, np.ndarray, jax.Array, list, tuple, dict)


def describe(value: Any, depth: int = 6) -> str:
    """Text that is the same in every process, and changes when a setting of `value` changes."""

    def fields(items: Mapping[Any, Any]) -> str:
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
    public = {
        name: item
        for name, item in getattr(value, "__dict__", {}).items()
        if name[0] != "_"
        and not isinstance(getattr(type(value), name, None), functools.cached_property)
    }
    return f"{type(value).__name__}({fields(public)})"


def _captured(function: types.FunctionType) -> dict[str, Any]:
    """What a function reads from outside its body, such as a prior scale in a notebook's global."""
    code, scope = function.__code__, function.__globals__
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    used = {name: scope[name] for name in code.co_names if isinstance(scope.get(name), _DATA)}
    return used | dict(zip(code.co_freevars, cells, strict=True))


@jax.tree_util.register_static
class Static:
    """Any value as a cache key, or as a static argument of a jitted function.

    Two are equal if their values are, and neither value has been changed since.
    """

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            identity = hash(value), value
        except TypeError:
            identity = 0 if isinstance(value, np.ndarray) else id(value), None
        self._key = identity, describe(value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key


def remembered(build: Callable[..., T]) -> Callable[..., T]:
    """Reuse what `build` made for the same arguments, in the same precision."""

    @functools.lru_cache(maxsize=64)
    def recall(dtype: str, *args: Static) -> T:
        return build(*(arg.value for arg in args))

    return lambda *args: recall(precision(), *map(Static, args))


def precision() -> str:
    return np.dtype(jax.dtypes.canonicalize_dtype(float)).name


def active_device() -> Any:
    """The device on which JAX places new work."""
    chosen = jax.default_device.value
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


@functools.cache
def _versions() -> str:
    packages = ("pp-bandits", "jax", "numpyro")
    return ", ".join(f"{name} {metadata.version(name)}" for name in packages)


def provenance() -> dict[str, str]:
    """The attributes that every result carries."""
    return {"versions": _versions(), "device": active_device().device_kind, "dtype": precision()}
