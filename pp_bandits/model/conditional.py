"""A model with some entries of `theta` held fixed, as a density over the others."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pp_bandits.core.trees import pytree
from pp_bandits.model.density import Density
from pp_bandits.model.target import Target


@pytree("density", "values")
@dataclass(frozen=True, eq=False)
class Conditional:
    """It has as much of a `Density` as a generic `Structure` reads."""

    density: Density
    values: Any
    held: tuple[int, ...]

    @property
    def free(self) -> Any:
        return np.setdiff1d(np.arange(self.density.outline.size), self.held)

    def whole(self, rest: Array) -> Array:
        return jnp.concatenate([rest, self.values])[np.argsort([*self.free, *self.held])]

    def log_prior(self, rest: Array) -> Array:
        return self.density.log_prior(self.whole(rest))

    def log_likelihood(self, rest: Array, *rows: Array) -> Array:
        return self.density.log_likelihood(self.whole(rest), *rows)

    def row_likelihood(self, rest: Array, *row: Array) -> Array:
        return self.density.row_likelihood(self.whole(rest), *row)

    @property
    def probe(self) -> tuple[Any, ...]:
        theta, *rows = self.density.probe
        return theta[self.free], *rows


def scale_entries(target: Target) -> tuple[int, ...]:
    """Where the learned scales lie in `theta`."""
    names = {each.scale for each in target.scales}
    spans = (site.span for site in target.sites if site.name in names)
    return tuple(at for span in spans for at in range(span.start, span.stop))
