"""Running sums that stay right in float32, where a plain sum of 0.1 is 1% off after 1e6 terms."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Sum(NamedTuple):
    """Kahan's compensated sum."""

    value: Array
    excess: Array

    @classmethod
    def zeros(cls, shape: tuple[int, ...] = ()) -> "Sum":
        return cls(jnp.zeros(shape), jnp.zeros(shape))

    def add(self, term: Array) -> "Sum":
        term = term - self.excess
        value = self.value + term
        return Sum(value, (value - self.value) - term)
