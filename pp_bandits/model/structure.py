"""How a model's rows meet its parameters. Methods call a structure, and never ask which it is."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.core.runtime import on_cpu
from pp_bandits.core.settings import changed, pytree
from pp_bandits.gaussian import families, quadrature
from pp_bandits.gaussian.blocks import Gaussian, spread, sum_rows
from pp_bandits.gaussian.newton import Expansion, where
from pp_bandits.gaussian.quadrature import Grade
from pp_bandits.gaussian.sequential import fold_row
from pp_bandits.kernels import random
from pp_bandits.kernels.linalg import SMALL, invert_upper, matmul, matvec
from pp_bandits.kernels.slices import entry
from pp_bandits.model.density import WIDE_ROWS, Density
from pp_bandits.model.grouping import sum_by_arm
from pp_bandits.model.predictor import one_predictor
from pp_bandits.model.rows import LARGEST_CHUNK, Rows, sum_chunks, weighted_sum

FEW_ROWS, PAGE = 32, 128
WIDE_BLOCK = 16
NARROW_LOGIT = 0.9


@pytree("density", "prior", "starts")
@dataclass(frozen=True, eq=False)
class Structure:
    """Any smooth model: one block, which every row may touch in any way.

    `prior` is a rough match to the prior, and `starts` a bank of its draws, where searches begin.
    """

    density: Density
    prior: Gaussian
    starts: Any
    name: ClassVar[str] = "generic"
    convex: ClassVar[bool] = False
    """Whether the energy has one minimum, which Newton's method finds from anywhere."""
    chunk: ClassVar[int] = WIDE_ROWS
    """The rows in one `expansion`."""

    @property
    def is_separate_regressions(self) -> bool:
        """Whether arm k's value is exactly `x` times block k."""
        return False

    def start(self, key: Array) -> Gaussian:
        """Where a first search begins. Exactly 0 is often a stationary point, or a kink."""
        nudge = 0.01 * random.normals(key, self.prior.mean.size)
        prior = jax.tree.map(jnp.asarray, self.prior)
        return replace(prior, mean=prior.blocks(prior.at(nudge)))

    def design(self, x: Array, arm: Array, reward: Array) -> Array | None:
        """What is worth computing once for a row."""
        return None

    def with_design(self, rows: Rows) -> Rows:
        columns = rows.x, rows.arm, rows.reward
        if jax.eval_shape(jax.vmap(self.design), *columns) is None or not len(rows.arm):
            return rows
        design = lax.map(lambda row: self.design(*row), columns, batch_size=LARGEST_CHUNK)
        is_data = jnp.arange(len(design), dtype=jnp.int32) < rows.count
        return replace(rows, design=jnp.where(is_data[:, None], design, 0))

    def total(
        self, term: Callable[..., Any], at: Gaussian, rows: Rows, first: Any, size: int
    ) -> Any:
        """The sum of `term`, which is `expansion` or `averages`, over the rows from `first` on."""
        # A GPU waits for the host after each chunk.
        size = size if on_cpu() else LARGEST_CHUNK
        return sum_chunks(functools.partial(term, at), rows, first, size)

    def log_likelihood(self, theta: Array, chunk: Rows) -> Array:
        """Of each row, up to a constant."""
        return self.density.log_likelihood(theta, chunk.x, chunk.arm, chunk.reward)

    def log_likelihoods(self, thetas: Array, chunk: Rows, weight: Array) -> Array:
        """Of the whole chunk, at each of many points."""
        return random.each(lambda at: weighted_sum(self.log_likelihood(at, chunk), weight), thetas)

    def total_likelihood(self, theta: Array, rows: Rows, transform: Any = lambda f: f) -> Any:
        """Of all the rows; or with `jax.value_and_grad` as the transform, its gradient too."""

        def term(point: Array, chunk: Rows, weight: Array) -> Array:
            return weighted_sum(self.log_likelihood(point, chunk), weight)

        return sum_chunks(functools.partial(transform(term), theta), rows, 0, LARGEST_CHUNK)

    def likelihood_on(self, rows: Rows) -> Callable[[Array], tuple[Array, Array]]:
        """`total_likelihood` with its gradient, to be taken at point after point."""
        return lambda theta: self.total_likelihood(theta, rows, jax.value_and_grad)

    def expansion(self, at: Gaussian, chunk: Rows, weight: Array) -> tuple[Array, ...]:
        """The chunk's energy, and its gradient and Hessian in `z`, at `at.mean + at.root @ z`."""

        def total(theta: Array) -> Array:
            return weighted_sum(self.log_likelihood(theta, chunk), weight)

        return _differentiate(total, at, always=chunk.count > 0)

    def fold_singly(self, at: Gaussian, rows: Rows, first: Array) -> tuple[Gaussian, Array] | None:
        """Where it is quick: Laplace's step for each row from `first`, and if all went well."""
        return None

    @property
    def has_one_predictor(self) -> bool:
        return one_predictor(self.density) is not None

    def averages(self, at: Gaussian, chunk: Rows, weight: Array, grade: Grade) -> tuple[Array, ...]:
        """As `expansion`, but averaged over the Gaussian."""
        density, rows = self.density, (chunk.x, chunk.arm, chunk.reward)
        if (cut := one_predictor(density)) is None:
            return quadrature.at_points(
                lambda theta: weighted_sum(self.log_likelihood(theta, chunk), weight), at, grade
            )

        def losses(predictors: Array) -> Array:
            each_row = jax.vmap(functools.partial(cut.log_likelihood, density))
            return -jax.vmap(lambda at_node: each_row(at_node, *rows))(predictors)

        def predictors(theta: Array) -> Array:
            return jax.vmap(functools.partial(cut.predictor, density, theta))(*rows)

        mean, along = jax.linearize(predictors, at.mean[0])
        projection = mean, jax.vmap(along)(at.root[0].T), jnp.ones((1, len(weight)))
        return quadrature.along_predictors(losses, *projection, weight, grade)

    def prior_averages(self, instead: Gaussian | None, when: Any, grade: Grade) -> Expansion:
        """As `prior_expansion`, but averaged over the Gaussian."""
        own = functools.partial(quadrature.at_points, self.density.log_prior, grade=grade)
        if instead is None:
            return own
        other = quadrature.of_quadratic(_quadratic(instead.mean, invert_upper(instead.root)))
        return lambda at: where(when, other(at), own(at))

    def prior_expansion(self, instead: Gaussian | None = None, when: Any = False) -> Expansion:
        """The prior's part of the energy; or, `when` true, that of a Gaussian `instead`."""
        if instead is None:
            return lambda at: _differentiate(self.density.log_prior, at)
        other = _quadratic(instead.mean, invert_upper(instead.root))
        return lambda at: where(when, other(at), _differentiate(self.density.log_prior, at))


