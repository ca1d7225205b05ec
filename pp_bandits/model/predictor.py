"""Prove that a row meets `theta` only through one linear predictor, whatever the reward's family.

The row's likelihood, or its value, is cut at a scalar that is linear in `theta`, where nothing else
crosses.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from pp_bandits.internals.halves import Halves, cut_at_linear_scalar
from pp_bandits.model.density import Density


class Cut(NamedTuple):
    """The two halves of a row's log likelihood, or of its value. A row is `x, arm, reward`."""

    halves: Halves

    def predictor(self, density: Density, theta: Array, *row: Array) -> Array:
        return self.halves.head(theta, density, row)

    def given(self, density: Density, predictor: Array, *row: Array) -> Array:
        # The tail makes no use of `theta`, though a call within it may still be handed one.
        any_theta = density.probe.theta
        return self.halves.tail(predictor.reshape(self.halves.shape), any_theta, density, row)


OfARow = Callable[[Array, Density, list[Array]], Array]


def one_predictor(density: Density) -> Cut | None:
    """The cut of the log likelihood, if there is one."""
    return _cut(_row_likelihood, density)


def predictor_of_value(density: Density) -> Cut | None:
    """The cut of an arm's value, if there is one."""
    return _cut(_row_value, density)


def _cut(function: OfARow, density: Density) -> Cut | None:
    """It reads only the program, so it may be called on a traced density."""
    leaves, structure = jax.tree.flatten(density)
    shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
    return _cut_of_program(function, structure, shapes)


@functools.lru_cache(maxsize=128)
def _cut_of_program(
    function: OfARow, structure: PyTreeDef, shapes: tuple[jax.ShapeDtypeStruct, ...]
) -> Cut | None:
    density = jax.tree.unflatten(structure, [np.zeros(leaf.shape, leaf.dtype) for leaf in shapes])
    probe = density.probe
    halves = cut_at_linear_scalar(function, probe.theta, density, list(probe.first_row))
    return None if halves is None else Cut(halves)


def _row_likelihood(theta: Array, density: Density, row: list[Array]) -> Array:
    return density.row_likelihood(theta, *row)


def _row_value(theta: Array, density: Density, row: list[Array]) -> Array:
    return density.entry("value").spelt_out(density.outline.split(theta), *row)
