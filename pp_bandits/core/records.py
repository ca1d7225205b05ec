"""The records that environments, policies and runners exchange."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


@dataclass(frozen=True, kw_only=True)
class Problem:
    """What a policy knows before its first round. It is given at most `capacity` observations.

    A row has `n_features` numbers, of which the last `n_arm_features` describe its arm.
    """

    n_arms: int
    n_features: int
    capacity: int
    n_arm_features: int = 0


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Round:
    """The context `x: [n_features]`, and every arm's reward and expected reward, `[n_arms]`.

    `info` holds any scalars that runs should record, by name. Policies never see it. Where they
    apply, `available: [n_arms]` marks the arms on offer, and `arm_x: [n_arms, n_arm_features]`
    describes each arm.
    """

    x: Array
    rewards: Array
    means: Array
    info: dict[str, Array] = field(default_factory=dict)
    available: Any = None
    arm_x: Any = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Choice:
    """An arm, and the probability that each arm had of being chosen, or None where unknown."""

    arm: Any
    probs: Any = None

    @property
    def prob(self) -> Any:
        """The probability of the chosen arm; NaN where unknown."""
        if self.probs is None:
            return jnp.full(jnp.shape(self.arm), jnp.nan, float)
        xp = self.probs.__array_namespace__()
        arm = xp.asarray(self.arm)[..., None]
        arms = xp.broadcast_to(xp.arange(self.probs.shape[-1], dtype=arm.dtype), self.probs.shape)
        return xp.where(arms == arm, self.probs, xp.zeros_like(self.probs)).sum(-1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Context:
    """What a policy sees of a round before it chooses. The fields are those of `Round`."""

    x: Any
    available: Any = None
    arm_x: Any = None

    @property
    def rows(self) -> Array:
        """What a model sees of each arm: `x`, then the arm's own features. Without those, `x`."""
        if self.arm_x is None:
            return self.x
        return jnp.hstack([jnp.broadcast_to(self.x, (len(self.arm_x), len(self.x))), self.arm_x])

    def row(self, arm: Array) -> Array:
        """The row that a log keeps if this arm is chosen."""
        return self.x if self.arm_x is None else jnp.concatenate([self.x, self.arm_x[arm]])

    def offered(self, n_arms: int) -> Array:
        """`available`, or all the arms."""
        return jnp.ones(n_arms, bool) if self.available is None else self.available


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Observation:
    """One decision and its outcome. `prob` is the arm's chance of being chosen, NaN if unknown."""

    x: Array = field(metadata={"per_feature": True})
    arm: Array = field(metadata={"dtype": np.int32})
    reward: Array
    prob: Array


COLUMNS = {column.name: column.metadata for column in fields(Observation)}
"""A row's columns. Logs, buffers and compiled programs all take them from here."""


def blank_rows(n_features: int, *length: int, dtype: Any = None) -> Observation:
    """Rows of zeros, by default in the working precision; without a length, one row."""
    dtype = dtype or jax.dtypes.canonicalize_dtype(float)
    columns: dict[str, Any] = {
        name: np.zeros(length + (n_features,) * ("per_feature" in kind), kind.get("dtype", dtype))
        for name, kind in COLUMNS.items()
    }
    return Observation(**columns)


def padded_rows(columns: Mapping[Any, Any], length: int, dtype: Any = None) -> Observation:
    """A log's columns, followed by zeros."""
    rows = blank_rows(np.shape(columns["x"])[1], length, dtype=dtype)
    for name, column in vars(rows).items():
        column[: len(columns[name])] = columns[name]
    return rows


def row_at(rows: Observation, index: Any) -> Observation:
    return jax.tree.map(lambda column: column[index], rows)