@pytree("density", "prior", "starts", "shapes")
@dataclass(frozen=True, eq=False)
class BetaArms(Structure):
    """Entry k of `theta` is the logit of arm k's chance, whose prior is Beta with these shapes."""

    shapes: Any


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
    name: ClassVar[str] = "glm"
    convex: ClassVar[bool] = True
    chunk: ClassVar[int] = FEW_ROWS

    @property
    def family(self) -> Callable[[Array, Array], tuple[Array, Array, Array]]:
        return {"residual": families.normal, "logit": families.logistic}[self.predictor]

    @property
    def is_separate_regressions(self) -> bool:
        return self.gains is not None

    def start(self, key: Array) -> Gaussian:
        return jax.tree.map(jnp.asarray, self.prior)

    def design(self, x: Array, arm: Array, reward: Array) -> Array:
        """The predictor's slopes in the row's block, then its offset."""

        def predictor(weights: Array) -> Array:
            # A row reads one block only, so one derivative serves every block.
            theta = self.prior.flat(jnp.broadcast_to(weights, self.prior.mean.shape))
            return self.density.read(self.predictor, theta, x, arm, reward)

        zero = jnp.zeros(self.prior.mean.shape[1])
        if self.is_separate_regressions:
            return jnp.append(jnp.asarray(self.gains)[arm] * x, predictor(zero))
        return jnp.append(jax.jacfwd(predictor)(zero), predictor(zero))

    def total(
        self, term: Callable[..., Any], at: Gaussian, rows: Rows, first: Any, size: int
    ) -> Any:
        # A GPU would rather spread each row over all the blocks than sort the rows.
        if len(at.mean) == 1 or not on_cpu() or not len(rows.arm):
            return super().total(term, at, rows, first, size)
        return sum_by_arm(term, at, rows, first, size * (1 + (at.mean.shape[1] > SMALL)))

    def members(self, chunk: Rows, at: Gaussian) -> Array:
        """`[blocks, n]`: 1 at the block that each row reads."""
        if len(at.mean) == 1:
            return jnp.ones((1, len(chunk.arm)))
        blocks = jnp.arange(len(at.mean), dtype=jnp.int32)
        return (chunk.arm[None] == blocks[:, None]).astype(float)

    def log_likelihood(self, theta: Array, chunk: Rows) -> Array:
        if chunk.design is None:
            predictor = self.density.each_row(
                self.predictor, theta, chunk.x, chunk.arm, chunk.reward
            )
        else:
            weights = jnp.pad(self.prior.blocks(theta), ((0, 0), (0, 1)), constant_values=1)
            predictor = (self.members(chunk, self.prior) * matmul(weights, chunk.design.T)).sum(0)
        return -self.family(predictor, chunk.reward)[0]

    def log_likelihoods(self, thetas: Array, chunk: Rows, weight: Array) -> Array:
        # The points are the last axis, which is the one that XLA vectorises.
        slopes = self.members(chunk, self.prior).T[..., None] * chunk.design[:, None, :-1]
        weights = jax.vmap(self.prior.blocks, out_axes=-1)(thetas).reshape(-1, len(thetas))
        predictors = matmul(slopes.reshape(len(slopes), -1), weights) + chunk.design[:, -1:]
        if self.family is families.logistic and chunk.weight is None:
            return -families.logistic_sum(predictors, chunk.reward, weight > 0)
        return -matmul(weight, self.family(predictors, chunk.reward[:, None])[0])

    def likelihood_on(self, rows: Rows) -> Callable[[Array], tuple[Array, Array]]:
        if rows.design is None:
            return super().likelihood_on(rows)
        # Laid out once with the rows last, so that each point takes two vectorised products.
        size = min(PAGE, len(rows.arm))

        def paged(column: Array) -> Array:
            padded = jnp.pad(column, [(0, -len(column) % size), *[(0, 0)] * (column.ndim - 1)])
            return jnp.moveaxis(padded.reshape(-1, size, *column.shape[1:]), 1, -1)

        is_data = jnp.arange(len(rows.arm), dtype=jnp.int32) < rows.count
        weight = jnp.where(is_data, 1.0 if rows.weight is None else rows.weight, 0.0).astype(float)
        pages = jax.tree.map(paged, changed(rows, x=None, count=None, weight=weight))

        def likelihood(theta: Array) -> tuple[Array, Array]:
            def add(number: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
                page = jax.tree.map(lambda column: column[number], pages)
                slopes = spread(page.design[:-1], self.members(page, self.prior))
                predictor = matmul(self.prior.blocks(theta).ravel(), slopes) + page.design[-1]
                loss, slope, _ = self.family(predictor, page.reward)
                return totals[0] - loss * page.weight, totals[1] - matmul(
                    slopes, slope * page.weight
                )

            zeros = jnp.zeros(size), jnp.zeros_like(theta)
            each, gradient = lax.fori_loop(jnp.int32(0), -(-rows.count // size), add, zeros)
            return each.sum(), self.prior.flat(gradient)

        return likelihood

    def expansion(self, at: Gaussian, chunk: Rows, weight: Array) -> tuple[Array, ...]:
        members = self.members(chunk, at)
        predictor, loadings = at.project(chunk.design, members)
        loss, slope, bend = self.family(predictor, chunk.reward)
        return (loss * weight).sum(), *sum_rows(loadings, members * weight[None], slope, bend)

    def fold_singly(self, at: Gaussian, rows: Rows, first: Array) -> tuple[Gaussian, Array] | None:
        if at.mean.shape[1] < WIDE_BLOCK or not on_cpu() or not len(rows.arm):
            return None

        def fold(number: Array, so_far: tuple[Gaussian, Array]) -> tuple[Gaussian, Array]:
            row = jax.tree.map(lambda c: entry(c, number) if c.ndim else c, rows)
            weight = 1.0 if row.weight is None else row.weight

            def derivatives(predictor: Array) -> list[Array]:
                return [weight * each for each in self.family(predictor, row.reward)[1:]]

            block = jnp.minimum(row.arm, len(at.mean) - 1)
            after, settled = fold_row(so_far[0], block, row.design, derivatives)
            return after, so_far[1] & settled

        start = replace(at, root=at.root.mT), jnp.array(True)
        after, settled = lax.fori_loop(first, rows.count, fold, start)
        return replace(after, root=after.root.mT), settled & jnp.isfinite(after.mean).all()

    def prior_expansion(self, instead: Gaussian | None = None, when: Any = False) -> Expansion:
        own = jnp.asarray(self.prior.mean), jnp.asarray(self.prior_factor)
        if instead is not None:
            own = where(when, (instead.mean, invert_upper(instead.root)), own)
        return _quadratic(*own)

    @property
    def has_one_predictor(self) -> bool:
        return True

    def averages(self, at: Gaussian, chunk: Rows, weight: Array, grade: Grade) -> tuple[Array, ...]:
        if self.family is families.normal:
            return quadrature.of_quadratic(lambda own: self.expansion(own, chunk, weight))(at)
        members = self.members(chunk, at)
        return quadrature.along_predictors(
            lambda predictors: self.family(predictors, chunk.reward[None])[0],
            *at.project(chunk.design, members),
            members,
            weight,
            grade,
            narrow_below=NARROW_LOGIT,
        )

    def prior_averages(self, instead: Gaussian | None, when: Any, grade: Grade) -> Expansion:
        return quadrature.of_quadratic(self.prior_expansion(instead, when))


def _quadratic(mean: Array, factor: Array) -> Expansion:
    def expansion(at: Gaussian) -> tuple[Array, ...]:
        residual, axes = matvec(factor, at.mean - mean), matmul(factor, at.root)
        return (residual**2).sum() / 2, matvec(axes.mT, residual), matmul(axes.mT, axes)

    return expansion


def _differentiate(log_density: Any, at: Gaussian, always: Any = True) -> tuple[Array, ...]:
    """The expansion of minus any smooth log density, by automatic differentiation."""
    energy_and_slope = jax.value_and_grad(lambda theta: -log_density(theta))
    (energy, slope), along = jax.linearize(energy_and_slope, at.mean[0])
    axes = at.root[0].T
    # A branch that is always taken stops XLA from redoing every exp and log for each axis.
    bends = lax.cond(always, lambda: jax.vmap(along)(axes)[1], lambda: jnp.zeros_like(axes))
    hessian = matmul(axes, bends.T)
    return energy, matvec(axes, slope)[None], (hessian + hessian.T)[None] / 2
