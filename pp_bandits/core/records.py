"""The records that environments, policies and runners exchange."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import DTypeLike, NDArray


@dataclass(frozen=True, kw_only=True)
class Problem:
    """The sizes that a policy is told before its first round.

    Args:
        n_arms: The number of arms.
        n_features: The length of a row: the context, followed by the arm's own features.
        capacity: The most observations that the policy will be given.
        n_arm_features: How many of a row's last entries describe its arm.
        draws: How many posterior draws the probabilities that will be read of the policy need, such
            as an agent's propensities; 0 if none will be.
        is_open_ended: Whether `capacity` will grow when it is reached, as an agent's does.
        lower_is_better: Whether the policy is to seek the lowest mean, as a trial may ask.
        arm_names: The arms' names, for a policy whose settings mention one.
    """

    n_arms: int
    n_features: int
    capacity: int
    n_arm_features: int = 0
    draws: int = 0
    is_open_ended: bool = False
    lower_is_better: bool = False
    arm_names: tuple[str, ...] = field(default=(), compare=False, repr=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Round:
    """One round of an environment: its context, and what every arm would pay.

    Args:
        x: The context, `[n_features]`. Without one, pass `jnp.zeros(0)`.
        rewards: Each arm's reward, `[n_arms]`. A policy sees only the chosen arm's.
        means: Each arm's expected reward, `[n_arms]`, from which regret is computed.
        info: Scalars or arrays for the runs to record, by name. Policies never see them.
        available: A mask of the arms that may be chosen, `[n_arms]`, or None for all.
        arm_x: Each arm's own features, `[n_arms, n_arm_features]`, or None.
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
    """A chosen arm, with the probabilities of the choice where they are known.

    Args:
        arm: The arm's position from 0: a scalar, or `[n]` for an agent's batch of choices.
        probs: The probability that each arm had of being chosen, `[n_arms]` or `[n, n_arms]`.
            With None, whatever needs a propensity estimates it by repeating the choice.

    Examples:
        >>> float(pb.Choice(arm=1, probs=np.array([0.25, 0.75])).prob)
        0.75
    """

    arm: Any
    probs: Any = None

    @property
    def prob(self) -> Any:
        """The propensity, which is the chosen arm's probability; NaN where it is unknown."""
        if self.probs is None:
            return jnp.full(jnp.shape(self.arm), jnp.nan, float)
        # An agent's single choice, for which the rest is slow.
        if type(self.arm) is int and self.probs.ndim == 1 and 0 <= self.arm < len(self.probs):
            return self.probs[self.arm]
        xp = self.probs.__array_namespace__()
        arm = xp.asarray(self.arm)[..., None]
        arms = xp.arange(self.probs.shape[-1], dtype=arm.dtype)[(None,) * (self.probs.ndim - 1)]
        return xp.where(arms == arm, self.probs, 0).sum(-1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Context:
    """What `Policy.choose_in` sees of a round.

    Args:
        x: The features that all arms share, `[n_features]`.
        available: A mask of the arms that may be chosen, `[n_arms]`, or None for all.
        arm_x: Each arm's own features, `[n_arms, n_arm_features]`, or None.
        pending: The number of earlier choices whose rewards have not arrived, or None for 0.
    """

    x: Any
    available: Any = None
    arm_x: Any = None
    pending: Any = None

    @property
    def rows(self) -> Array:
        """`x` joined to each arm's features, `[n_arms, n_features + n_arm_features]`.

        Without `arm_x`, it is `x` itself.
        """
        if self.arm_x is None:
            return self.x
        return jnp.hstack([jnp.broadcast_to(self.x, (len(self.arm_x), len(self.x))), self.arm_x])

    def row(self, arm: Array) -> Array:
        """Return the row that a log keeps, `[n_features + n_arm_features]`.

        Args:
            arm: The chosen arm, as an integer scalar.
        """
        return self.x if self.arm_x is None else jnp.concatenate([self.x, self.arm_x[arm]])

    def offered(self, n_arms: int) -> Array:
        """Return the mask of available arms, `[n_arms]`, even if `available` is None.

        Args:
            n_arms: The number of arms.
        """
        return jnp.ones(n_arms, bool) if self.available is None else self.available


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Observation:
    """One decision and its outcome, as `Policy.update` receives it.

    Args:
        x: The context followed by any features of the chosen arm, `[n_features]`.
        arm: The chosen arm's position, as an integer scalar.
        reward: Its reward, a scalar.
        prob: The probability that this arm had of being chosen, a scalar; NaN if unknown.
    """

    x: Array = field(metadata={"per_feature": True})
    arm: Array = field(metadata={"dtype": np.int32})
    reward: Array
    prob: Array


OPEN, SUPERIORITY, FUTILITY, EQUIVALENCE, LIMIT = range(5)
INFERIORITY = SUPERIORITY
ENDINGS = "", "superiority", "futility", "equivalence", "limit"
REASONS = "", "inferiority", "futility", "equivalence"
"""How a trial ended, and why an arm was dropped. Compiled code holds their positions."""

COLUMNS = {column.name: column.metadata for column in fields(Observation)}
"""A row's columns. Logs, buffers and compiled programs all take them from here."""
Columns = dict[str, NDArray[Any]]
"""Rows on the host, with an array for each of `COLUMNS`."""


def blank_rows(n_features: int, *length: int, dtype: DTypeLike | None = None) -> Observation:
    """Rows of zeros, by default in the working precision; without a length, one row."""
    dtype = dtype or jax.dtypes.canonicalize_dtype(float)
    columns: dict[str, Any] = {
        name: np.zeros(length + (n_features,) * ("per_feature" in kind), kind.get("dtype", dtype))
        for name, kind in COLUMNS.items()
    }
    return Observation(**columns)


def padded_rows(
    columns: Mapping[Any, Any], length: int, dtype: DTypeLike | None = None
) -> Observation:
    """A log's columns, followed by zeros."""
    rows = blank_rows(np.shape(columns["x"])[1], length, dtype=dtype)
    for name, column in vars(rows).items():
        column[: len(columns[name])] = columns[name]
    return rows


def row_at(rows: Observation, index: Array | int) -> Observation:
    return jax.tree.map(lambda column: column[index], rows)
