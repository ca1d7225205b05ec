"""The fast path for a Gaussian prior and a predictor that is linear in the parameters.

Nothing is declared: the design, the prior and the split into independent arms all come from
differentiating the model, and are then checked against its log density.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpy.typing import NDArray

from pp_bandits.kernels.linalg import matmul
from pp_bandits.model import sites
from pp_bandits.model.analysis import degree, run_now
from pp_bandits.model.rows import Rows

if TYPE_CHECKING:
    from pp_bandits.model.target import Target


@dataclass(frozen=True, eq=False)
class GLM:
    """`theta[index]` is `[blocks, width]`: a block an arm where arms are independent, else one.

    A design row holds the predictor's slope in its block, then its offset. For a Gaussian reward
    the predictor is the standardised residual. The prior's precision is `factor.T @ factor`.
    """

    target: Target
    gaussian: bool
    index: NDArray[Any]
    prior_mean: NDArray[Any]
    prior_factor: NDArray[Any]

    def empty_design(self, n_rows: int) -> Array:
        return jnp.zeros((n_rows, self.index.shape[1] + 1))

    def design_row(self, x: Array, arm: Array, reward: Array) -> Array:
        def predictor(weights: Array) -> Array:
            # A row reads one block only, so one derivative serves every block.
            theta = self.flat(jnp.broadcast_to(weights, self.index.shape))
            return _predictor(self.target, theta, x[None], arm[None], reward[None])[0]

        zero = jnp.zeros(self.index.shape[1])
        return jnp.append(jax.jacfwd(predictor)(zero), predictor(zero))

    def flat(self, blocks: Array) -> Array:
        order = self.index.ravel()
        return blocks.ravel() if _is_sorted(order) else blocks.ravel()[np.argsort(order)]

    def blocks(self, theta: Array) -> Array:
        in_order = _is_sorted(self.index.ravel())
        return theta.reshape(self.index.shape) if in_order else theta[self.index]

    def log_likelihood(self, theta: Array, chunk: Rows) -> Array:
        weights = jnp.pad(self.blocks(theta), ((0, 0), (0, 1)), constant_values=1)
        predictor = (self._members(chunk) * matmul(weights, chunk.design.T)).sum(0)
        return -self._loss(predictor, chunk.reward)[0]

    def expansion(self, mean: Array, root: Array, chunk: Rows, is_data: Array) -> tuple[Array, ...]:
        """The chunk's energy, and its gradient and Hessian in `u`, at `mean + root @ u`."""
        n_blocks, width = mean.shape
        members = self._members(chunk) * is_data

        def spread(columns: Array) -> Array:
            return (members[:, None] * columns).reshape(n_blocks * width, -1)

        basis = jnp.concatenate([root, mean[..., None]], -1).reshape(n_blocks * width, -1)
        columns = spread(chunk.design.T[:-1])
        # The same product either way; which layout XLA runs faster depends on the width.
        projected = matmul(basis.T, columns) if width < 12 else matmul(columns.T, basis).T
        whitened, predictor = projected[:-1], projected[-1] + chunk.design[:, -1]
        loss, slope, weight = self._loss(predictor, chunk.reward)
        sums = matmul(spread(whitened), jnp.vstack([whitened * weight, slope]).T)
        sums = sums.reshape(n_blocks, width, width + 1)
        return (loss * is_data).sum(), sums[..., -1], sums[..., :-1]

    def _members(self, chunk: Rows) -> Array:
        if len(self.index) == 1:
            return jnp.ones((1, len(chunk.arm)))
        return (chunk.arm == jnp.arange(len(self.index))[:, None]).astype(float)

    def _loss(self, predictor: Array, reward: Array) -> tuple[Array, Array, Array]:
        """Minus the log likelihood up to a constant, and its two derivatives."""
        if self.gaussian:
            return predictor**2 / 2, predictor, jnp.ones_like(predictor)
        sign = 1 - 2 * reward
        surprise = sign * predictor
        # Written with `where`, since abs and maximum give the wrong gradient at exactly 0.
        wrong = surprise > 0
        odds = jnp.exp(jnp.where(wrong, -surprise, surprise))
        likelier = 1 / (1 + odds)
        loss = jnp.where(wrong, surprise, 0) + jnp.log(1 + odds)
        return loss, sign * jnp.where(wrong, likelier, odds * likelier), odds * likelier**2


def _is_sorted(order: NDArray[Any]) -> bool:
    return bool((np.diff(order) > 0).all())


def _predictor(target: Target, theta: Array, x: Array, arm: Array, reward: Array) -> Array:
    family = sites.base(target.trace(theta, x, arm, reward)[0]["reward"]["fn"])
    if type(family) is dist.Normal:
        return (family.loc - reward) / family.scale
    if type(family) is dist.BernoulliLogits:
        return jnp.broadcast_to(family.logits, arm.shape)
    return jnp.exp(theta)  # Any other family fails the test of linearity.


def find_glm(target: Target) -> GLM | None:
    """The model as a GLM, or None if it is not provably one."""
    theta, x, arm, reward = target.probe

    def predictor(point: Array, *data: Array) -> Array:
        return _predictor(target, point, *data)

    if degree(predictor, *target.probe) > 1 or degree(target.log_prior, theta) > 2:
        return None
    gaussian = not target.support.is_discrete

    def derivatives(point: Array, *data: Array) -> Any:
        zero = jnp.zeros_like(point)
        prior = jax.grad(target.log_prior)(zero), -jax.hessian(target.log_prior)(zero)
        change = target.log_likelihood(point, *data) - target.log_likelihood(zero, *data)
        return *prior, jax.jacrev(predictor)(zero, *data), predictor(zero, *data), change

    found = [np.asarray(part, np.float64) for part in run_now(derivatives, *target.probe)]
    prior_slope, precision, design, offset, change = found

    def loss(eta: NDArray[Any]) -> NDArray[Any]:
        return eta**2 / 2 if gaussian else np.logaddexp(0, eta) - reward * eta

    implied = loss(offset) - loss(offset + design @ theta)
    if not np.allclose(implied, change, 1e-3, 1e-4 * (1 + loss(offset).max())):
        return None

    index = np.arange(target.size)[None]
    # Only where the design is affine in x does one context show every weight that an arm reads.
    if (
        degree(
            lambda contexts, *rest: predictor(rest[0], contexts, *rest[1:]), x, theta, arm, reward
        )
        <= 1
    ):
        index = _independent_arms(design[: target.n_arms] != 0, precision)
    try:
        factor = np.linalg.cholesky(precision[index[:, :, None], index[:, None]], upper=True)
    except np.linalg.LinAlgError:
        return None
    return GLM(target, gaussian, index, np.linalg.solve(precision, prior_slope)[index], factor)


def _independent_arms(reads: NDArray[np.bool_], precision: NDArray[Any]) -> NDArray[Any]:
    """Each arm's parameters, if neither likelihood nor prior links two arms; else all as one."""
    owner = reads.argmax(0)
    linked = (precision != 0) & (owner[:, None] != owner)
    if (reads.sum(0) != 1).any() or np.ptp(reads.sum(1)) or linked.any():
        return np.arange(len(owner))[None]
    return np.argsort(owner, kind="stable").reshape(len(reads), -1)
