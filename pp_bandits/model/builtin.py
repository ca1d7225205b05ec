"""Arm models. Each is a NumPyro function `model(x, arm, reward=None)` with its settings attached.

`x` is `[n, n_features]` and `arm` is `[n]`. Rules compare arms on the site `value` where there is
one, else on the mean reward. `event_dims` names a parameter's axes in posteriors. A prior's setting
is a number, or an array that broadcasts to its parameter's shape. The tests hold each to
NumPyro's own density, so it declares that it needs no audit in a run.
"""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, TypeAlias

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike

from pp_bandits.core import validate
from pp_bandits.core.describe import option
from pp_bandits.gaussian.blocks import or_intercept
from pp_bandits.model.request import NOISE, WEIGHTS, Request, is_being_fitted

PriorSetting: TypeAlias = float | Array
"""A number or an array. A list may be given too, which `_check_prior` makes an array."""


@dataclass(frozen=True)
class Estimated:
    """Stands for a noise that was not given."""


def _check_prior(model: object, name: str, *shape: int, above_zero: bool = True) -> None:
    checked = validate.broadcasts(name, getattr(model, name), shape, above_zero=above_zero)
    object.__setattr__(model, name, checked)


def _weights(name: str, scale: ArrayLike, **sizes: int) -> Array:
    prior = dist.Normal(0.0, 1.0 * scale).expand(tuple(sizes.values())).to_event()
    about = {"event_dims": list(sizes), "role": WEIGHTS}
    return jnp.asarray(numpyro.sample(name, prior, infer=about))


def _noise_of_each_arm(name: str, prior: dist.Distribution, n_arms: int) -> Array:
    about = {"event_dims": ["arm"], "role": NOISE}
    return jnp.asarray(numpyro.sample(name, prior.expand((n_arms,)).to_event(), infer=about))


@dataclass(frozen=True)
class BetaBernoulli:
    """Rewards of 0 or 1, where each arm succeeds with its own `p ~ Beta(alpha, beta)`.

    The site `p` is `[n_arms]`. The model ignores the context, and `pb.Conjugate` fits it exactly.

    Args:
        n_arms: The number of arms.
        alpha: The prior's successes: a number, or `[n_arms]`.
        beta: The prior's failures: a number, or `[n_arms]`.
    """

    n_arms: int
    _: KW_ONLY
    alpha: PriorSetting = 1.0
    beta: PriorSetting = 1.0
    needs_audit: ClassVar[bool] = False

    def __post_init__(self) -> None:
        validate.whole("n_arms", self.n_arms)
        _check_prior(self, "alpha", self.n_arms)
        _check_prior(self, "beta", self.n_arms)

    def __call__(self, x: Array, arm: Array, reward: Array | None = None) -> None:
        prior = dist.Beta(1.0 * self.alpha, 1.0 * self.beta).expand((self.n_arms,)).to_event()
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
        validate.whole("n_features", self.n_features, low=0)
        if self.prior_scale is not None or not isinstance(self, Linear):
            _check_prior(self, "prior_scale", *self._shape().values())

    def _shape(self) -> dict[str, int]:
        """Of the weights that `prior_scale` is about."""
        return self._axes()

    def _axes(self) -> dict[str, int]:
        """Of one regression. A model without features has an intercept, which needs no axis."""
        return {"feature": self.n_features} if self.n_features else {}

    def _times(self, w: Array, x: Array) -> Array:
        if self.n_features:
            return (w * x).sum(-1)
        return w * or_intercept(x)[:, 0]


class _OwnWeights(_Regression):
    pooled: bool

    def _shape(self) -> dict[str, int]:
        if self.pooled and not self.n_features:
            raise ValueError("a pooled model needs features, or all its arms are the same")
        if self.pooled:
            return self._axes()
        return {"arm": self.n_arms} | self._axes()

    def _predictor(self, x: Array, arm: Array) -> Array:
        w = _weights("w", 1.0 if self.prior_scale is None else self.prior_scale, **self._shape())
        return self._times(w if self.pooled else w[arm], x)


