"""Make a pytree of a class that does not list its fields."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import jax


class _Layout(NamedTuple):
    data: tuple[str, ...]
    static: tuple[tuple[str, Hashable], ...]


def register_attributes(cls: type, *, static: Sequence[str]) -> None:
    """Its children are whatever attributes an instance has, but for the `static` ones."""

    def flatten(value: object) -> tuple[list[object], _Layout]:
        data = {name: each for name, each in vars(value).items() if name not in static}
        shaping = tuple((name, each) for name, each in vars(value).items() if name in static)
        return list(data.values()), _Layout(tuple(data), shaping)

    def unflatten(layout: _Layout, children: Iterable[object]) -> object:
        value: object = object.__new__(cls)
        vars(value).update(zip(layout.data, children, strict=True))
        vars(value).update(layout.static)
        return value

    jax.tree_util.register_pytree_node(cls, flatten, unflatten)
