"""How a model's rows meet its parameters. Methods call a structure, and never ask which it is."""

import functools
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
from pp_bandits.core.trees import pytree
from pp_bandits.gaussian.blocks import Derivatives, Expansion, Gaussian, quadratic
from pp_bandits.gaussian.newton import where
from pp_bandits.gaussian.quadrature import Predictors
from pp_bandits.kernels import random
from pp_bandits.kernels.linalg import invert_upper, matmul, matvec
from pp_bandits.model.density import Density
from pp_bandits.model.predictor import one_predictor
from pp_bandits.model.rows import LARGEST_CHUNK, Rows, sum_chunks

FEW_ROWS = 32
MANY_ROWS = 64
"""The sizes of a CPU's chunks, for terms that cost little to start and for those that cost more."""
Term = Callable[..., Any]
Drift = Callable[[Gaussian, Array], Array]
"""How far each block's mean has moved from an anchor. It is a pytree, so it passes through jit."""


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
    chunk: ClassVar[int] = MANY_ROWS
    """The rows in one `expansion`."""

    @property
    def is_separate_regressions(self) -> bool:
        """Whether arm k's value is exactly `x` times block k."""
        return False

    @property
    def is_quadratic(self) -> bool:
        """Whether the posterior is exactly a Gaussian."""
        return False

    @property
    def link(self) -> str | None:
        """What makes an arm's value of its mean reward, if known: "identity" or "logit"."""
        return None if self.density.has("mean") else "identity"

    @property
    def blocks(self) -> NDArray[Any]:
        return np.arange(self.density.outline.size)[None]

    def of_arm(self, arm: Array) -> "Structure":
        """One arm's block and rows, to be fitted with `total` or `fold_singly`."""
        raise NotImplementedError

    def start(self, key: Array) -> Gaussian:
        """Where a first search begins. Exactly 0 is often a stationary point, or a kink."""
        nudge = 0.01 * random.normals(key, self.prior.mean.size)
        prior = jax.tree.map(jnp.asarray, self.prior)
        return replace(prior, mean=prior.blocks(prior.at(nudge)))

    def drift_on(self, rows: Rows, sample: Array) -> Drift:
        """How far each block's move from an anchor shifts these rows' predictors.

        With no predictor to go by, it is the largest move of a parameter, unless that is slight
        beside its sd.
        """
        return Partial(_largest_move, jnp.minimum(jnp.asarray(self.prior.sd), 1))

    def total(self, term: Term, at: Any, rows: Rows, first: Any, size: int) -> Any:
        """The sum of `term`, such as `expansion`, over the rows from `first` on."""
        # A GPU waits for the host after each chunk.
        size = size if on_cpu() else LARGEST_CHUNK
        return sum_chunks(functools.partial(term, at), rows, first, size)

    def log_likelihood(self, theta: Array, chunk: Rows) -> Array:
        """Of each row, up to a constant."""
        return self.density.log_likelihood(theta, chunk.x, chunk.arm, chunk.reward)

    def log_likelihoods(self, thetas: Array, chunk: Rows, weight: Array) -> Array:
        """Of the whole chunk, at each of many points."""
        return random.each(lambda at: self._weighted(at, chunk, weight), thetas)

    def log_priors(self, points: Array) -> Array:
        """At many points of one block, `[width, n]`."""
        return jax.vmap(self.density.log_prior, 1)(points)

    def log_likelihoods_at(self, points: Array, chunk: Rows, weight: Array) -> Array:
        """Of the whole chunk, at many points of one block, `[width, n]`."""

        def of_row(row: Rows) -> Array:
            def at_point(theta: Array) -> Array:
                return self.density.row_likelihood(theta, row.x, row.arm, row.reward)

            return jnp.where(row.weight > 0, row.weight * jax.vmap(at_point, 1)(points), 0)

        rows = replace(chunk, weight=weight, count=jnp.ones_like(chunk.arm))
        if not on_cpu():  # A loop would launch kernels for each row.
            return jax.vmap(of_row)(rows).sum(0)
        zeros = jnp.zeros(points.shape[1])
        return lax.scan(lambda total, row: (total + of_row(row), None), zeros, rows)[0]

    def total_likelihood(self, theta: Array, rows: Rows, transform: Any = lambda f: f) -> Any:
        """Of all the rows; or with `jax.value_and_grad` as the transform, its gradient too."""
        term = functools.partial(transform(self._weighted), theta)
        return sum_chunks(term, rows, 0, LARGEST_CHUNK)

    def _weighted(self, theta: Array, chunk: Rows, weight: Array) -> Array:
        return jnp.where(weight > 0, weight * self.log_likelihood(theta, chunk), 0).sum()

    def likelihood_on(self, rows: Rows) -> Callable[[Array], tuple[Array, Array]]:
        """`total_likelihood` with its gradient, to be taken at point after point."""
        return lambda theta: self.total_likelihood(theta, rows, jax.value_and_grad)

    def log_likelihood_of(self, chunk: Rows, weight: Array) -> Callable[[Array], Array]:
        """The whole chunk's log likelihood, as a function of `theta`."""
        return functools.partial(self._weighted, chunk=chunk, weight=weight)

    def expansion(self, at: Gaussian, chunk: Rows, weight: Array) -> Derivatives:
        """The chunk's energy, and its gradient and Hessian in `z`, at `at.mean + at.root @ z`."""
        return _differentiate(self.log_likelihood_of(chunk, weight), at, always=chunk.count > 0)

    def fold_singly(self, at: Gaussian, rows: Rows, first: Array) -> tuple[Gaussian, Array] | None:
        """Where it is quick: Laplace's step for each row from `first`, and if all went well."""
        return None

    @property
    def has_one_predictor(self) -> bool:
        return one_predictor(self.density) is not None

    def predictors(self, at: Gaussian, chunk: Rows) -> Predictors:
        """The rows' linear predictors under a Gaussian, if the model `has_one_predictor`."""
        cut = one_predictor(self.density)
        assert cut is not None
        columns = chunk.x, chunk.arm, chunk.reward

        def loss(at_nodes: Array) -> Array:
            each_row = jax.vmap(functools.partial(cut.given, self.density))
            return -jax.vmap(lambda at_node: each_row(at_node, *columns))(at_nodes)

        def predict(theta: Array) -> Array:
            return jax.vmap(functools.partial(cut.predictor, self.density, theta))(*columns)

        mean, along = jax.linearize(predict, at.mean[0])
        loadings = jax.vmap(along)(at.root[0].T)
        return Predictors(mean, loadings, members=jnp.ones((1, len(mean))), loss=loss)

    def prior_expansion(self) -> Expansion:
        """The prior's part of the energy."""
        return functools.partial(_differentiate, self.density.log_prior)

    def prior_or(self, instead: Gaussian, is_chosen: Array) -> Expansion:
        """As `prior_expansion`; or if `is_chosen`, the energy of a Gaussian `instead`."""
        of_gaussian = quadratic(instead.mean, invert_upper(instead.root))
        of_prior = self.prior_expansion()
        return lambda at: where(is_chosen, of_gaussian(at), of_prior(at))