@dataclass(frozen=True, kw_only=True)
class Logistic(_OwnWeights):
    """A logistic regression for each arm, for rewards of 0 or 1. Rules compare the arms' logits.

    The weights are the site `w ~ Normal(0, prior_scale)`, which is `[n_arms, n_features]`.

    Args:
        n_arms: The number of arms.
        n_features: The length of a row, counting any intercept and any arm features. With 0, `w`
            is one intercept for each arm, `[n_arms]`.
        prior_scale: The prior sd of the weights: a number, or an array that broadcasts to `w`.
        pooled: Whether one `w`, `[n_features]`, serves all arms. They then differ only by their
            `arm_x`.

    Examples:
        This model gives the intercept a wider prior than the slope.

        >>> model = pb.models.Logistic(n_arms=3, n_features=2, prior_scale=[5, 1])
        >>> prior = numpyro.infer.Predictive(model, num_samples=4000)
        >>> w = prior(jax.random.key(0), jnp.ones((1, 2)), jnp.array([0]))["w"]
        >>> w.shape, w.std((0, 1)).round().tolist()
        ((4000, 3, 2), [5.0, 1.0])
    """

    pooled: bool = option(False)
    needs_audit: ClassVar[bool] = False

    def __call__(self, x: Array, arm: Array, reward: Array | None = None) -> None:
        logit = numpyro.deterministic("value", self._predictor(x, arm))
        numpyro.sample("reward", dist.Bernoulli(logits=logit), obs=reward)


@dataclass(frozen=True, kw_only=True)
class Linear(_OwnWeights):
    """A linear regression with normal noise for each arm.

    The weights are the site `w`, which is `[n_arms, n_features]`, and `pb.Conjugate` fits them
    exactly. In `pb.Bayes` and `pb.fit`, what you leave out is taken from the rewards, so any unit
    and origin will do. Called by itself, as in `pb.envs.FromPrior`, the model has no rewards to go
    by, and takes 1 for each.

    Args:
        n_arms: The number of arms.
        n_features: The length of a row, counting any intercept and any arm features. With 0, `w`
            is one intercept for each arm, `[n_arms]`.
        prior_scale: The sd of a normal prior round 0: a number, or an array that broadcasts to `w`.
            By default it is 2.5 times the rewards' spread over the feature's, and an intercept is
            centred on their mean.
        noise: The sd of a reward: a number, or `[n_arms]`. By default each arm's is learned, as the
            site `noise`, `[n_arms]`. None does the same, and also makes the model, when called by
            itself, draw one `noise ~ LogNormal(0, 1)`.
        pooled: Whether one `w`, `[n_features]`, serves all arms. They then differ only by their
            `arm_x`.
    """

    prior_scale: Any = None
    noise: Any = field(default=Estimated())
    pooled: bool = option(False)
    needs_audit: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._has_noise:
            _check_prior(self, "noise", self.n_arms)

    def __call__(self, x: Array, arm: Array, reward: Array | None = None) -> None:
        mean = self._predictor(x, arm)
        request = self._request(x, arm) if is_being_fitted() else None
        about = {"request": request}
        numpyro.sample("reward", dist.Normal(mean, self._noise(arm)), obs=reward, infer=about)

    @property
    def _has_noise(self) -> bool:
        return not isinstance(self.noise, Estimated | None)

    def _noise(self, arm: Array) -> ArrayLike:
        if self._has_noise:
            by_arm = jnp.ndim(self.noise) > 0
            return jnp.broadcast_to(self.noise, (self.n_arms,))[arm] if by_arm else self.noise
        if is_being_fitted():
            return _noise_of_each_arm("noise", dist.LogNormal(0.0, 1.0), self.n_arms)[arm]
        return numpyro.sample("noise", dist.LogNormal(0.0, 1.0)) if self.noise is None else 1.0

    def _request(self, x: Array, arm: Array) -> Request | None:
        has_prior = self.prior_scale is not None
        if has_prior and self._has_noise:
            return None
        shape = tuple(self._shape().values())
        return Request(
            inputs=x if self.n_features else jnp.ones((len(arm), 1)),
            arm=arm,
            prior_sd=jnp.full(shape, 1.0 * self.prior_scale) if has_prior else None,
            noise=jnp.full(self.n_arms, 1.0 * self.noise) if self._has_noise else None,
        )


@dataclass(frozen=True)
class Normal:
    """Normal rewards, with a mean and an sd of its own for each arm. It ignores the context.

    The sites `mean` and `sd` are `[n_arms]`, and `pb.Conjugate` fits them exactly. In `pb.Bayes`
    and `pb.fit` it is `Linear` without features: the weak prior follows the rewards, so any unit
    and origin will do. Called by itself, a variance is InverseGamma(3/2, 2), and a mean lies round
    0 with 100 times the arm's sd.

    Args:
        n_arms: The number of arms.
    """

    n_arms: int
    needs_audit: ClassVar[bool] = False

    def __post_init__(self) -> None:
        validate.whole("n_arms", self.n_arms)

    def __call__(self, x: Array, arm: Array, reward: Array | None = None) -> None:
        root = dist.transforms.PowerTransform(0.5)
        prior = dist.TransformedDistribution(dist.InverseGamma(1.5, 2.0), root)
        sd = _noise_of_each_arm("sd", prior, self.n_arms)
        mean = _weights("mean", 100 * sd, arm=self.n_arms)
        request = Request(inputs=jnp.ones((len(arm), 1)), arm=arm, prior_sd=None, noise=None)
        about = {"request": request if is_being_fitted() else None}
        numpyro.sample("reward", dist.Normal(mean[arm], sd[arm]), obs=reward, infer=about)


