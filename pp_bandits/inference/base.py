"""The contract of an inference method."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from pp_bandits.core.contracts import Observation, State
from pp_bandits.kernels import select
from pp_bandits.kernels.random import fork
from pp_bandits.model.rows import Rows
from pp_bandits.model.target import Target


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Sample:
    """Draws `theta: [chain, draw, size]`, statistics `[chain, draw]`, and counts of trouble."""

    theta: Array
    stats: dict[str, Array] = field(default_factory=dict)
    health: dict[str, Array] = field(default_factory=dict)


class Inference(ABC):
    """A way from a model and rows to a posterior. Only `init`, `refit` and `draw` are required."""

    needs_rows: ClassVar[bool] = True
    """False if `update` keeps all that `refit` needs; `rows` then holds only its count."""

    @abstractmethod
    def init(self, target: Target, key: Array) -> State:
        """A state of the right shapes. It is refitted, on no rows, before any draw."""

    @abstractmethod
    def refit(self, target: Target, state: State, rows: Rows, key: Array) -> State:
        """The posterior given all `rows`. If the fit fails, keep the last one and count it."""

    @abstractmethod
    def draw(self, target: Target, state: State, key: Array) -> Array:
        """One `theta` from the posterior."""

    def specialise(self, target: Target) -> "Inference":
        """The method to run on this model. Raises ValueError if there is none."""
        return self

    def unsuitable(self, target: Target) -> str | None:
        """Why this method misleads on this model, if it does. A policy refuses; `fit` warns."""
        return None

    def lanes(self, target: Target) -> int:
        """The most runs that a CPU core should advance in lockstep. All wait for the slowest."""
        return 16

    def path(self, target: Target) -> str:
        """The name of the computation used, for the record."""
        return type(self).__name__

    def update(self, target: Target, state: State, observation: Observation) -> State:
        """Take note of one row, cheaply."""
        return state

    def health(self, state: State) -> dict[str, Array]:
        """Counts of things gone wrong, by name."""
        return {}

    def draw_best(self, target: Target, state: State, x: Array, key: Array) -> Array:
        """The best arm in one draw."""
        values = target.values(self.draw(target, state, fork(key, 0)), x)
        return select.any_best(values, fork(key, 1))

    def moments(self, target: Target, state: State, x: Array, key: Array) -> tuple[Array, Array]:
        """The mean and sd of each arm's value; by default from 128 draws."""
        thetas = self.draws(target, state, key, 128)
        values = jax.vmap(target.values, (0, None))(thetas, x)
        return values.mean(0), values.std(0)

    def sample(
        self, target: Target, state: State, rows: Rows, key: Array, *, chains: int, draws: int
    ) -> Sample:
        """A careful fit for `pb.fit`. `state` is fresh, but for `update` with each row."""
        state = self.refit(target, state, rows, fork(key, 0))
        theta = self.draws(target, state, fork(key, 1), chains * draws)
        return Sample(theta=theta.reshape(chains, draws, -1), health=self.health(state))

    def draws(self, target: Target, state: State, key: Array, n: int) -> Array:
        """`n` draws, `[n, size]`."""
        return jax.vmap(lambda i: self.draw(target, state, fork(key, i)))(jnp.arange(n))
