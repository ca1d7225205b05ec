"""A method that leaves to another all that it does not override."""

from dataclasses import dataclass
from typing import Any

from jax import Array

from pp_bandits.core.contracts import State
from pp_bandits.inference.base import Inference
from pp_bandits.model.rows import Rows
from pp_bandits.model.target import Target


@dataclass(frozen=True, eq=False)
class Forwarding(Inference):
    inner: Inference

    def init(self, target: Target, key: Array) -> State:
        return self.inner.init(target, key)

    def refit(self, target: Target, state: State, rows: Rows, key: Array) -> State:
        return self.inner.refit(target, state, rows, key)

    def draw(self, target: Target, state: State, key: Array) -> Array:
        return self.inner.draw(target, state, key)

    def draw_best(self, target: Target, state: State, x: Array, key: Array) -> Array:
        return self.inner.draw_best(target, state, x, key)

    def moments(self, target: Target, state: State, x: Array, key: Array) -> tuple[Array, Array]:
        return self.inner.moments(target, state, x, key)

    def health(self, state: State) -> dict[str, Array]:
        return self.inner.health(state)

    def unsuitable(self, target: Target) -> str | None:
        return self.inner.unsuitable(target)

    def lanes(self, target: Target) -> int:
        return self.inner.lanes(target)

    def path(self, target: Target) -> str:
        return self.inner.path(target)

    def _draw_values(self, target: Target, state: State, x: Array, key: Array) -> Array:
        return self.inner._draw_values(target, state, x, key)

    def _marginals(self, target: Target, state: State, x: Array) -> Any:
        return self.inner._marginals(target, state, x)

    def _distinct_draws(self, state: State) -> float:
        return self.inner._distinct_draws(state)
