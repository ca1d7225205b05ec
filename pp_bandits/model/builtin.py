"""Arm models. Each is a NumPyro function `model(x, arm, reward=None)` with its settings attached.

`x` is `[n, n_features]` and `arm` is `[n]`. Rules compare arms on the site `value` where there is
one, else on the mean reward. `event_dims` names a parameter's axes in posteriors. A prior's setting
is a number, or an array that broadcasts to its parameter's shape.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from pp_bandits.core import validate
from pp_bandits.core.describe import option
from pp_bandits.core.settings import pytree


def _check_prior(model: Any, name: str, *shape: int, above_zero: bool = True) -> None:
    checked = validate.broadcasts(name, getattr(model, name), shape, above_zero=above_zero)
    object.__setattr__(model, name, checked)


def _weights(name: str, scale: Any, **sizes: int) -> Array:
    prior = dist.Normal(0.0, scale).expand(tuple(sizes.values())).to_event()
    return jnp.asarray(numpyro.sample(name, prior, infer={"event_dims": list(sizes)}))


@pytree("alpha", "beta")
@dataclass(frozen=True)
class BetaBernoulli:
    """Each arm succeeds with its own probability, `p ~ Beta(alpha, beta)`. Ignores the context."""

    n_arms: int
    _: KW_ONLY
    alpha: Any = 1.0
    beta: Any = 1.0

    def __post_init__(self) -> None:
        validate.whole("n_arms", self.n_arms)
        _check_prior(self, "alpha", self.n_arms)
        _check_prior(self, "beta", self.n_arms)

    def __call__(self, x: Array, arm: Array, reward: Array | None = None) -> None:
        prior = dist.Beta(self.alpha, self.beta).expand((self.n_arms,)).to_event()
        p = jnp.asarray(numpyro.sample("p", prior, infer={"event_dims": ["arm"]}))
        numpyro.sample("reward", dist.Bernoulli(probs=p[arm]), obs=reward)


@dataclass(frozen=True)
class _Regression:
    n_arms: int
    n_features: int
    _: KW_ONLY
    prior_scale: Any = 1.0

    def __post_init__(self) -> None:
        validate.whole("n_arms", self.n_arms)
        validate.whole("n_features", self.n_features)
        _check_prior(self, "prior_scale", *self._weights_shape())

    def _weights_shape(self) -> tuple[int, ...]:
        return (self.n_features,)


class _OwnWeights(_Regression):
    pooled: bool

    def _weights_shape(self) -> tuple[int, ...]:
        return (self.n_features,) if self.pooled else (self.n_arms, self.n_features)

    def _predictor(self, x: Array, arm: Array) -> Array:
        if self.pooled:
            return (_weights("w", self.prior_scale, feature=self.n_features) * x).sum(-1)
        w = _weights("w", self.prior_scale, arm=self.n_arms, feature=self.n_features)
        return (w[arm] * x).sum(-1)


@pytree("prior_scale")
@dataclass(frozen=True, kw_only=True)
class Logistic(_OwnWeights):
    """A logistic regression for each arm, with `w ~ Normal(0, prior_scale)`.

    With `pooled`, one weight vector serves all arms, which then differ only by their `arm_x`.
    """

    pooled: bool = option(False)

    def __call__(self, x: Array, arm: Array, reward: Array | None = None) -> None:
        logit = numpyro.deterministic("value", self._predictor(x, arm))
        numpyro.sample("reward", dist.Bernoulli(logits=logit), obs=reward)


@pytree("prior_scale", "noise")
@dataclass(frozen=True, kw_only=True)
class Linear(_OwnWeights):
    """A linear regression for each arm, or with `pooled` one for all, as in `Logistic`.

    `noise` is one sd, or one for each arm. `noise=None` learns `noise ~ LogNormal(0, 1)`.
    """

    noise: Any = 1.0
    pooled: bool = option(False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.noise is not None:
            _check_prior(self, "noise", self.n_arms)

    def __call__(self, x: Array, arm: Array, reward: Array | None = None) -> None:
        mean, noise = self._predictor(x, arm), self.noise
        if noise is None:
            noise = numpyro.sample("noise", dist.LogNormal(0.0, 1.0))
        elif jnp.ndim(noise):
            noise = jnp.broadcast_to(noise, (self.n_arms,))[arm]
        numpyro.sample("reward", dist.Normal(mean, noise), obs=reward)


@pytree("prior_scale", "scale")
@dataclass(frozen=True, kw_only=True)
class Hierarchical(_Regression):
    """Logistic arms with weights `shared + scale * own[arm]`.

    `scale=None` learns `scale ~ HalfNormal(1)`, which needs NestedLaplace or NUTS.
    """

    scale: Any = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scale is not None:
            _check_prior(self, "scale", self.n_arms, self.n_features)

    def __call__(self, x: Array, arm: Array, reward: Array | None = None) -> None:
        shared = _weights("shared", self.prior_scale, feature=self.n_features)
        own = _weights("own", 1.0, arm=self.n_arms, feature=self.n_features)
        scale = numpyro.sample("scale", dist.HalfNormal(1.0)) if self.scale is None else self.scale
        logit = numpyro.deterministic("value", ((shared + (scale * own)[arm]) * x).sum(-1))
        numpyro.sample("reward", dist.Bernoulli(logits=logit), obs=reward)


@pytree("prior_scale", "log_h_loc", "log_h_scale")
@dataclass(frozen=True, kw_only=True)
class Ordinal(_Regression):
    """Ordered arms, of which one is right: the one whose interval holds `x @ w` + logistic noise.

    Cut points are centred on 0, so give `x` an intercept. Each inner arm's interval has half-width
    `h`, with `log h ~ Normal(log_h_loc, log_h_scale)`: for three arms the cuts are -h and h.
    """

    prior_scale: Any = 2.0
    log_h_loc: Any = 0.7
    log_h_scale: Any = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        validate.whole("n_arms", self.n_arms, low=2)
        _check_prior(self, "log_h_loc", self.n_arms - 2, above_zero=False)
        _check_prior(self, "log_h_scale", self.n_arms - 2)

    def __call__(self, x: Array, arm: Array, reward: Array | None = None) -> None:
        w = _weights("w", self.prior_scale, feature=self.n_features)
        h = jnp.zeros(0)
        if self.n_arms > 2:
            prior = dist.LogNormal(self.log_h_loc, self.log_h_scale).expand((self.n_arms - 2,))
            h = jnp.asarray(numpyro.sample("h", prior.to_event()))
        inner = jnp.arange(1, self.n_arms - 1)
        centre = jnp.sign(arm[:, None] - inner) @ h - x @ w
        half = (arm[:, None] == inner) @ h
        # The log odds of landing between the cuts. Going through probabilities would lose the
        # gradient near a logit of 18.
        inside = (arm > 0) & (arm < self.n_arms - 1)
        safe = jnp.where(inside, half, 1.0)
        outside = jnp.logaddexp(jnp.logaddexp(centre, -centre), jnp.log(2.0) - safe) - safe
        between = jnp.log(-jnp.expm1(-2 * safe)) - outside
        logit = jnp.where(inside, between, jnp.where(arm == 0, centre, -centre))
        numpyro.sample("reward", dist.Bernoulli(logits=logit), obs=reward)
        numpyro.deterministic("value", logit)
