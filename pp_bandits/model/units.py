"""Let a model of normal rewards take the settings that it was not given from the rewards.

The model itself is fixed, with a prior and a noise of size 1. It is the rows that are converted, so
every method sees the same well-scaled problem, whatever the rewards' unit and origin.
"""

from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from pp_bandits.core.trees import pytree
from pp_bandits.gaussian.blocks import or_intercept
from pp_bandits.internals.programs import kernel
from pp_bandits.kernels.beta import gamma_quantile
from pp_bandits.kernels.linalg import factorise, matmul, matvec
from pp_bandits.model.rows import Rows, sum_chunks

PRIOR_SDS = 2.5
"""The prior sd of a weight in sds of the rewards, which is also rstanarm's default."""
REFUTING_SDS, CHUNK = 4, 64
LEAST_FREEDOM, KNOWN = 3, 1e6


@pytree("origin", "scale", "noise", "freedom")
@dataclass(frozen=True, eq=False)
class Units:
    """The weights are `origin + scale * w`, and the noise is `noise` times the model's."""

    origin: Any
    scale: Any
    noise: Any
    scale_is: Literal["given", "spread", "noise"]
    """The user's prior; or one round the rewards' mean, which follows their spread or the noise."""
    noise_is: Literal["given", "estimated", "presumed", "learned"]
    """A presumed noise is 1 until the residuals refute that. A learned one is also a site."""
    n_regressions: int
    n_shared: int
    """How many of a row's first features are the same for all arms, as an intercept must be."""
    is_featureless: bool
    freedom: Any = KNOWN
    """Of the residuals from which the noise was taken."""

    @property
    def is_in_doubt(self) -> bool:
        """Whether the noise has an error that the model does not know of."""
        return self.noise_is in ("estimated", "presumed")

    def stretch(self, z: Array) -> Array:
        """A draw of the noise over its estimate, which makes a Gaussian a Student's t of one sd."""
        return jnp.sqrt((self.freedom / 2 - 1) / gamma_quantile(self.freedom / 2, z))

    @property
    def has_prior(self) -> bool:
        return self.scale_is == "given"

    def inputs(self, x: Any) -> Any:
        """What the weights multiply."""
        return or_intercept(x[..., :0]) if self.is_featureless else x

    def features(self, x: Any) -> Any:
        return self.inputs(x) * (self.scale / self.noise)

    def level(self, x: Any) -> Any:
        """The prior mean of a row's reward."""
        return (self.inputs(x) * self.origin.reshape(*[1] * (x.ndim - 1), -1)).sum(-1)

    def reward(self, x: Any, reward: Any) -> Any:
        return (reward - self.level(x)) / self.noise

    def is_far_from(self, other: "Units") -> Array:
        """Whether the difference would show in a posterior."""
        slack = 0.5 if self.noise_is == "learned" else 0.03
        ratios = jnp.abs(jnp.log(jnp.array([self.noise / other.noise, self.scale / other.scale])))
        has_moved = jnp.abs(self.origin - other.origin).max() > self.scale / 4
        return (ratios[0] > slack) | (ratios[1] > 0.4) | has_moved


@kernel()
def measure(units: Units, rows: Rows) -> tuple[Units, Array, Array]:
    """The units for one row or more; and their rewards' mean, and sum of squares about it."""
    first_x, first_reward = rows.x[:1], rows.reward[0]

    def total(term: Any) -> Any:
        return sum_chunks(term, rows, 0, CHUNK)

    def sums(chunk: Rows, weight: Array) -> tuple[Array, ...]:
        varies = (chunk.x != first_x) & (weight > 0)[:, None]
        return weight.sum(), matmul(weight, chunk.reward - first_reward), varies.sum(0, float)

    n, rise, varies = total(sums)
    mean = first_reward + rise / n
    squares = total(lambda chunk, weight: matmul(weight, (chunk.reward - mean) ** 2))
    place = jnp.arange(len(varies), dtype=jnp.int32)
    constant = (varies == 0) & (first_x[0] != 0) & (place < units.n_shared)
    intercept = constant & (place == constant.argmax().astype(jnp.int32))
    centred = replace(units, origin=jnp.where(intercept, mean / first_x[0], 0))
    # Without an intercept, the other weights must reach the rewards' level too.
    spread = jnp.hypot(jnp.sqrt(squares / n), jnp.where(constant.any(), 0, mean))

    if units.noise_is != "given":
        misfits, freedoms = _residuals(centred, rows)
        units = _with_noise(units, misfits.sum(), freedoms.sum(), squares / n, mean)
        if units.scale_is == "noise":
            units = replace(
                units, noise=jnp.minimum(units.noise, _quietest(misfits, freedoms, squares / n))
            )
    if not units.has_prior:
        scale = PRIOR_SDS * jnp.maximum(spread, units.noise)
        scale = scale if units.scale_is == "spread" else units.noise
        units = replace(units, origin=centred.origin, scale=scale)
    return units, mean, squares


