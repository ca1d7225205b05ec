"""Stochastic variational inference (Hoffman et al. 2013), with any of NumPyro's autoguides."""

import functools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from numpyro import infer, optim
from numpyro.infer.autoguide import AutoGuide

from pp_bandits.core import validate
from pp_bandits.gaussian.newton import where
from pp_bandits.inference.base import Inference, Sample
from pp_bandits.inference.posteriors import Particles
from pp_bandits.kernels.random import fork
from pp_bandits.model.derivatives import LogDensity, log_likelihood_on
from pp_bandits.model.rows import Rows, normalised
from pp_bandits.model.sites import as_numpyro_expects
from pp_bandits.model.target import Target

FEWEST_DRAWS = 128
PARTICLES = 4
"""The draws in each step's estimate of the ELBO."""
UNFINISHED_NATS = 1.0


class SVIState(NamedTuple):
    params: dict[str, Array]
    pool: Array
    """Draws to act on. Some guides need all the rows to draw, so each refit leaves these."""
    failed_fits: Array

    def health(self) -> dict[str, Array]:
        return {"failed_fits": self.failed_fits, "point_fits": _is_point(self.pool)}


class _Fitted(NamedTuple):
    params: dict[str, Array]
    pool: Array
    losses: Array


@dataclass(frozen=True)
class SVI(Inference):
    """Stochastic variational inference with any of NumPyro's autoguides, optimised by Adam.

    The guide sees the model's sites under their own names, in unconstrained space.

    Args:
        guide: What makes an autoguide from a model: a class such as `AutoNormal`, or a
            `functools.partial` of one.
        steps: The number of steps that `pb.fit` or `refit` takes, each over all the rows; at
            least 40.
        steps_per_refit: The number that each refit of a policy takes, from where the last ended.
        learning_rate: The first step size, which falls to 0 over those steps.
    """

    guide: Callable[..., AutoGuide]
    _: KW_ONLY
    steps: int = 3000
    steps_per_refit: int = 100
    learning_rate: float = 0.05
    forgets: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if isinstance(self.guide, AutoGuide) or not callable(self.guide):
            raise ValueError(
                "guide must make an autoguide from a model, as the class AutoNormal does; pass the "
                "class itself, or a functools.partial of it"
            )
        validate.whole("steps", self.steps, low=40)
        validate.whole("steps_per_refit", self.steps_per_refit)
        validate.between("learning_rate", self.learning_rate, 1e-6, 10)

    def lanes(self, target: Target) -> int:
        return 4

    def path(self, target: Target) -> str:
        return f"svi-{target.structure.name}"

    def init(self, target: Target, key: Array) -> SVIState:
        with as_numpyro_expects():
            svi = self._svi(target, None, 1)
            params = svi.get_params(svi.init(key))
        draws = max(FEWEST_DRAWS, target.draws_needed)
        pool = jnp.tile(target.structure.start(key).centre, (draws, 1))
        params = jax.tree.map(_strongly_typed, params)
        return SVIState(params=params, pool=pool, failed_fits=jnp.zeros((), jnp.int32))

    def refit(self, target: Target, state: SVIState, rows: Rows, key: Array) -> SVIState:
        fitted = self._fit(target, state, rows, key, self.steps, len(state.pool))
        return _after(state, fitted, is_finished=_has_levelled(fitted.losses))

    def extend(
        self, target: Target, state: SVIState, rows: Rows, first: Array, key: Array
    ) -> SVIState:
        kept = target.remembered(rows)
        fitted = self._fit(target, state, kept, key, self.steps_per_refit, len(state.pool))
        return _after(state, fitted, is_finished=jnp.array(True))

    def draw(self, target: Target, state: SVIState, key: Array) -> Array:
        return Particles(state.pool).draw(key)

    def posterior(self, target: Target, state: SVIState) -> Particles:
        return Particles(state.pool)

    def sample(
        self, target: Target, state: SVIState, rows: Rows, key: Array, *, chains: int, draws: int
    ) -> Sample:
        fitted = self._fit(target, state, rows, key, self.steps, chains * draws)
        theta = fitted.pool
        failed = ~(_has_levelled(fitted.losses) & jnp.isfinite(theta).all())
        health = {"failed_fits": failed.astype(jnp.int32), "point_fits": _is_point(theta)}
        return Sample(theta=theta.reshape(chains, draws, -1), health=health)

    def _fit(
        self, target: Target, state: SVIState, rows: Rows, key: Array, steps: int, draws: int
    ) -> _Fitted:
        with as_numpyro_expects():
            # A guide keeps the first data that it sees, so each fit builds its own.
            svi = self._svi(target, rows, steps)
            start = svi.init(fork(key, 0), init_params=state.params)
            end, losses = lax.scan(lambda now, _: svi.stable_update(now), start, length=steps)
            params = svi.get_params(end)
            by_site = svi.guide.sample_posterior(fork(key, 1), params, sample_shape=(draws,))
        theta = jnp.hstack([by_site[site.name].reshape(draws, -1) for site in target.sites])
        # `stable_update` skips a step whose loss is not finite. All of them is no fit.
        pool = jnp.where(jnp.isfinite(losses).any(), theta, jnp.nan)
        return _Fitted(params=params, pool=pool, losses=losses)

    def _svi(self, target: Target, rows: Rows | None, steps: int) -> infer.SVI:
        likelihood = None if rows is None else log_likelihood_on(target.structure, normalised(rows))
        model = functools.partial(_unconstrained, target, likelihood)
        guide = self.guide(model)
        if not isinstance(guide, AutoGuide):
            raise ValueError(f"guide must make a NumPyro autoguide, not {type(guide).__name__}")

        def step_size(step: Array) -> Array:
            return self.learning_rate / 2 * (1 + jnp.cos(jnp.pi * step / steps))

        adam = optim.Adam(step_size, b2=0.99)
        return infer.SVI(model, guide, adam, infer.Trace_ELBO(PARTICLES))


