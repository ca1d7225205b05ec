"""The contract of an inference method."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from pp_bandits.core.contracts import State
from pp_bandits.core.errors import explained
from pp_bandits.core.programs import trace_epoch
from pp_bandits.core.records import Observation
from pp_bandits.core.settings import is_data
from pp_bandits.kernels import select
from pp_bandits.kernels.random import fork
from pp_bandits.model.rows import Rows, is_untouched, vouched_for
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
    forgets: ClassVar[bool] = False
    """True if `refit` can start afresh from any rows, and honours `rows.weight`."""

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
        values = self._draw_values(target, state, x, fork(key, 0))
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

    def _closing_health(
        self, target: Target, state: State, rows: Rows, key: Array
    ) -> dict[str, Array]:
        """Counts from checks too dear to make more than once, when a run ends."""
        return {}

    def _draw_values(self, target: Target, state: State, x: Array, key: Array) -> Array:
        """Each arm's value in one draw."""
        return target.values(self.draw(target, state, key), x)

    def _draw_best_among(
        self, arms: Array, target: Target, state: State, x: Array, key: Array
    ) -> Array:
        values = self._draw_values(target, state, x, fork(key, 0))
        return select.any_best(values, fork(key, 1), arms)

    def _curves(self, target: Target, state: State, x: Array) -> Any:
        """Each arm's posterior, for `kernels.best`, where arms are known to be independent."""
        return None

    def _distinct_draws(self) -> float:
        """How many different draws a state can give."""
        return math.inf

    def _refit_fading(
        self, target: Target, state: State, rows: Rows, discount: Array, kept: Array
    ) -> State | None:
        """A refit under a discount that need not visit all the rows, if the method has one."""
        return None

    def _forgetting(self, discount: Any, kept: Any, room: int) -> "Inference | None":
        """A method that forgets faster than by refitting on weighted rows, if there is one."""
        return None

    def draws(self, target: Target, state: State, key: Array, n: int) -> Array:
        """`n` draws, `[n, size]`."""
        return jax.vmap(lambda i: self.draw(target, state, fork(key, i)))(jnp.arange(n))


def traced_once(refit: Callable[..., State]) -> Any:
    """Trace a built-in's `refit` once for all the rules, wrappers and runners that call it."""

    @functools.partial(jax.jit, static_argnums=5)
    def shared(
        method: Any, target: Target, state: State, rows: Rows, key: Array, mark: bool
    ) -> State:
        return refit(method, target, state, vouched_for(rows, mark), key)

    @functools.wraps(refit)
    def call(self: Any, target: Target, state: State, rows: Rows, key: Array) -> State:
        if not is_data(self):
            return refit(self, target, state, rows, key)
        with trace_epoch(None):
            return shared(self, target, state, rows, key, is_untouched(rows))

    return call


def checked_start(method: Inference, target: Target, key: Array) -> State:
    """`method.init`, once it is known that the method's draws have the model's size."""
    name = type(method).__name__
    with explained(f"{name}.init"):
        state = method.init(target, key)
    if not is_data(method):
        with explained(f"{name}.draw"):
            theta = jax.eval_shape(
                lambda: method.draw(target, jax.tree.map(jnp.asarray, state), key)
            )
        if getattr(theta, "shape", None) != (target.size,):
            raise ValueError(f"{name}.draw must return a flat array of length target.size")
    return state
