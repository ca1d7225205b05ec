"""The structure of a generalised linear model, whose derivatives come from a design matrix."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from numpy.typing import NDArray

from pp_bandits.core.runtime import on_cpu
from pp_bandits.core.trees import changed, pytree
from pp_bandits.gaussian.blocks import (
    Derivatives,
    Expansion,
    Gaussian,
    or_intercept,
    quadratic,
    spread,
    sum_rows,
)
from pp_bandits.gaussian.quadrature import Predictors
from pp_bandits.gaussian.sequential import fold_row
from pp_bandits.kernels.linalg import SMALL, invert_upper, matmul, matvec, short_matmul
from pp_bandits.kernels.lockstep import when
from pp_bandits.kernels.slices import entry
from pp_bandits.model.logits import logistic_loss
from pp_bandits.model.rows import Rows, by_column, padded, rows_at, sum_of_arm
from pp_bandits.model.structure import FEW_ROWS, Drift, Structure, Term

PAGE = 128
GPU_PAGE = 8192
"""A GPU waits for the host between pages, so it takes nearly any log in one."""
WIDE_BLOCK = 16
"""From this width, a CPU folds rows one at a time, which needs no matrix to be factored."""


@pytree("density", "prior", "starts", "prior_factor", "gains")
@dataclass(frozen=True, eq=False)
class GLM(Structure):
    """A Gaussian prior, and rows that each read one block through one linear predictor.

    There is a block an arm where arms are independent, else one. `predictor` names the entry of
    the density that is linear, and with it the family. The prior's precision is
    `prior_factor.T @ prior_factor`. Where arm k's value is just `x @ block[k]`, `gains[k]` is its
    predictor's slope in that value.
    """

    prior_factor: Any
    predictor: str
    gains: Any = None
    value_is: str | None = None
    """The `link`, for a model with a site `value`."""
    name: ClassVar[str] = "glm"
    convex: ClassVar[bool] = True
    chunk: ClassVar[int] = FEW_ROWS
    _arm: ClassVar[Any] = None
    """After `of_arm`, the arm whose rows count."""

    @property
    def family(self) -> Callable[[Array, Array], tuple[Array, Array, Array]]:
        """Minus a row's log likelihood, up to a constant, and its two derivatives."""
        return {"residual": _normal, "logit": logistic_loss}[self.predictor]

    @property
    def is_separate_regressions(self) -> bool:
        return self.gains is not None

    @property
    def is_quadratic(self) -> bool:
        return self.predictor == "residual"

    @property
    def link(self) -> str | None:
        return self.value_is or super().link

    @property
    def blocks(self) -> NDArray[Any]:
        return np.asarray(self.prior.blocks(np.arange(self.density.outline.size)))

    def of_arm(self, arm: Array) -> "GLM":
        factor = entry(self.prior_factor, arm)[None]
        return changed(self, prior_factor=factor, _arm=arm)

    def start(self, key: Array | None = None) -> Gaussian:
        prior = jax.tree.map(jnp.asarray, self.prior)
        return prior if self._arm is None else prior.block(self._arm)

    def design(self, rows: Rows) -> Array:
        """`[n, width + 1]`: each predictor's slopes in its row's block, then its offset."""

        def of_row(x: Array, arm: Array, reward: Array) -> Array:
            def predictor(weights: Array) -> Array:
                # A row reads one block only, so one derivative serves every block.
                theta = self.prior.flat(jnp.broadcast_to(weights, self.prior.mean.shape))
                return self.density.read(self.predictor, theta, x, arm, reward)

            zero = jnp.zeros(self.prior.mean.shape[1])
            if self.is_separate_regressions:
                return jnp.append(jnp.asarray(self.gains)[arm] * or_intercept(x), predictor(zero))
            return jnp.append(jax.jacfwd(predictor)(zero), predictor(zero))

        return jax.vmap(of_row)(rows.x, rows.arm, rows.reward)

    def drift_on(self, rows: Rows, sample: Array) -> Drift:
        if self.is_quadratic or not len(rows.arm):  # Its curvature is the same everywhere.
            return Partial(_no_drift)
        return Partial(_typical_shift, self.design(rows_at(rows, sample))[None, :, :-1])

    def total(self, term: Term, at: Any, rows: Rows, first: Any, size: int) -> Any:
        if self._arm is None or not len(rows.arm):
            return super().total(term, at, rows, first, size)
        size *= 1 + (self.prior.mean.shape[1] > SMALL)
        return sum_of_arm(functools.partial(term, at), rows, self._arm, first, size)

    def members(self, chunk: Rows, at: Gaussian) -> Array:
        """`[blocks, n]`: 1 at the block that each row reads."""
        if len(at.mean) == 1:
            return jnp.ones((1, len(chunk.arm)))
        blocks = jnp.arange(len(at.mean), dtype=jnp.int32)
        return (chunk.arm[None] == blocks[:, None]).astype(float)

    def log_likelihood(self, theta: Array, chunk: Rows) -> Array:
        predictor = self.density.each_row(self.predictor, theta, chunk.x, chunk.arm, chunk.reward)
        return -self.family(predictor, chunk.reward)[0]

    def log_likelihoods(self, thetas: Array, chunk: Rows, weight: Array) -> Array:
        # The points are the last axis, which is the one that XLA vectorises.
        design = self.design(chunk)
        slopes = self.members(chunk, self.prior).T[..., None] * design[:, None, :-1]
        weights = jax.vmap(self.prior.blocks, out_axes=-1)(thetas).reshape(-1, len(thetas))
        predictors = matmul(slopes.reshape(len(slopes), -1), weights) + design[:, -1:]
        return -matmul(weight, self.family(predictors, chunk.reward[:, None])[0])

    def log_priors(self, points: Array) -> Array:
        offsets = points - self.start().mean.T
        return -(matmul(jnp.asarray(self.prior_factor)[0], offsets) ** 2).sum(0) / 2

    def log_likelihoods_at(self, points: Array, chunk: Rows, weight: Array) -> Array:
        design = self.design(chunk)
        are_few_and_plain = chunk.weight is None and len(weight) <= FEW_ROWS
        if on_cpu() and are_few_and_plain and not self.is_quadratic:
            return _few_logistic_rows(design, chunk.reward, weight, points)
        losses = self.family(_predictors(design, points), chunk.reward[:, None])[0]
        return -matmul(weight, losses) if on_cpu() else -(weight[:, None] * losses).sum(0)

    def likelihood_on(self, rows: Rows) -> Callable[[Array], tuple[Array, Array]]:
        if not len(rows.arm):
            return super().likelihood_on(rows)
        # Laid out once with the rows last, so that each point takes two vectorised products.
        size = min(PAGE if on_cpu() else GPU_PAGE, len(rows.arm))

        def paged(column: Array) -> Array:
            whole = jnp.pad(column, [(0, -len(column) % size), *[(0, 0)] * (column.ndim - 1)])
            return jnp.moveaxis(whole.reshape(-1, size, *column.shape[1:]), 1, -1)

        is_data = jnp.arange(len(rows.arm), dtype=jnp.int32) < rows.count
        weight = jnp.where(is_data, rows.weights, 0.0).astype(float)
        design = jnp.where(is_data[:, None], self.design(rows), 0)
        reward = jnp.where(is_data, rows.reward, 0)
        columns = changed(rows, x=design, reward=reward, count=None, weight=weight)
        pages = jax.tree.map(paged, columns)

        def likelihood(theta: Array) -> tuple[Array, Array]:
            def add(number: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
                page = jax.tree.map(lambda column: column[number], pages)
                slopes = spread(page.x[:-1], self.members(page, self.prior))
                predictor = matmul(self.prior.blocks(theta).ravel(), slopes) + page.x[-1]
                loss, slope, _ = self.family(predictor, page.reward)
                gradient = matmul(slopes, slope * page.weight)
                return totals[0] - loss * page.weight, totals[1] - gradient

            zeros = jnp.zeros(size), jnp.zeros_like(theta)
            n_pages = 1 if len(pages.arm) == 1 and not on_cpu() else -(-rows.count // size)
            each, gradient = lax.fori_loop(0, n_pages, add, zeros)
            return each.sum(), self.prior.flat(gradient)

        return likelihood

    def expansion(self, at: Gaussian, chunk: Rows, weight: Array) -> Derivatives:
        members = self.members(chunk, at)
        predictor, loadings = at.project(self.design(chunk), members)
        return sum_rows(loadings, members * weight[None], *self.family(predictor, chunk.reward))

    def fold_singly(self, at: Gaussian, rows: Rows, first: Array) -> tuple[Gaussian, Array] | None:
        width = at.mean.shape[1]
        is_quicker = width >= WIDE_BLOCK if on_cpu() else width <= SMALL
        if not is_quicker or not len(rows.arm):
            return None
        if not on_cpu():
            return self._fold_every_row(at, rows, first)

        def fold(number: Array, so_far: tuple[Gaussian, Array]) -> tuple[Gaussian, Array]:
            chunk = by_column(lambda column: entry(column, number)[None], rows)
            row = by_column(lambda column: column[0], chunk)

            def derivatives(predictor: Array) -> tuple[Array, Array]:
                _, slope, bend = self.family(predictor, row.reward)
                return row.weights * slope, row.weights * bend

            def take_row(before: tuple[Gaussian, Array]) -> tuple[Gaussian, Array]:
                gaussian, all_reliable = before
                block = jnp.minimum(row.arm, len(at.mean) - 1)
                folded, is_reliable = fold_row(gaussian, block, self.design(chunk)[0], derivatives)
                return folded, all_reliable & is_reliable

            if self._arm is None:
                return take_row(so_far)
            return when(row.arm == self._arm, take_row, so_far)

        transposed = replace(at, root=at.root.mT)
        after, all_reliable = lax.fori_loop(first, rows.count, fold, (transposed, jnp.array(True)))
        return replace(after, root=after.root.mT), all_reliable & jnp.isfinite(after.mean).all()

    def _fold_every_row(self, at: Gaussian, rows: Rows, first: Array) -> tuple[Gaussian, Array]:
        """For a GPU, which is given only the latest rows. Those that do not count weigh nothing."""
        position = jnp.arange(len(rows.arm), dtype=jnp.int32)
        counts = (position >= first) & (position < rows.count)
        if self._arm is not None:
            counts &= rows.arm == self._arm
        rows = padded(rows, position < rows.count)

        def fold(before: Gaussian, row: tuple[Array, Array, Array]) -> tuple[Gaussian, Array]:
            design, reward, weight = row

            def slopes(predictor: Array) -> tuple[Array, Array]:
                _, slope, bend = self.family(predictor, reward)
                return weight * slope, weight * bend

            return fold_row(before, jnp.int32(0), design, slopes)

        columns = self.design(rows), rows.reward, jnp.where(counts, rows.weights, 0.0)
        # With two rows a turn, XLA need not copy the root that it carries.
        after, are_reliable = lax.scan(fold, replace(at, root=at.root.mT), columns, unroll=2)
        is_reliable = are_reliable.all() & jnp.isfinite(after.mean).all()
        return replace(after, root=after.root.mT), is_reliable

    def prior_expansion(self) -> Expansion:
        return quadratic(self.start().mean, jnp.asarray(self.prior_factor))

    def prior_or(self, instead: Gaussian, is_chosen: Array) -> Expansion:
        mean = jnp.where(is_chosen, instead.mean, self.start().mean)
        factor = jnp.where(is_chosen, invert_upper(instead.root), self.prior_factor)
        return quadratic(mean, factor)

    @property
    def has_one_predictor(self) -> bool:
        return True

    def predictors(self, at: Gaussian, chunk: Rows) -> Predictors:
        def loss(at_nodes: Array) -> Array:
            return self.family(at_nodes, chunk.reward[None])[0]

        members = self.members(chunk, at)
        mean, loadings = at.project(self.design(chunk), members)
        return Predictors(mean, loadings, members, loss)


def _no_drift(at: Gaussian, anchor: Array) -> Array:
    return jnp.zeros(len(anchor))


def _typical_shift(slopes: Array, at: Gaussian, anchor: Array) -> Array:
    """The root mean square shift of the predictors with these slopes."""
    return jnp.sqrt((matvec(slopes, at.mean - anchor) ** 2).mean(-1))


def _predictors(design: Array, points: Array) -> Array:
    """Of each row at each point, `[rows, n]`."""
    return short_matmul(design[:, :-1], points) + design[:, -1:]


def _few_logistic_rows(design: Array, reward: Array, weight: Array, points: Array) -> Array:
    """With weights of 0 or 1, one log of a product serves all the rows, in a third of the time.

    A row's loss is `max(s, 0) + log(1 + exp(-|s|))`, where `s` is the logit against its reward.
    """
    against = design * ((1 - 2 * reward) * weight)[:, None]
    surprises = list(_predictors(against, points))
    product = math.prod(1 + jnp.exp(-abs(each)) for each in surprises)
    of_padding = (len(weight) - weight.sum()) * math.log(2)
    return of_padding - sum(jnp.where(each > 0, each, 0) for each in surprises) - jnp.log(product)


def _normal(residual: Array, reward: Array) -> tuple[Array, Array, Array]:
    """The predictor is the standardised residual."""
    return residual**2 / 2, residual, jnp.ones_like(residual)