@dataclass(frozen=True, kw_only=True)
class Hierarchical(_Regression):
    """Partially pooled logistic regressions, in which an arm's weights are `shared + scale * own`.

    The site `shared ~ Normal(0, prior_scale)` is `[n_features]`, and `own ~ Normal(0, 1)` is
    `[n_arms, n_features]`.

    Args:
        n_arms: The number of arms.
        n_features: The length of a row, counting any intercept; 0 for intercepts alone.
        prior_scale: The prior sd of the shared weights: a number, or `[n_features]`.
        scale: How far the arms differ: a number, or an array that broadcasts to `own`. None learns
            the site `scale ~ HalfNormal(1)`, which needs `pb.NestedLaplace` or `pb.NUTS`.
    """

    scale: PriorSetting | None = 0.5
    needs_audit: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scale is not None:
            _check_prior(self, "scale", self.n_arms, *self._axes().values())

    def __call__(self, x: Array, arm: Array, reward: Array | None = None) -> None:
        shared = _weights("shared", self.prior_scale, **self._axes())
        own = _weights("own", 1.0, arm=self.n_arms, **self._axes())
        scale = numpyro.sample("scale", dist.HalfNormal(1.0)) if self.scale is None else self.scale
        logit = numpyro.deterministic("value", self._times(shared + (scale * own)[arm], x))
        numpyro.sample("reward", dist.Bernoulli(logits=logit), obs=reward)


@dataclass(frozen=True, kw_only=True)
class Ordinal(_Regression):
    """Ordered arms, such as doses, of which exactly one is right and pays 1.

    The right arm is the one whose interval holds `x @ w` plus logistic noise. The site `w` is
    `[n_features]`. Each inner arm's interval has a half-width in the site `h`, `[n_arms - 2]`, so
    that for three arms the cut points are -h and h. They are centred on 0, so give `x` an
    intercept.

    Args:
        n_arms: The number of arms, at least 2.
        n_features: The length of a row, counting the intercept; 0 for an intercept alone.
        prior_scale: The sd of the normal prior on `w`: a number, or `[n_features]`.
        log_h_loc: The mean of the normal prior on log `h`: a number, or `[n_arms - 2]`.
        log_h_scale: That prior's sd: a number, or `[n_arms - 2]`.
    """

    prior_scale: Any = 2.0
    log_h_loc: PriorSetting = 0.7
    log_h_scale: PriorSetting = 0.5
    needs_audit: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        validate.whole("n_arms", self.n_arms, low=2)
        _check_prior(self, "log_h_loc", self.n_arms - 2, above_zero=False)
        _check_prior(self, "log_h_scale", self.n_arms - 2)

    def __call__(self, x: Array, arm: Array, reward: Array | None = None) -> None:
        w = _weights("w", self.prior_scale, **self._axes())
        h = jnp.zeros(0)
        if self.n_arms > 2:
            prior = dist.LogNormal(self.log_h_loc, self.log_h_scale).expand((self.n_arms - 2,))
            h = jnp.asarray(numpyro.sample("h", prior.to_event()))
        # With the rows last, derivatives vectorise over them.
        past = arm[None] - jnp.arange(1, self.n_arms - 1)[:, None]
        # How far the middle of the arm's interval, or an outer arm's one cut, is above `x @ w`.
        centre = h @ jnp.sign(past) - w.ravel() @ or_intercept(x).T
        is_inside = past == 0
        # The log odds of landing between the cuts. Going through probabilities would lose the
        # gradient near a logit of 18, and `abs` has none at 0.
        distance = jnp.where(centre > 0, centre, -centre)
        fall = jnp.exp(-distance)
        width = (h + jnp.log(-jnp.expm1(-2 * h))) @ is_inside
        between = width - distance - jnp.log(1 + fall * (fall + 2 * jnp.exp(-h) @ is_inside))
        logit = jnp.where(arm == 0, centre, jnp.where(arm == self.n_arms - 1, -centre, between))
        numpyro.sample("reward", dist.Bernoulli(logits=logit), obs=reward)
        numpyro.deterministic("value", logit)
