"""A table that gives every arm's reward in each row, as a bandit problem."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from pp_bandits.core import validate
from pp_bandits.core.contracts import Environment, State
from pp_bandits.core.records import Round
from pp_bandits.io.tables.encoding import Encoding


class RewardTable(Environment):
    """Each run meets the rows in its own order. Regret is against each row's own best reward."""

    def __init__(
        self,
        x: ArrayLike,
        rewards: ArrayLike,
        arm_names: Sequence[str],
        encoding: Encoding,
    ) -> None:
        self.x, self.rewards = validate.numbers("x", x, 2), validate.numbers("rewards", rewards, 2)
        self.max_steps, self.n_arms = self.rewards.shape
        self.n_features = self.x.shape[1]
        self.arm_names, self.feature_names, self._encoding = arm_names, encoding.names, encoding

    def init(self, key: Array) -> Array:
        return jax.random.permutation(key, len(self.x)).astype(jnp.int32)

    def step(self, state: Array, t: Array, key: Array) -> tuple[State, Round]:
        x, rewards = (jnp.asarray(table, float)[state[t]] for table in (self.x, self.rewards))
        return state, Round(x=x, rewards=rewards, means=rewards, info={"row": state[t]})
