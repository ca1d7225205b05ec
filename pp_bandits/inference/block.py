"""The problem that the schedule sets a Gaussian method: one block of `theta`, and its rows."""

import enum
from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from pp_bandits.core.runtime import on_cpu
from pp_bandits.core.trees import pytree
from pp_bandits.gaussian.blocks import Derivatives, Expansion, Gaussian, identity_like
from pp_bandits.gaussian.newton import Limits, Optimum
from pp_bandits.model.rows import Rows, sum_chunks
from pp_bandits.model.structure import Structure

ROWS_AT_ONCE = 8192
"""How many rows a GPU takes in one chunk. It waits for the host only if there are more."""
QUICK_STEPS = 3

ChunkTerm = Callable[[Gaussian, Rows, Array], Derivatives]
"""What a chunk of rows, with these weights, adds to an expansion at a Gaussian."""


class Purpose(enum.Enum):
    """What a fit is for, which decides how much work it is worth."""

    EXACT = "a fit of all the rows that stands alone"
    LOOP = "one of a policy's many refits"
    QUICK = "a GPU's fold, in a fixed number of steps"
    SEARCH = "a rough search from a draw of the prior, for a better mode"


@pytree("whole", "arm", "rows", "first_row", "start", "is_fold", "is_cold", "max_steps")
@dataclass(frozen=True, eq=False, kw_only=True)
class Block:
    """One block of `theta` with the rows to fit, as `GaussianMethod.fit` receives it.

    A block is one arm's weights where arms are independent, and else all of `theta`. Its energy is
    minus its log posterior. In a full fit, that is the prior's energy plus all the rows'. In a
    fold, the last fit takes the place of the prior, and only the new rows count.

    Attributes:
        mean (Array): The mean of the last fit, or at first of the prior, `[width]`.
        covariance (Array): The covariance to go with it, `[width, width]`.
    """

    whole: Structure
    rows: Rows
    start: Gaussian
    purpose: Purpose
    max_steps: Array | int
    arm: Array | None = None
    """The arm whose weights and rows these are, or None for all."""
    first_row: Array | int = 0
    is_fold: Array | None = None
    """Whether `start` stands for the prior and the rows before `first_row`. None is never."""
    is_cold: Array | bool = False
    """Whether `start` may be far from the answer."""
    rows_at_once: int = ROWS_AT_ONCE

    @property
    def mean(self) -> Array:
        return self.start.mean[0]

    @property
    def covariance(self) -> Array:
        return self.start.covariance[0]

    def derivatives(self, theta: Array) -> Derivatives:
        """Return the `energy`, its `gradient` `[width]` and its `hessian` `[width, width]`.

        Args:
            theta: The block's parameters, `[width]`.
        """
        at = Gaussian(jnp.asarray(theta, float)[None], identity_like(self.start.root))
        energy, gradient, hessian = self.expansion()(at)
        return Derivatives(energy, gradient[0], hessian[0])

    def fitted(self, mean: Array, covariance: Array, converged: Array | bool = True) -> Optimum:
        """Return a Gaussian for `fit` to return. It has these three arguments as attributes.

        Args:
            mean: Its mean, `[width]`.
            covariance: Its covariance, `[width, width]`.
            converged: Whether it can be relied on. If not, or if it is no proper Gaussian, the
                schedule tries a dearer fit, and at last keeps the old one and counts a failure.
        """
        width = len(self.mean)
        if jnp.shape(mean) != (width,) or jnp.shape(covariance) != (width, width):
            raise ValueError(
                f"this block needs a mean of shape {(width,)} and a covariance of shape "
                f"{(width, width)}, not {jnp.shape(mean)} and {jnp.shape(covariance)}"
            )
        gaussian = Gaussian.of_covariance(
            jnp.asarray(mean, float)[None], jnp.asarray(covariance, float)[None]
        )
        is_proper = jnp.isfinite(gaussian.mean.sum() + gaussian.root.sum())
        usable = Gaussian(
            mean=jnp.where(is_proper, gaussian.mean, self.start.mean),
            root=jnp.where(is_proper, gaussian.root, self.start.root),
        )
        return Optimum.unknown(usable)._replace(converged=is_proper & jnp.asarray(converged, bool))

    # The rest is for the built-in methods, which work in the coordinates that a Gaussian whitens.

    @property
    def structure(self) -> Structure:
        return self.whole if self.arm is None else self.whole.of_arm(self.arm)

    def expansion(self) -> Expansion:
        """The energy: the prior's, or in a fold the last fit's, plus the rows'."""
        prior = self.prior_expansion()
        structure = self.structure
        return lambda at: prior(at).plus(self.total(structure.expansion, at, structure.chunk))

    def prior_expansion(self) -> Expansion:
        """The prior's energy, or in a fold the last fit's."""
        if self.is_fold is None:
            return self.structure.prior_expansion()
        return self.structure.prior_or(self.start, self.is_fold)

    def total(self, term: ChunkTerm, at: Gaussian, cpu_chunk: int) -> Derivatives:
        """The sum of a term over the block's rows."""
        if on_cpu():
            return self.structure.total(term, at, self.rows, self.first_row, cpu_chunk)

        # A GPU would rather give other arms' rows no weight than pick out this arm's.
        def of_arm(chunk: Rows, weight: Array) -> Derivatives:
            if self.arm is not None:
                weight = jnp.where(chunk.arm == self.arm, weight, 0)
            return term(at, chunk, weight)

        return sum_chunks(of_arm, self.rows, self.first_row, self.rows_at_once)

    def limits(self, tolerance: float, one_step_tolerance: float) -> Limits:
        """If new rows barely move the Gaussian, one step will do: the energy is near quadratic."""
        first_tolerance: Array | float = tolerance
        if self.is_fold is not None:
            first_tolerance = jnp.where(self.is_fold, one_step_tolerance, tolerance)
        fixed_steps = QUICK_STEPS if self.purpose is Purpose.QUICK else None
        return Limits(tolerance, first_tolerance, self.max_steps, fixed_steps)


Fit = Callable[[Block], Optimum]
