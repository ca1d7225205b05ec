"""The posteriors that a method can return: a Gaussian, Betas, or particles."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import digamma, ndtri

from pp_bandits.gaussian import blocks
from pp_bandits.gaussian.quadrature import points
from pp_bandits.inference import linked
from pp_bandits.inference.posterior import Posterior
from pp_bandits.internals.degree import degree
from pp_bandits.internals.programs import kernel
from pp_bandits.kernels import best, random, select
from pp_bandits.kernels.beta import beta_logits, beta_quantiles
from pp_bandits.kernels.linalg import matmul
from pp_bandits.model.predictor import predictor_of_value
from pp_bandits.model.structure import BetaArms
from pp_bandits.model.target import Target

POINTS_FOR_MOMENTS = 48
MOST_CORRELATED = 256
"""The most parameters for which a fit keeps the covariance."""


class Gaussian(Posterior):
    """A Gaussian over `theta`, which may come in independent blocks, such as one for each arm.

    Args:
        mean: The mean, `[size]` or `[blocks, width]`.
        covariance: The covariance, `[size, size]` or `[blocks, width, width]`.
        root: In place of that, upper triangular matrices with `root @ root.T` equal to it.
        order: The entries of `theta` block by block, if they do not come in that order.
        at_mode: Whether the moments of a value that is not linear are linearised at the mean.

    Examples:
        This doubles every sd.

        >>> narrow = pb.posteriors.Gaussian(jnp.zeros(2), jnp.eye(2))
        >>> pb.posteriors.Gaussian(narrow.mean, 4 * narrow.covariance).covariance.tolist()
        [[4.0, 0.0], [0.0, 4.0]]
    """

    static = ("at_mode",)

    def __init__(
        self,
        mean: Array,
        covariance: Array | None = None,
        *,
        root: Array | None = None,
        order: tuple[int, ...] | None = None,
        at_mode: bool = False,
    ) -> None:
        if root is None:
            root = blocks.Gaussian.of_covariance(mean, jnp.asarray(covariance, float)).root
        mean = jnp.atleast_2d(jnp.asarray(mean, float))
        self.blocks = blocks.Gaussian(mean, root.reshape(*mean.shape, -1), order)
        self.at_mode = at_mode

    @property
    def mean(self) -> Array:
        """`[size]`; or `[blocks, width]`, if `theta` is several blocks one after another."""
        return self.blocks.mean if self._comes_in_blocks else self.blocks.centre

    @property
    def covariance(self) -> Array:
        """`[size, size]` or `[blocks, width, width]`, to go with `mean`."""
        root = self.blocks.root if self._comes_in_blocks else self._whole_root
        return matmul(root, root.mT)

    @property
    def _comes_in_blocks(self) -> bool:
        return len(self.blocks.mean) > 1 and self.blocks.order is None

    @property
    def _whole_root(self) -> Array:
        return jax.jacfwd(self.blocks.at)(jnp.zeros_like(self.blocks.centre))

    def log_prob(self, theta: Array) -> Array:  # type: ignore[override]
        return self.blocks.log_density(theta)

    def draw(self, key: Array) -> Array:
        return self.blocks.draw(key)

    def theta_mean(self, key: Array) -> Array:
        return self.blocks.centre

    @property
    def formula(self) -> dict[str, Array]:
        found = {"mean": self.blocks.centre, "sd": self.blocks.sd}
        if self.blocks.mean.size <= MOST_CORRELATED:
            found["root"] = self._whole_root
        return found

    def draw_values(self, target: Target, x: Array, key: Array) -> Array:
        if not self._is_by_arm(target):
            return super().draw_values(target, x, key)
        mean, sd = self.blocks.along(x)
        return mean + sd * random.normals(key, target.n_arms)

    def weighted_values(self, target: Target, x: Array, key: Array, n: int) -> tuple[Array, Array]:
        cut = predictor_of_value(target.density)
        if cut is None or self._is_by_arm(target):
            return super().weighted_values(target, x, key, n)
        values = linked.draw_values(self.blocks, target.density, cut, x, key, n).T
        return -values if target.lower_is_better else values, jnp.full(n, 1 / n, float)

    def moments(self, target: Target, x: Array, key: Array) -> tuple[Array, Array]:
        if self._is_by_arm(target):
            return self.blocks.along(x)

        def values(z: Array) -> Array:
            return target.values(self.blocks.at(z), x)

        if not self._is_normal(target, x):
            found = jax.vmap(values)(jnp.asarray(points(target.size, POINTS_FOR_MOMENTS), float))
            return found.mean(0), found.std(0)
        mean, pullback = jax.vjp(values, jnp.zeros(target.size))
        return mean, jnp.sqrt((jax.vmap(pullback)(jnp.eye(target.n_arms))[0] ** 2).sum(-1))

    def marginals(self, target: Target, x: Array) -> best.Marginals | None:
        return best.normal_arms(*self.blocks.along(x)) if self._is_by_arm(target) else None

    def quantile(self, target: Target, x: Array, key: Array, q: Array) -> Array:
        if not self._is_normal(target, x):
            return super().quantile(target, x, key, q)
        mean, sd = self.moments(target, x, key)
        return mean + sd * ndtri(q)

    def _is_normal(self, target: Target, x: Array) -> bool:
        return self.at_mode or degree(target.values, self.blocks.centre, x) <= 1

    def _is_by_arm(self, target: Target) -> bool:
        prior = target.structure.prior
        is_alike = self.blocks.mean.shape == prior.mean.shape and self.blocks.order == prior.order
        return target.structure.is_separate_regressions and is_alike


class Betas(Posterior):
    """An independent Beta for each arm's chance of success, for a Beta-Bernoulli model.

    Args:
        alpha: The first shapes, `[n_arms]`.
        beta: The second shapes, `[n_arms]`.
        least: A bound below all the shapes, as a Python number. From 1, draws are faster.
    """

    static = ("least",)

    def __init__(self, alpha: Array, beta: Array, least: float = 0) -> None:
        self.alpha = alpha
        self.beta = beta
        self.least = least

    def draw(self, key: Array) -> Array:
        return beta_logits(key, self.alpha, self.beta, small_shapes=self.least < 1)

    def theta_mean(self, key: Array) -> Array:
        return digamma(self.alpha) - digamma(self.beta)

    @property
    def formula(self) -> dict[str, Array]:
        return {"alpha": self.alpha, "beta": self.beta}

    def draw_best(self, target: Target, x: Array, key: Array, among: Array | None = None) -> Array:
        _require_beta_arms(target)
        scores = beta_logits(key, self.alpha, self.beta, self.least < 1, order_only=True)
        return (scores if among is None else jnp.where(among, scores, -jnp.inf)).argmax()

    def moments(self, target: Target, x: Array, key: Array) -> tuple[Array, Array]:
        _require_beta_arms(target)
        total = self.alpha + self.beta
        return self.alpha / total, jnp.sqrt(self.alpha / total * self.beta / total / (total + 1))

    def quantile(self, target: Target, x: Array, key: Array, q: Array) -> Array:
        _require_beta_arms(target)
        if self.least < 1:
            return super().quantile(target, x, key, q)
        return beta_quantiles(self.alpha, self.beta, ndtri(q))

    def marginals(self, target: Target, x: Array) -> best.Marginals:
        _require_beta_arms(target)
        return best.beta_arms(self.alpha, self.beta)


def _require_beta_arms(target: Target) -> None:
    if not isinstance(target.structure, BetaArms):
        raise ValueError("Betas needs a model of Bernoulli arms with one Beta probability each")


class Particles(Posterior):
    """A fixed set of draws, such as a Markov chain's or an importance sampler's.

    Args:
        thetas: The draws, `[n, size]`. Copies of one count as one in `effective_draws`.
        weights: Their weights, `[n]`, or None if all are equal.
    """

    static = ("_is_even",)

    def __init__(self, thetas: Array, weights: Array | None = None) -> None:
        self.thetas = thetas
        self._is_even = weights is None
        weights = jnp.ones(len(thetas)) if weights is None else weights
        self.weights = weights / weights.sum()

    def draw(self, key: Array) -> Array:
        if self._is_even:
            return self.thetas[(random.uniforms(key, 1)[0] * len(self.thetas)).astype(jnp.int32)]
        return self.thetas[select.by_chances(self.weights, key).arm]

    @property
    def most_draws(self) -> int:
        return len(self.thetas)

    @property
    def effective_draws(self) -> Array:
        return 1 / chance_of_a_repeat(self.thetas, self.weights)

    def weighted_draws(self, key: Array, n: int) -> tuple[Array, Array]:
        return self.thetas, self.weights

    def weighted_values(self, target: Target, x: Array, key: Array, n: int) -> tuple[Array, Array]:
        return jax.vmap(target.values, (0, None))(self.thetas, x), self.weights


@kernel()
def chance_of_a_repeat(thetas: Array, weights: Array) -> Array:
    """That two draws from these are the same point."""
    order = jnp.lexsort(thetas.T[:: max(1, thetas.shape[1] // 3)])
    group = jnp.pad((jnp.diff(thetas[order], axis=0) != 0).any(1), (1, 0)).cumsum(dtype=jnp.int32)
    return (jax.ops.segment_sum(weights[order], group, len(weights)) ** 2).sum()
