"""A NumPyro model as a log density over one flat vector `theta` of unconstrained parameters."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from pp_bandits.core.records import Observation
from pp_bandits.core.trees import pytree
from pp_bandits.internals.programs import Program, run_now
from pp_bandits.model.at_points import sum_all_rows, sum_new_rows
from pp_bandits.model.density import Density
from pp_bandits.model.derivatives import log_likelihood_at
from pp_bandits.model.hierarchy import LearnedScale
from pp_bandits.model.rows import LARGEST_CHUNK, Rows, by_column, fading, normalised, padded
from pp_bandits.model.sites import Site
from pp_bandits.model.structure import Structure

NEGLIGIBLE_WEIGHT = 1e-4
_SHAPING = (
    "scales",
    "needs_audit",
    "discount",
    "window",
    "draws_asked",
    "draws_needed",
    "refit_every",
    "lower_is_better",
)


@pytree("structure", "forward", static=_SHAPING)
@dataclass(frozen=True, eq=False)
class Target:
    """A model as an inference method sees it: a density over one unconstrained vector `theta`.

    The library makes it from the NumPyro function, and hands it to each method of a `pb.Inference`.

    Attributes:
        size (int): The length of `theta`.
        n_arms (int): The number of arms.
        n_features (int): The length of a row's `x`.
        discount (float | None): A policy's `discount`, if it is under 1.
        window (int | None): A policy's `window`.
        draws_needed (int): How many different draws the policy's rule and its runner will read.
    """

    structure: Structure
    forward: Program
    scales: tuple[LearnedScale, ...]
    needs_audit: bool
    model: Any = None
    """The function itself, which only an audit needs. Passing through `jit` leaves it behind."""
    discount: float | None = None
    window: int | None = None
    draws_asked: int = 0
    """By the runner, as `Problem.draws`."""
    draws_needed: int = 1
    refit_every: int = 1
    """A policy's. A GPU lays out a fold for that many new rows."""
    lower_is_better: bool = False
    """If so, `values` and `rewards` are negated, and the best arm is still the highest."""

    @property
    def memory(self) -> int:
        """How many of the latest rows matter, or 0 for all. A discount's is a round number."""
        if not self.discount:
            return self.window or 0
        return 1 << min(30, int(math.log(NEGLIGIBLE_WEIGHT) / math.log(self.discount)).bit_length())

    @property
    def density(self) -> Density:
        return self.structure.density

    @property
    def sites(self) -> tuple[Site, ...]:
        return self.density.outline.sites

    @property
    def size(self) -> int:
        return self.density.outline.size

    @property
    def n_arms(self) -> int:
        return self.density.n_arms

    @property
    def n_features(self) -> int:
        return self.density.n_features

    def log_prior(self, theta: Array) -> Array:
        """Return the log prior density, a scalar, with the Jacobian of the constraints.

        Args:
            theta: The unconstrained parameters, `[size]`.
        """
        return self.density.log_prior(theta)

    def log_likelihood(self, theta: Array, x: Array, arm: Array, reward: Array) -> Array:
        """Return each row's log likelihood, `[n]`.

        Args:
            theta: The unconstrained parameters, `[size]`.
            x: The rows' features, `[n, n_features]`.
            arm: The chosen arms, `[n]`.
            reward: The rewards, `[n]`.
        """
        return self.density.log_likelihood(theta, x, arm, reward)

    def log_density(self, theta: Array, rows: Rows) -> Array:
        """Return the log posterior density, up to a constant. It can be differentiated twice.

        Args:
            theta: The unconstrained parameters, `[size]`.
            rows: The observations. Their padding is ignored, and their weights are applied.
        """
        theta = jnp.asarray(theta, float)
        return self.log_prior(theta) + log_likelihood_at(theta, self.structure, normalised(rows))

    @property
    def blocks(self) -> NDArray[Any]:
        """The entries of `theta` in independent blocks, `[n_blocks, width]`: one, or one an arm."""
        return self.structure.blocks

    def block_log_prior(self, block: Array, points: Array) -> Array:
        """Return one block's log prior at many points, `[n]`, up to a constant.

        Args:
            block: The block's position in `blocks`, as an integer scalar.
            points: Values of its entries, `[width, n]`.
        """
        return self._part(block).log_priors(points)

    def block_log_likelihood(
        self, block: Array, points: Array, rows: Rows, first: Array | None = None
    ) -> Array:
        """Return the total log likelihood of one block's rows at many points, `[n]`.

        Args:
            block: The block's position in `blocks`, as an integer scalar.
            points: Values of its entries, `[width, n]`.
            rows: The observations. Their padding is ignored, and their weights are applied.
            first: The position of the first row to count, or None for all.
        """
        term = functools.partial(self._part(block).log_likelihoods_at, points)
        arm = block if len(self.blocks) > 1 else None
        if first is None:
            return sum_all_rows(term, normalised(rows), arm)
        return sum_new_rows(term, normalised(rows), arm, first)

    def _part(self, block: Array) -> Structure:
        return self.structure.of_arm(block) if len(self.blocks) > 1 else self.structure

    def remembered(self, rows: Rows) -> Rows:
        """Return the rows that count under a `window` or a `discount`, with their weights.

        Args:
            rows: All the observations so far.
        """
        if not (room := min(self.memory, len(rows.arm))):
            return rows
        first = jnp.maximum(rows.count - room, 0)
        latest = by_column(lambda column: jax.lax.dynamic_slice_in_dim(column, first, room), rows)
        latest = replace(latest, count=rows.count - first)
        ages = latest.count - 1 - jnp.arange(room, dtype=jnp.int32)
        return replace(latest, weight=fading(self.discount, ages)) if self.discount else latest

    def values(self, theta: Array, x: Array) -> Array:
        """Return every arm's value, `[n_arms]`: the site `value`, or else the mean reward.

        Args:
            theta: The unconstrained parameters, `[size]`.
            x: The context, `[n_features]`.
        """
        return self._of_each_arm("value", theta, x)

    def rewards(self, theta: Array, x: Array) -> Array:
        """Return every arm's mean reward, `[n_arms]`; or its value, if the reward has no mean.

        Args:
            theta: The unconstrained parameters, `[size]`.
            x: The context, `[n_features]`.
        """
        return self._of_each_arm("mean" if self.density.has("mean") else "value", theta, x)

    def _of_each_arm(self, entry: str, theta: Array, x: Array) -> Array:
        by_arm = self.density.each_row(entry, theta, *self.density.row_of_each_arm(x))
        return -by_arm if self.lower_is_better else by_arm

    def constrain(self, theta: Array) -> dict[str, Array]:
        """Return the model's latent sites by name, each with its own shape and support.

        Args:
            theta: The unconstrained parameters, `[size]`.
        """
        found = self.density.read("sites", theta)
        return {site.name: found[site.name] for site in self.sites}

    def draw_prior(self, key: Array) -> Array:
        """Return one `theta` from the prior, `[size]`.

        Args:
            key: A JAX random key.
        """
        if reason := self.density.outline.undrawable:
            raise ValueError(
                f"a draw from the model's prior is needed here, but {reason}; write the prior "
                "with proper distributions alone"
            )
        if not jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
            key = jax.random.wrap_key_data(key)
        return self.forward(key)

    def accepts(self, reward: Any) -> Array:
        """Which rewards lie in the model's support."""
        theta, x, arm, _ = self.density.probe
        inside = functools.partial(self.density.read, "accepted", theta, x[0], arm[0])
        reward = jnp.asarray(reward, float)
        return jnp.isfinite(reward) & jnp.vectorize(inside)(reward)

    def empty_rows(self, capacity: int) -> Rows:
        """Room for `capacity` rows; with 0, rows are only counted.

        Some more follow, so that a user's method can cut a chunk that starts at the last row.
        """
        capacity += LARGEST_CHUNK * bool(capacity)
        x, _, reward = (column[0] for column in self.density.probe[1:])
        x, arm = jnp.broadcast_to(x, (capacity, self.n_features)), jnp.zeros(capacity, jnp.int32)
        return Rows(x=x, arm=arm, reward=jnp.full(capacity, reward), count=jnp.zeros((), jnp.int32))

    def rows_from(self, x: Array, arm: Array, reward: Array, count: Array) -> Rows:
        """The first `count` of these rows. The rest repeat the first, which is a real one."""
        rows = normalised(Rows(x=x, arm=arm, reward=reward, count=count))
        return padded(rows, jnp.arange(len(arm), dtype=jnp.int32) < rows.count)

    def append(self, rows: Rows, observation: Observation) -> Rows:
        if not len(rows.arm):
            return replace(rows, count=rows.count + 1)
        columns = {name: value for name, value in vars(observation).items() if hasattr(rows, name)}

        def put(column: Array, value: Array) -> Array:
            row = jnp.asarray(value, column.dtype)
            return jax.lax.dynamic_update_index_in_dim(column, row, rows.count, 0)

        filled = jax.tree.map(put, {name: getattr(rows, name) for name in columns}, columns)
        return replace(rows, **filled, count=rows.count + 1)


def signature(target: Target) -> NDArray[np.float64]:
    """Densities at fixed points. They tell models and priors apart, whatever their names."""
    densities = np.asarray(_densities(target), np.float64)
    if not target.density.has("request"):
        return densities
    given = target.density.entry("request").results
    return np.append(densities, ["prior_sd" in given, "noise" in given])


@run_now
def _densities(target: Target) -> Array:
    theta, *rows = target.density.probe
    priors = jax.vmap(target.log_prior)(jnp.outer(jnp.array([0.3, 1, -3]), theta))
    return jnp.concatenate([priors, target.log_likelihood(theta, *rows)])


def same_signature(one: Any, other: Any) -> bool:
    return np.shape(one) == np.shape(other) and np.allclose(one, other, 1e-4, 1e-4, equal_nan=True)