@pytree("density", "prior", "starts", "shapes")
@dataclass(frozen=True, eq=False)
class BetaArms(Structure):
    """Entry k of `theta` is the logit of arm k's chance, whose prior is Beta with these shapes."""

    shapes: Any
    has_small_shapes: bool
    """Whether any is under 1. It shapes the program, so that no step has a branch."""


@pytree("density", "prior", "starts", "shapes")
@dataclass(frozen=True, eq=False)
class NormalArms(Structure):
    """`theta` has each arm's log sd, then each arm's mean, under a normal-inverse-gamma prior.

    `shapes` has the prior's centre, how many rows that is worth, and the variance's shape and rate.
    """

    shapes: Any


def _largest_move(unit: Array, at: Gaussian, anchor: Array) -> Array:
    return (abs(at.mean - anchor) / jnp.maximum(unit, at.sd / 2)[None]).max(-1)


def _differentiate(
    log_density: Callable[[Array], Array], at: Gaussian, always: Array | None = None
) -> Derivatives:
    """The expansion of minus any smooth log density, by automatic differentiation."""
    energy_and_slope = jax.value_and_grad(lambda theta: -log_density(theta))
    (energy, slope), along = jax.linearize(energy_and_slope, at.mean[0])
    axes = at.root[0].T

    def bends_along_axes() -> Array:
        return jax.vmap(along)(axes)[1]

    if always is not None and on_cpu():
        # A branch that is always taken stops XLA from redoing every exp and log for each axis.
        bends = lax.cond(always, bends_along_axes, lambda: jnp.zeros_like(axes))
    else:
        bends = bends_along_axes()
    hessian = matmul(axes, bends.T)
    return Derivatives(
        energy=energy,
        gradient=matvec(axes, slope)[None],
        hessian=(hessian + hessian.T)[None] / 2,
    )
