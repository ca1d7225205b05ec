"""All that the prior and the noise need of the rows, kept up to date one row at a time.

Least squares follows Gentleman (1973): rotations without square roots, which float32 survives.
What they leave of a reward is its recursive residual, whose variance is the noise's.
"""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.kernels.slices import entry, with_entry
from pp_bandits.model.rows import Rows
from pp_bandits.units.regression import Regression

NEW_DIRECTION = 1e-8
"""A row with less of its weight left was spent on a new direction, and leaves no residual."""


class LeastSquares(NamedTuple):
    """For each input in turn, what the earlier inputs leave unexplained."""

    information: Array
    """`[width]`: the sum of its squares."""
    slopes: Array
    """`[width, width + 1]`: the slopes on it of the later inputs, and of the reward."""

    def after(self, row: Array, weight: Array) -> tuple["LeastSquares", Array, Array]:
        """With one more row of inputs and a reward; its residual; and the weight that is left."""
        columns = jnp.arange(len(row), dtype=jnp.int32)

        def rotate(
            left: tuple[Array, Array], line: tuple[Array, LeastSquares]
        ) -> tuple[tuple[Array, Array], LeastSquares]:
            rest, weight = left
            column, before = line
            pivot = entry(rest, column)
            information = before.information + weight * pivot**2
            is_informed = information > 0
            gain = jnp.where(is_informed, weight * pivot / information, 0)
            rest -= pivot * before.slopes
            slopes = before.slopes + jnp.where(columns > column, gain * rest, 0)
            weight *= jnp.where(is_informed, before.information / information, 1)
            return (rest, weight), LeastSquares(information, slopes)

        (rest, weight), fit = lax.scan(rotate, (row, weight), (columns[:-1], self))
        return fit, rest[-1], weight

    def leverage(self, inputs: Array) -> Array:
        """The variance of the fitted value at these inputs, over that of a reward."""

        def sweep(rest: Array, line: tuple[Array, LeastSquares]) -> tuple[Array, Array]:
            column, fit = line
            pivot = entry(rest, column)
            share = jnp.where(fit.information > 0, pivot**2 / fit.information, 0)
            return rest - pivot * fit.slopes[:-1], share

        columns = jnp.arange(len(inputs), dtype=jnp.int32)
        _, shares = lax.scan(sweep, inputs, (columns, self))
        return shares.sum()


class Arms(NamedTuple):
    """Each has an entry for each arm. Rows count by their weights."""

    pulls: Array
    mean: Array
    squares: Array
    """Of the rewards about that mean."""
    misfit: Array
    """The sum of the squared residuals."""
    freedom: Array
    """The number of residuals."""
    surprise: Array
    """The largest squared residual."""
    fourths: Array
    """The root of the sum of the residuals' fourth powers, which themselves could overflow."""
    mean_inputs: Array


class Summary(NamedTuple):
    arms: Arms
    blocks: LeastSquares
    least: Array
    most: Array
    """Of each input, and then of the reward, `[width + 1]`."""

    @classmethod
    def blank(cls, regression: Regression) -> "Summary":
        width = regression.width
        none = jnp.zeros(regression.n_arms)
        no_inputs = jnp.zeros((regression.n_arms, width))
        return cls(
            arms=Arms(
                pulls=none,
                mean=none,
                squares=none,
                misfit=none,
                freedom=none,
                surprise=none,
                fourths=none,
                mean_inputs=no_inputs,
            ),
            blocks=LeastSquares(
                information=jnp.zeros((regression.n_blocks, width)),
                slopes=jnp.zeros((regression.n_blocks, width, width + 1)),
            ),
            least=jnp.full(width + 1, jnp.inf, float),
            most=jnp.full(width + 1, -jnp.inf, float),
        )

    @classmethod
    def of(cls, regression: Regression, rows: Rows) -> "Summary":
        weights = rows.weights

        def add(row: Array, summary: Summary) -> Summary:
            arm = entry(rows.arm, row)
            inputs = regression.inputs(entry(rows.x, row), arm)
            return summary.after(inputs, arm, entry(rows.reward, row), entry(weights, row))

        return lax.fori_loop(jnp.int32(0), rows.count, add, cls.blank(regression))

    def after(self, inputs: Array, arm: Array, reward: Array, weight: Array) -> "Summary":
        row = jnp.append(inputs, reward)
        block = jnp.minimum(arm, len(self.blocks.information) - 1)
        fit, residual, weight_left = _part(self.blocks, block).after(row, weight)
        squared_residual = weight_left * residual**2
        fourth = jnp.where(weight > 0, squared_residual * lax.rsqrt(weight), 0)

        before: Arms = _part(self.arms, arm)
        pulls = before.pulls + weight
        share = jnp.where(pulls > 0, weight / pulls, 0)
        gap = reward - before.mean
        after = Arms(
            pulls=pulls,
            mean=before.mean + share * gap,
            squares=before.squares + share * before.pulls * gap**2,
            misfit=before.misfit + squared_residual,
            freedom=before.freedom + jnp.where(weight_left > NEW_DIRECTION * weight, weight, 0),
            surprise=jnp.maximum(before.surprise, squared_residual),
            fourths=jnp.hypot(before.fourths, fourth),
            mean_inputs=before.mean_inputs + share * (inputs - before.mean_inputs),
        )
        return Summary(
            arms=_with_part(self.arms, after, arm),
            blocks=_with_part(self.blocks, fit, block),
            least=jnp.minimum(self.least, row),
            most=jnp.maximum(self.most, row),
        )

    def faded(self, discount: float) -> "Summary":
        """With the weight of every row multiplied by the discount."""
        arms = self.arms._replace(
            pulls=discount * self.arms.pulls,
            squares=discount * self.arms.squares,
            misfit=discount * self.arms.misfit,
            freedom=discount * self.arms.freedom,
            surprise=discount * self.arms.surprise,
            fourths=discount**0.5 * self.arms.fourths,
        )
        blocks = self.blocks._replace(information=discount * self.blocks.information)
        return self._replace(arms=arms, blocks=blocks)


Record = TypeVar("Record", Arms, LeastSquares)


def _part(whole: Record, index: Array) -> Record:
    return jax.tree.map(lambda each: entry(each, index), whole)


def _with_part(whole: Record, part: Record, index: Array) -> Record:
    return jax.tree.map(lambda each, new: with_entry(each, new, index), whole, part)
