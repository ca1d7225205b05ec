"""The exact posterior of normal arms, each with an unknown mean and sd."""

from dataclasses import dataclass
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from pp_bandits.inference.base import Inference
from pp_bandits.inference.posterior import Posterior
from pp_bandits.kernels import best, random
from pp_bandits.kernels.beta import gamma_quantile
from pp_bandits.model.rows import Rows, normalised, sum_chunks
from pp_bandits.model.structure import FEW_ROWS, NormalArms
from pp_bandits.model.target import Target


class Shapes(NamedTuple):
    """Each variance is InverseGamma(shape, rate), and its mean Normal(centre, variance / worth)."""

    centre: Array
    worth: Array
    shape: Array
    rate: Array

    def after(self, rows: Rows, first: Array | int) -> "Shapes":
        """The conjugate update by the rows from `first` on."""

        def by_arm(term: Array | float, chunk: Rows, weight: Array) -> Array:
            is_of_arm = jax.nn.one_hot(chunk.arm, len(self.centre), axis=0, dtype=float)
            return (is_of_arm * (weight * term)[None]).sum(1)

        def sums(chunk: Rows, weight: Array) -> tuple[Array, Array]:
            return by_arm(1.0, chunk, weight), by_arm(chunk.reward, chunk, weight)

        n, total = sum_chunks(sums, rows, first, FEW_ROWS)
        centre = self.centre + (total - n * self.centre) / (self.worth + n)

        def squares(chunk: Rows, weight: Array) -> Array:
            return by_arm((chunk.reward - centre[chunk.arm]) ** 2, chunk, weight)

        misfit = sum_chunks(squares, rows, first, FEW_ROWS)
        misfit += self.worth * (centre - self.centre) ** 2
        return Shapes(
            centre=centre,
            worth=self.worth + n,
            shape=self.shape + n / 2,
            rate=self.rate + misfit / 2,
        )


class NormalInverseGamma(Inference):
    def init(self, target: Target, key: Array) -> Shapes:
        centre, worth, shape, rate = jnp.asarray(cast(NormalArms, target.structure).shapes)
        return Shapes(centre=centre, worth=worth, shape=shape, rate=rate)

    def refit(self, target: Target, state: Shapes, rows: Rows, key: Array) -> Shapes:
        return self.init(target, key).after(normalised(rows), 0)

    def extend(self, target: Target, state: Shapes, rows: Rows, first: Array, key: Array) -> Shapes:
        if target.memory:
            return self.refit(target, state, target.remembered(rows), key)
        return state.after(normalised(rows), first)

    def draw(self, target: Target, state: Shapes, key: Array) -> Array:
        return _Students(state).draw(key)

    def posterior(self, target: Target, state: Shapes) -> Posterior:
        return _Students(state)


@dataclass
class _Students(Posterior):
    """With its variance integrated out, each arm's mean has a Student's t distribution."""

    shapes: Shapes

    def draw(self, key: Array) -> Array:
        arms = self.shapes
        of_sds, of_means = random.normals(key, 2 * len(arms.centre)).reshape(2, -1)
        variance = arms.rate / gamma_quantile(arms.shape, of_sds)
        log_sd = jnp.log(variance) / 2
        mean = arms.centre + jnp.sqrt(variance / arms.worth) * of_means
        return jnp.append(log_sd, mean)

    def moments(self, target: Target, x: Array, key: Array) -> tuple[Array, Array]:
        arms = self.shapes
        return arms.centre, jnp.sqrt(arms.rate / (arms.shape - 1) / arms.worth)

    def marginals(self, target: Target, x: Array) -> best.Marginals:
        arms = self.shapes
        scale = jnp.sqrt(arms.rate / arms.shape / arms.worth)
        return best.student_arms(arms.centre, scale, 2 * arms.shape)
