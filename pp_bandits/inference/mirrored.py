"""A posterior of minus each arm's value, so that any rule seeks the lowest."""

from dataclasses import dataclass, replace

from jax import Array

from pp_bandits.inference.posterior import Posterior
from pp_bandits.kernels import best
from pp_bandits.model.target import Target


@dataclass
class Mirrored(Posterior):
    """It goes with a target in which `lower_is_better`, and keeps the shortcuts of `upright`."""

    upright: Posterior

    def draw(self, key: Array) -> Array:
        return self.upright.draw(key)

    def draws(self, key: Array, n: int) -> Array:
        return self.upright.draws(key, n)

    def weighted_draws(self, key: Array, n: int) -> tuple[Array, Array]:
        return self.upright.weighted_draws(key, n)

    @property
    def most_draws(self) -> float:
        return self.upright.most_draws

    @property
    def effective_draws(self) -> Array | float:
        return self.upright.effective_draws

    @property
    def has_scale(self) -> Array | bool:
        return self.upright.has_scale

    def draw_values(self, target: Target, x: Array, key: Array) -> Array:
        return -self.upright.draw_values(_upright(target), x, key)

    def weighted_values(self, target: Target, x: Array, key: Array, n: int) -> tuple[Array, Array]:
        values, weights = self.upright.weighted_values(_upright(target), x, key, n)
        return -values, weights

    def quantile(self, target: Target, x: Array, key: Array, q: Array) -> Array:
        return -self.upright.quantile(_upright(target), x, key, (1 - q).clip(max=1 - 2.0**-24))

    def moments(self, target: Target, x: Array, key: Array) -> tuple[Array, Array]:
        mean, sd = self.upright.moments(_upright(target), x, key)
        return -mean, sd

    def marginals(self, target: Target, x: Array) -> best.Marginals | None:
        arms = self.upright.marginals(_upright(target), x)
        return arms and arms.mirrored()


def _upright(target: Target) -> Target:
    return replace(target, lower_is_better=False)
