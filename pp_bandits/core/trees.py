"""Our records as pytrees: their numbers are arguments of a compiled program, not part of it."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, TypeVar

import jax
import numpy as np
from jax.tree_util import PyTreeDef

T = TypeVar("T")


def pytree(*data: str, static: Sequence[str] | None = None) -> Callable[[type[T]], type[T]]:
    """Register a class whose attributes `data` hold numbers, arrays or other records.

    The `static` ones, by default a dataclass's other fields, shape the program. Any others, such
    as names, stay behind.
    """

    def register(cls: Any) -> Any:
        fields = dataclasses.fields(cls)
        shaping = [f.name for f in fields if f.name not in data] if static is None else static

        def flatten(value: Any) -> tuple[list[Any], tuple[Any, ...]]:
            return [getattr(value, n) for n in data], tuple(getattr(value, n) for n in shaping)

        def unflatten(shape: tuple[Any, ...], children: Any) -> Any:
            # Not through __init__, whose checks need actual numbers.
            value = object.__new__(cls)
            vars(value).update(zip((*data, *shaping), (*children, *shape), strict=True))
            return value

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)
        return cls

    return register


@pytree("leaves")
@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    """A deep pytree as a flat one, which a jitted function takes in a fraction of the time."""

    leaves: list[Any]
    layout: Callable[[list[Any]], Any]

    @classmethod
    def of(cls, value: object) -> "Packed":
        leaves, structure = jax.tree.flatten(value)
        return cls(leaves, _interned(structure))

    @property
    def value(self) -> Any:
        return self.layout(self.leaves)


@functools.lru_cache(maxsize=256)
def _interned(structure: PyTreeDef) -> Callable[[list[Any]], Any]:
    """One object for equal structures, so that comparing them is comparing identities."""
    return functools.partial(jax.tree.unflatten, structure)


def changed(value: T, **attributes: object) -> T:
    """A copy with other attributes, which may be traced."""
    copy = object.__new__(type(value))
    vars(copy).update(vars(value), **attributes)
    return copy


def snapshot(value: T) -> T:
    """A copy that later edits cannot reach, in which `c=1` and `c=0.5` have the same type."""
    working = jax.dtypes.canonicalize_dtype(float)

    def fixed(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            return leaf
        kind = float if isinstance(leaf, Real) else leaf.dtype
        return np.array(leaf, working if kind is float else jax.dtypes.canonicalize_dtype(kind))

    return jax.tree.map(fixed, value)


def numbers_digest(value: object) -> str:
    """A hash of a pytree's leaves that is the same in every process."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(value):
        if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        array = np.asarray(leaf)
        digest.update(f"{array.dtype.char}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def identity(value: object) -> tuple[PyTreeDef, str]:
    """Equal for two pytrees exactly when they compute the same."""
    return jax.tree.structure(value), numbers_digest(value)