def _with_noise(units: Units, squares: Array, freedom: Array, variance: Array, mean: Any) -> Units:
    least = jnp.finfo(variance.dtype).eps * variance
    # The posterior mean of the variance. A few residuals can all be 0 by chance, so until there
    # are more, the rewards' whole variance has a say.
    say = 2**-freedom
    estimate = (squares + say * variance) / (jnp.maximum(freedom - 2, 0) + say)
    noise = jnp.sqrt(jnp.maximum(jnp.nan_to_num(estimate, nan=variance), least))
    holds, otherwise = variance > 0, jnp.where(mean == 0, 1, jnp.abs(mean))
    if units.noise_is == "presumed":
        ratio, otherwise = squares / freedom, jnp.ones_like(noise)
        refuted = freedom * (ratio - 1 - jnp.log(ratio)) > REFUTING_SDS**2
        holds &= refuted & (freedom >= 1) & (ratio > least)
    freedom = jnp.where(holds, freedom.clip(LEAST_FREEDOM, KNOWN), KNOWN)
    return replace(units, noise=jnp.where(holds, noise, otherwise), freedom=freedom)


def _quietest(squares: Array, freedom: Array, variance: Array) -> Array:
    """An upper bound on the least sd of an arm, lest a noisy arm set a quiet one's prior."""
    z = NormalDist().inv_cdf(0.1 / len(squares))
    bounds = squares / (2 * gamma_quantile(freedom.clip(2) / 2, jnp.full_like(freedom, z)))
    # Rewards that are rounded can tie, which says little of their spread.
    is_known = (freedom >= 2) & (bounds > 0) & (squares > 1e-9 * freedom * variance)
    return jnp.sqrt(jnp.where(is_known, bounds, jnp.inf).min())


def _residuals(units: Units, rows: Rows) -> tuple[Array, Array]:
    """For each regression, the sum of squares that it leaves, and its degrees of freedom."""
    n_features = rows.x.shape[1]

    def members(chunk: Rows) -> Array:
        regression = jnp.minimum(chunk.arm, units.n_regressions - 1)
        return jax.nn.one_hot(regression, units.n_regressions, dtype=chunk.x.dtype)

    def products(chunk: Rows, weight: Array) -> tuple[Array, Array]:
        own = members(chunk).T * weight[None]
        both = jnp.column_stack([chunk.x, chunk.reward - units.level(chunk.x)])
        return own.sum(1), matmul(own[:, None] * chunk.x.T[None], both[None])

    counts, sums = sum_chunks(products, rows, 0, CHUNK)
    lengths = jnp.sqrt(jnp.diagonal(sums, axis1=1, axis2=2))
    lengths = jnp.where(lengths > 0, lengths, 1)
    # The least ridge under which collinear features can still be factored.
    ridge = 4 * n_features * float(jnp.finfo(sums.dtype).eps) * jnp.eye(n_features)[None]
    root = factorise(sums[..., :-1] / lengths[:, None] / lengths[..., None] + ridge)[1]
    weights = matvec(root, matvec(root.mT, sums[..., -1] / lengths)) / lengths

    def squares(chunk: Rows, weight: Array) -> Array:
        fitted = (matmul(members(chunk), weights) * chunk.x).sum(-1)
        return matmul(weight * (chunk.reward - units.level(chunk.x) - fitted) ** 2, members(chunk))

    return sum_chunks(squares, rows, 0, CHUNK), jnp.maximum(counts - n_features, 0)
