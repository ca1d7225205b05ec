"""Exact posteriors, for models that turn out to have one in closed form."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpy.typing import NDArray
from numpyro.handlers import substitute

from pp_bandits.core.contracts import Observation, State
from pp_bandits.inference.base import Inference
from pp_bandits.inference.laplace import Laplace
from pp_bandits.kernels.beta import beta_logits
from pp_bandits.model import sites
from pp_bandits.model.analysis import degree, run_now
from pp_bandits.model.rows import Rows
from pp_bandits.model.target import Target


@dataclass(frozen=True)
class Conjugate(Inference):
    """The exact posterior of Beta-Bernoulli arms, or of a linear model with known noise."""

    def specialise(self, target: Target) -> Inference:
        if prior := _beta_prior(target):
            return _BetaCounts(*prior)
        if target.glm and target.glm.gaussian:
            return _LinearGaussian().specialise(target)
        raise ValueError(
            "Conjugate needs Bernoulli arms with one Beta probability each, or a linear model "
            "with a Gaussian prior and known noise; for this model use Laplace or NUTS"
        )

    def init(self, target: Target, key: Array) -> State:
        return self.specialise(target).init(target, key)

    def update(self, target: Target, state: State, observation: Observation) -> State:
        return self.specialise(target).update(target, state, observation)

    def refit(self, target: Target, state: State, rows: Rows, key: Array) -> State:
        return self.specialise(target).refit(target, state, rows, key)

    def draw(self, target: Target, state: State, key: Array) -> Array:
        return self.specialise(target).draw(target, state, key)


class _LinearGaussian(Laplace):
    """The energy is quadratic, so Newton's step and the folding in of new rows are both exact."""

    def path(self, target: Target) -> str:
        return "conjugate-gaussian"


class _Counts(NamedTuple):
    """Integers, since float32 stops counting at 2**24. Draws use the counts of the last refit."""

    wins: Array
    losses: Array
    alpha: Array
    beta: Array


@dataclass(frozen=True, eq=False)
class _BetaCounts(Inference):
    alpha: NDArray[Any]
    beta: NDArray[Any]
    needs_rows: ClassVar[bool] = False

    def lanes(self, target: Target) -> int:
        return 1024

    def path(self, target: Target) -> str:
        return "conjugate-beta"

    def init(self, target: Target, key: Array) -> _Counts:
        none = jnp.zeros(target.n_arms, jnp.int32)
        return _Counts(none, none, jnp.asarray(self.alpha), jnp.asarray(self.beta))

    def update(self, target: Target, state: _Counts, observation: Observation) -> _Counts:
        pulled, won = jnp.arange(target.n_arms) == observation.arm, observation.reward > 0
        return state._replace(
            wins=state.wins + (pulled & won), losses=state.losses + (pulled & ~won)
        )

    def refit(self, target: Target, state: _Counts, rows: Rows, key: Array) -> _Counts:
        return state._replace(alpha=state.wins + self.alpha, beta=state.losses + self.beta)

    def draw(self, target: Target, state: _Counts, key: Array) -> Array:
        small_shapes = bool(min(self.alpha.min(), self.beta.min()) < 1)
        return beta_logits(key, state.alpha, state.beta, small_shapes=small_shapes)

    def draw_best(self, target: Target, state: _Counts, x: Array, key: Array) -> Array:
        return self.draw(target, state, key).argmax()

    def moments(self, target: Target, state: _Counts, x: Array, key: Array) -> tuple[Array, Array]:
        total = state.alpha + state.beta
        return state.alpha / total, jnp.sqrt(state.alpha / total * state.beta / total / (total + 1))


@functools.lru_cache(maxsize=32)
def _beta_prior(target: Target) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """The Beta shapes, if arm k's success probability and value are both exactly entry k."""
    if len(target.sites) != 1 or target.sites[0].free_shape != (target.n_arms,):
        return None
    name = target.sites[0].name
    theta, x, arm, reward = target.probe

    def read(point: Array, *data: Array) -> tuple[Array, ...]:
        trace = target.trace(point, *data)[0]
        prior, family = sites.base(trace[name]["fn"]), sites.base(trace["reward"]["fn"])
        if type(prior) is not dist.Beta or type(family) is not dist.BernoulliProbs:
            return ()
        p = trace[name]["value"]
        alpha, beta = (
            jnp.broadcast_to(c, p.shape) for c in (prior.concentration1, prior.concentration0)
        )
        implied_prior = dist.Beta(alpha, beta).log_prob(p) + jnp.log(p * (1 - p))
        implied = implied_prior.sum(), jnp.log(jnp.where(data[2], p[data[1]], 1 - p[data[1]])), p
        stated = (
            target.log_prior(point),
            sites.log_prob(trace["reward"]),
            target.values(point, data[0][0]),
        )
        return alpha, beta, jnp.hstack(implied), jnp.hstack(stated)

    def chance(p: Array, contexts: Array) -> Array:
        trace = sites.run(substitute(target.model, {name: p}), contexts, jnp.asarray(arm), reward)
        return sites.base(trace["reward"]["fn"]).probs

    if not jax.eval_shape(read, *target.probe):
        return None
    if degree(chance, theta, x) > 1 or degree(lambda contexts, p: chance(p, contexts), x, theta):
        return None
    alpha, beta, implied, stated = run_now(read, *target.probe)
    if not np.allclose(implied, stated, rtol=1e-4, atol=1e-4):
        return None
    return alpha.astype(theta.dtype), beta.astype(theta.dtype)
