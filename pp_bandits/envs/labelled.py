"""A table of labels, or of every arm's reward, as a bandit problem."""

import abc
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike, NDArray

from pp_bandits.core import validate
from pp_bandits.core.contracts import Environment, State
from pp_bandits.core.records import Round
from pp_bandits.io.tables.encoding import Encoding

MAX_ARMS = 1000


class _Shuffled(Environment):
    """Each run meets the rows in its own order."""

    x: NDArray[np.float64]
    _encoding: Encoding | None = None

    @abc.abstractmethod
    def _rewards(self, row: Array) -> Array: ...

    def init(self, key: Array) -> Array:
        return jax.random.permutation(key, len(self.x)).astype(jnp.int32)

    def step(self, state: Array, t: Array, key: Array) -> tuple[State, Round]:
        x = jnp.asarray(self.x, float)[state[t]]
        rewards = self._rewards(state[t])
        return state, Round(x=x, rewards=rewards, means=rewards, info={"row": state[t]})


class RewardTable(_Shuffled):
    """Regret is against each row's own best reward."""

    def __init__(
        self, x: ArrayLike, rewards: ArrayLike, arm_names: Sequence[str], encoding: Encoding
    ) -> None:
        self.x = validate.numbers("x", x, 2)
        self.rewards = validate.numbers("rewards", rewards, 2)
        (self.max_steps, self.n_arms) = self.rewards.shape
        self.n_features = self.x.shape[1]
        self.arm_names = arm_names
        self.feature_names = encoding.names
        self._encoding = encoding

    def _rewards(self, row: Array) -> Array:
        return jnp.asarray(self.rewards, float)[row]


class Labelled(_Shuffled):
    """A classification data set as a bandit problem, with one arm for each label.

    The reward is 1 for the row's label and otherwise 0. Each run meets the rows in its own order,
    so it has at most `n` steps, and records each round's position in the table as `row`.

    Args:
        x: The features, `[n, n_features]`. They are used as given, so include any intercept.
        labels: Each row's label, `[n]`: arm numbers from 0, or names.
        arm_names: The arms' names in order, `[n_arms]`. By default, named labels are sorted.
        feature_names: A name for each column of `x`, `[n_features]`.

    Examples:
        >>> env = pb.envs.Labelled([[1, 0.2], [1, -0.7], [1, 1.5]], ["dog", "cat", "dog"])
        >>> env.arm_names, env.max_steps
        (['cat', 'dog'], 3)
    """

    def __init__(
        self,
        x: ArrayLike,
        labels: ArrayLike,
        *,
        arm_names: Sequence[str] | None = None,
        feature_names: Sequence[str] | None = None,
    ) -> None:
        self.x = validate.numbers("x", x, 2)
        self.max_steps = validate.whole("the number of rows", len(self.x))
        self.n_features = self.x.shape[1]
        given = np.asarray(labels)
        if given.shape != (len(self.x),):
            raise ValueError(f"x has {len(self.x)} rows, but labels has shape {given.shape}")
        if given.dtype.kind in "OUS":
            numbered, arm_names = _number_names(given.tolist(), arm_names)
            given = np.array(numbered)
        count = len(arm_names) if arm_names else int(validate.numbers("labels", given, 1).max()) + 1
        self.n_arms = validate.whole("the number of labels", count, high=MAX_ARMS)
        self.labels = validate.arms("the label", given, self.n_arms)
        if not arm_names and len(unused := np.setdiff1d(np.arange(count), self.labels)):
            raise ValueError(
                f"no row has label {unused[0]}; number labels from 0 without gaps, pass them as "
                "text, or give arm_names"
            )
        self.arm_names = validate.names("arm_names", arm_names, self.n_arms, "")
        self.feature_names = validate.names("feature_names", feature_names, self.n_features, "x")

    def _rewards(self, row: Array) -> Array:
        return (jnp.arange(self.n_arms) == jnp.asarray(self.labels, int)[row]).astype(float)


def _number_names(labels: list[str], order: Sequence[str] | None) -> tuple[list[int], list[str]]:
    for row, label in enumerate(labels):
        if not isinstance(label, str):
            raise ValueError(f"labels must be all names or all numbers, but row {row} is {label!r}")
    names = list(order or sorted(set(labels)))
    if unknown := sorted(set(labels) - set(names)):
        raise ValueError(f"arm_names lacks the labels {validate.listing(unknown)}")
    number = {name: arm for arm, name in enumerate(names)}
    return [number[label] for label in labels], names