def _strongly_typed(value: Array) -> Array:
    """A weak type would change at the first step, and a loop's state must keep its types."""
    return jnp.asarray(value, jnp.result_type(value))


def _has_levelled(losses: Array) -> Array:
    """Whether the loss is level over the second half of the steps, but for its noise."""
    quarter = len(losses) // 4
    earlier, later = losses[-2 * quarter :].reshape(2, -1)
    noise = 4 * later.std() * (2 / len(later)) ** 0.5
    return jnp.median(earlier) - jnp.median(later) < UNFINISHED_NATS + noise


def _after(state: SVIState, fitted: _Fitted, is_finished: Array) -> SVIState:
    is_finite = jnp.isfinite(fitted.pool).all()
    params, pool = where(is_finite, (fitted.params, fitted.pool), (state.params, state.pool))
    failed = ~(is_finite & is_finished)
    failed_fits = state.failed_fits + failed.astype(jnp.int32)
    return SVIState(params=params, pool=pool, failed_fits=failed_fits)


def _unconstrained(target: Target, likelihood: LogDensity | None) -> None:
    """The target as a NumPyro model. The masked priors only tell a guide where to start."""
    prior = jax.tree.map(jnp.asarray, target.structure.prior)
    parts = []
    flat_centre = prior.centre
    flat_sd = prior.sd
    centres = target.density.outline.split(flat_centre)
    sds = target.density.outline.split(flat_sd)
    for name, centre in centres.items():
        rough = dist.Normal(centre, jnp.minimum(sds[name], 1)).mask(False).to_event(centre.ndim)
        parts.append(jnp.ravel(numpyro.sample(name, rough)))
    theta = jnp.concatenate(parts)
    density = target.log_prior(theta)
    if likelihood is not None:
        density += likelihood(theta)
    numpyro.factor("reward", density)


def _is_point(thetas: Array) -> Array:
    return (thetas == thetas[:1]).all(0).any().astype(jnp.int32)
