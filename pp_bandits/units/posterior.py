"""A posterior of the standard model, in the rewards' own units.

It was fitted as if the noise were known. Stretching each block about its mean, by a draw of the
noise over its estimate, makes a Gaussian the Student's t that an unknown noise calls for.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from pp_bandits.core.overrides import overrides
from pp_bandits.inference.posterior import Posterior
from pp_bandits.kernels import best, tails
from pp_bandits.kernels.beta import gamma_quantile
from pp_bandits.kernels.linalg import matmul
from pp_bandits.kernels.random import fork, normals, seed_key
from pp_bandits.model.target import Target
from pp_bandits.units.estimate import Estimate, Units
from pp_bandits.units.regression import Regression

ALL_BUT_KNOWN = 100
"""With this many degrees of freedom, a Student's t is within 0.001 of a Gaussian's CDF."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Conversion:
    """From the standard model's `theta` to the model's own."""

    regression: Regression
    fitted: Units
    """Those in which the rows were fitted."""
    estimate: Estimate
    centre: Array
    """The mean of the standard model's posterior."""

    def theta(self, standard: Array, z: Array) -> Array:
        """`z` has a standard normal for each block, which draws its noise."""
        shape = self.fitted.scale.shape
        deviation = (standard - self.centre).reshape(shape) * self.stretch(z)[:, None]
        weights = self.fitted.scale * (self.centre.reshape(shape) + deviation)
        noise = self.estimate.units.noise * _noise_ratio(self.estimate.noise_freedom, z)
        return self.regression.theta(self.fitted.origin[None] + weights, jnp.log(noise))

    def thetas(self, standard: Array, key: Array) -> Array:
        """Of many draws. Their noises are evenly spread, so that a heavy tail adds little noise."""
        n_draws = len(standard)
        z = ndtri((jnp.arange(n_draws, dtype=float) + 0.5) / n_draws)
        each_block = jnp.tile(z[:, None], (1, self.regression.n_blocks))
        return jax.vmap(self.theta)(standard, jax.random.permutation(key, each_block, 0, True))

    def stretch(self, z: Array) -> Array:
        return self.widening * _noise_ratio(self.estimate.freedom, z)

    @property
    def widening(self) -> Array:
        return self.estimate.widening(self.fitted)

    @property
    def is_gaussian(self) -> Array:
        return (self.estimate.noise_freedom >= ALL_BUT_KNOWN).all()

    def formula(self, standard: dict[str, Array]) -> dict[str, Array]:
        """Of a Gaussian, for where the result `is_gaussian` too."""
        n_blocks = self.regression.n_blocks
        weights_sd = (
            self.fitted.scale * self.widening[:, None] * standard["sd"].reshape(n_blocks, -1)
        )
        noise_sd = self.regression.by_arm(jax.lax.rsqrt(2 * self.estimate.noise_freedom))
        found = {
            "mean": self.theta(self.centre, jnp.zeros(n_blocks)),
            "sd": self.regression.theta(weights_sd, noise_sd),
        }
        if "root" in standard:

            def at(z: Array) -> Array:
                deviation = matmul(standard["root"], z[n_blocks:])
                return self.theta(self.centre + deviation, z[:n_blocks])

            found["root"] = jax.jacfwd(at)(jnp.zeros(n_blocks + len(self.centre)))
        return found


def _noise_ratio(freedom: Array, z: Array) -> Array:
    """The noise over its estimate, at a quantile of its scaled inverse chi-squared posterior."""
    return jnp.sqrt(freedom / 2 / gamma_quantile(freedom / 2, z))


class InOwnUnits(Posterior):
    """It serves any model. Where an arm's value is its mean reward, `_ByArm` is faster."""

    def __init__(self, standard: Posterior, conversion: Conversion) -> None:
        self.standard = standard
        self.conversion = conversion

    def draw(self, key: Array) -> Array:
        return self.conversion.theta(self.standard.draw(fork(key, 0)), self._noises(fork(key, 1)))

    def draws(self, key: Array, n: int) -> Array:
        return self.conversion.thetas(self.standard.draws(fork(key, 0), n), fork(key, 1))

    @property
    def most_draws(self) -> float:
        return self.standard.most_draws

    @property
    def effective_draws(self) -> Array | float:
        return self.standard.effective_draws

    @property
    def has_scale(self) -> Array:
        return self.conversion.estimate.units.has_scale

    def _noises(self, key: Array) -> Array:
        return normals(key, self.conversion.regression.n_blocks)


class _Context(NamedTuple):
    """An arm's value is `level + unit * standard`, where the standard model is shown `x`."""

    target: Target
    x: Array
    level: Array
    unit: Array


class _ByArm(InOwnUnits):
    def draw_values(self, target: Target, x: Array, key: Array) -> Array:
        context = self._context(x)
        values = self.standard.draw_values(context.target, context.x, fork(key, 0))
        return self._stretched(context, values, self._noises(fork(key, 1)))

    def weighted_values(self, target: Target, x: Array, key: Array, n: int) -> tuple[Array, Array]:
        context = self._context(x)
        values, weights = self.standard.weighted_values(context.target, context.x, fork(key, 0), n)
        z = normals(fork(key, 1), len(values) * self.conversion.regression.n_blocks)
        stretched = jax.vmap(functools.partial(self._stretched, context))
        return stretched(values, z.reshape(len(values), -1)), weights

    def moments(self, target: Target, x: Array, key: Array) -> tuple[Array, Array]:
        centre, scale, freedom = self._students(x, key)
        return centre, scale * jnp.sqrt(freedom / (freedom - 2))

    def marginals(self, target: Target, x: Array) -> best.Marginals | None:
        context = self._context(x)
        if not (self.standard.formula and self.standard.marginals(context.target, context.x)):
            return None
        return best.student_arms(*self._students(x, seed_key(0)))

    def quantile(self, target: Target, x: Array, key: Array, q: Array) -> Array:
        if not self.standard.formula:
            return super().quantile(target, x, key, q)
        return tails.quantiles(best.student_arms(*self._students(x, key)), q)

    def _students(self, x: Array, key: Array) -> tuple[Array, Array, Array]:
        """The centre, the scale and the degrees of freedom of each arm's value."""
        context = self._context(x)
        mean, sd = self.standard.moments(context.target, context.x, key)
        freedom = self.conversion.regression.by_arm(self.conversion.estimate.freedom)
        scale = context.unit * self.conversion.widening * sd
        return context.level + context.unit * mean, scale, freedom

    def _context(self, x: Array) -> _Context:
        regression = self.conversion.regression
        units = self.conversion.fitted
        inputs = regression.inputs_of_each_arm(x)
        unit = units.scale.max()
        level = (inputs * units.origin[None]).sum(1)
        return _Context(regression.standard, inputs * (units.scale / unit), level, unit)

    def _stretched(self, context: _Context, values: Array, z: Array) -> Array:
        centre = self.conversion.centre.reshape(self.conversion.fitted.scale.shape)
        mean = (context.x * centre).sum(1)
        return context.level + context.unit * (mean + self.conversion.stretch(z) * (values - mean))


class _WithOwnBest(_ByArm):
    def draw_best(self, target: Target, x: Array, key: Array, among: Array | None = None) -> Array:
        context = self._context(x)
        return self.standard.draw_best(context.target, context.x, key, among)


def in_own_units(standard: Posterior, conversion: Conversion) -> Posterior:
    if conversion.regression.model.has("mean"):  # Rules compare a site `value` of its own.
        return InOwnUnits(standard, conversion)
    kind = _WithOwnBest if overrides(standard, Posterior, "draw_best") else _ByArm
    return kind(standard, conversion)
