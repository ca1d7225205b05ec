"""An even grid over a few parameters, which moves to where their mass is."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, nn

from pp_bandits.kernels.linalg import matmul

NODES = {1: 15, 2: 13, 3: 13}
"""Along each axis, by the number of axes."""
CELLS_A_STEP = 4
WANTED_DROP = 7.5
"""In log density, from the peak to an edge of a new grid."""
LEAST_DROP = 5.5
"""The same, for a grid to be kept."""
DEEPEST = 30.0
"""Lower log densities are raised to this depth, or they would make the cubics ring."""
LEAST_USED = 0.6
"""The share of each axis that must hold mass, for a grid to be kept."""
WIDENING = 0.4
"""The share of its width that a grid gains on a side where mass lies at the edge."""


def _cubic(position: Array, n: int) -> Array:
    """The weight of each of `n` nodes, in Lagrange's cubic through the nearest four."""
    first = (jnp.floor(position) - 1).clip(0, n - 4)
    place = jnp.arange(n, dtype=float) - first
    offset = position - first
    weight = jnp.where((place >= 0) & (place < 4), 1.0, 0.0)
    for other in range(4):
        same = place == other
        weight *= jnp.where(same, 1, (offset - other) / jnp.where(same, 1, place - other))
    return weight


class Grid(NamedTuple):
    """Its corners. A position counts steps from `low`, so nodes are at whole positions."""

    low: Array
    high: Array

    @property
    def n(self) -> int:
        return NODES[len(self.low)]

    @property
    def cells(self) -> tuple[int, ...]:
        return ((self.n - 1) * CELLS_A_STEP,) * len(self.low)

    @property
    def nodes(self) -> Array:
        positions = np.indices((self.n,) * len(self.low)).reshape(len(self.low), -1).T
        return jax.vmap(self.at)(jnp.asarray(positions, float))

    def at(self, position: Array) -> Array:
        return self.low + (self.high - self.low) * position / (self.n - 1)

    def position(self, point: Array) -> Array:
        return (point - self.low) / (self.high - self.low) * (self.n - 1)

    def interpolate(self, values: Array, position: Array) -> Array:
        """From `values`, which has an entry for each node. Outside the grid, its edge counts."""
        axes = [_cubic(each, self.n) for each in position.clip(0, self.n - 1)]
        weights = functools.reduce(jnp.outer, axes).ravel()
        return matmul(weights, values.reshape(len(values), -1)).reshape(values.shape[1:])

    def log_masses(self, log_density: Array) -> Array:
        """Of the cells, which are finer than the nodes at which the density is known."""
        centres = (jnp.arange(self.cells[0], dtype=float) + 0.5) / CELLS_A_STEP
        finer = jax.vmap(lambda each: _cubic(each, self.n))(centres)
        values = jnp.maximum(log_density - log_density.max(), -DEEPEST)
        for _ in self.cells:
            values = matmul(finer, values.reshape(self.n, -1)).T
        return nn.log_softmax(values.ravel())

    def refitted(self, log_masses: Array) -> tuple["Grid", Array]:
        """A grid that just holds this mass, and whether the present one is good enough."""
        table = log_masses.reshape(self.cells)
        axes = range(len(self.low))
        margins = jnp.stack([nn.logsumexp(table, [a for a in axes if a != b]) for b in axes])
        drops = margins.max(1, keepdims=True) - margins
        inside = drops < WANTED_DROP
        width = self.high - self.low

        def trim(cells: Array) -> Array:
            """The share of the width to cut from the start; to add, if mass lies at the edge."""
            empty = cells.argmax(1).astype(float)
            return jnp.where(empty > 0, (empty - 1) / self.cells[0], -WIDENING)

        trimmed = Grid(
            low=self.low + trim(inside) * width, high=self.high - trim(inside[:, ::-1]) * width
        )
        holds = (drops[:, 0] > LEAST_DROP) & (drops[:, -1] > LEAST_DROP)
        used = inside.astype(float).mean(1) >= LEAST_USED
        return trimmed, (holds & used).all()
