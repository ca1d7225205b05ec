"""Any method's posterior, stretched about its mean (Phan, Abbasi-Yadkori and Domke 2019)."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pp_bandits.core import validate
from pp_bandits.core.contracts import State
from pp_bandits.core.overrides import overrides
from pp_bandits.core.records import Observation
from pp_bandits.core.trees import changed
from pp_bandits.inference.base import Inference, Sample
from pp_bandits.inference.posterior import Posterior
from pp_bandits.inference.posteriors import Gaussian
from pp_bandits.kernels.random import fork
from pp_bandits.model.rows import Rows
from pp_bandits.model.target import Target

_MEAN_STREAM = 2**30
"""Far from any stream that the method takes from the same key."""


class ScaledState(NamedTuple):
    inner: State
    mean: Array


@dataclass(frozen=True)
class Scaled(Inference):
    """Another method's posterior, made too narrow or too wide on purpose.

    Each `theta` is moved to `mean + sd * (theta - mean)`, in unconstrained space, so a probability
    is stretched on the scale of its logit. The method goes on learning as if nothing were changed,
    and its health counts are about its own posterior. A Gaussian keeps its formulas and its speed.

    Args:
        method: The method whose posterior to stretch.
        sd: The factor on every standard deviation, above 0.

    Examples:
        >>> model = pb.models.Linear(1, 0, prior_scale=1, noise=1)
        >>> log = pb.as_log(arm=[0, 0, 0], reward=[1, 1, 1], n_arms=1)
        >>> fit = pb.fit(model, pb.Scaled(pb.Conjugate(), sd=4), log)
        >>> round(float(fit["posterior"]["w"].std()))
        2
    """

    method: Inference
    sd: float

    def __post_init__(self) -> None:
        validate.instance("method", self.method, Inference)
        validate.between("sd", self.sd, 1e-6)

    @property
    def forgets(self) -> bool:  # type: ignore[override]
        return self.method.forgets

    def init(self, target: Target, key: Array) -> ScaledState:
        return ScaledState(inner=self.method.init(target, key), mean=jnp.zeros(target.size))

    def update(self, target: Target, state: ScaledState, observation: Observation) -> ScaledState:
        return state._replace(inner=self.method.update(target, state.inner, observation))

    def refit(self, target: Target, state: ScaledState, rows: Rows, key: Array) -> ScaledState:
        return self._with_mean(target, self.method.refit(target, state.inner, rows, key), key)

    def extend(
        self, target: Target, state: ScaledState, rows: Rows, first: Array, key: Array
    ) -> ScaledState:
        inner = self.method.extend(target, state.inner, rows, first, key)
        return self._with_mean(target, inner, key)

    def draw(self, target: Target, state: ScaledState, key: Array) -> Array:
        return self.posterior(target, state).draw(key)

    def posterior(self, target: Target, state: ScaledState) -> Posterior:
        posterior = self.method.posterior(target, state.inner)
        sd = float(self.sd)
        if isinstance(posterior, Gaussian) and not overrides(posterior, Gaussian, "draw"):
            blocks = posterior.blocks
            return changed(posterior, blocks=replace(blocks, root=sd * blocks.root))
        return Stretched(posterior, state.mean, sd)

    def sample(
        self, target: Target, state: ScaledState, rows: Rows, key: Array, *, chains: int, draws: int
    ) -> Sample:
        sample = self.method.sample(target, state.inner, rows, key, chains=chains, draws=draws)
        sd = float(self.sd)
        mean = sample.formula.get("mean", sample.theta.mean((0, 1)))

        theta = mean[None, None] + sd * (sample.theta - mean[None, None])

        formula = {}
        if "mean" in sample.formula:
            formula = {name: sd * each for name, each in sample.formula.items()} | {"mean": mean}
            # A fit keeps a formula only if these are the draws that it was given with.
            given_with = sample.formula.get("first_draws", sample.theta[:, 0])
            formula["first_draws"] = jnp.where(
                given_with == sample.theta[:, 0], theta[:, 0], jnp.nan
            )
        # The importance weights were those of the draws before they moved.
        stats = {name: each for name, each in sample.stats.items() if name != "log_weight"}
        return Sample(theta=theta, stats=stats, health=sample.health, formula=formula)

    def health(self, state: ScaledState) -> dict[str, Array]:
        return self.method.health(state.inner)

    def final_health(
        self, target: Target, state: ScaledState, rows: Rows, key: Array
    ) -> dict[str, Array]:
        return self.method.final_health(target, state.inner, rows, key)

    def quantities(self, state: ScaledState) -> dict[str, Array]:
        return self.method.quantities(state.inner)

    def needs_rows(self, target: Target) -> bool:
        return self.method.needs_rows(target)

    def lanes(self, target: Target) -> int:
        return self.method.lanes(target)

    def path(self, target: Target) -> str:
        return f"scaled-{self.method.path(target)}"

    def _with_mean(self, target: Target, inner: State, key: Array) -> ScaledState:
        mean = self.method.posterior(target, inner).theta_mean(fork(key, _MEAN_STREAM))
        return ScaledState(inner=inner, mean=mean)


@dataclass
class Stretched(Posterior):
    inner: Posterior
    mean: Array
    sd: float

    def draw(self, key: Array) -> Array:
        return self._stretch(self.inner.draw(key))

    def draws(self, key: Array, n: int) -> Array:
        return jax.vmap(self._stretch)(self.inner.draws(key, n))

    def weighted_draws(self, key: Array, n: int) -> tuple[Array, Array]:
        thetas, weights = self.inner.weighted_draws(key, n)
        return jax.vmap(self._stretch)(thetas), weights

    def weighted_values(self, target: Target, x: Array, key: Array, n: int) -> tuple[Array, Array]:
        thetas, weights = self.weighted_draws(key, n)
        return jax.vmap(target.values, (0, None))(thetas, x), weights

    def theta_mean(self, key: Array) -> Array:
        return self.mean

    @property
    def most_draws(self) -> float:
        return self.inner.most_draws

    @property
    def effective_draws(self) -> Array | float:
        return self.inner.effective_draws

    @property
    def has_scale(self) -> Array | bool:
        return self.inner.has_scale

    def _stretch(self, theta: Array) -> Array:
        return self.mean + self.sd * (theta - self.mean)
