"""The density that a chain runs on: the posterior, in the coordinates that a Gaussian whitens."""

from typing import NamedTuple

from jax import Array

from pp_bandits.gaussian.blocks import Gaussian
from pp_bandits.model.derivatives import LogDensity, log_likelihood_on
from pp_bandits.model.rows import Rows
from pp_bandits.model.structure import Structure


class Whitened(NamedTuple):
    structure: Structure
    rows: Rows
    frame: Gaussian

    def log_density(self) -> LogDensity:
        """Of a whitened position. It can be differentiated any number of times, in either mode."""
        likelihood = log_likelihood_on(self.structure, self.rows)

        def at(z: Array) -> Array:
            theta = self.frame.at(z)
            return self.structure.density.log_prior(theta) + likelihood(theta)

        return at
