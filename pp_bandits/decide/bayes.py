"""The policy made of a model, an inference method and a rule."""

import functools
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pp_bandits.core import validate
from pp_bandits.core.conformance import is_choice, same_structure
from pp_bandits.core.contracts import Choice, Model, Observation, Policy, Problem, Rule, State
from pp_bandits.core.errors import explained
from pp_bandits.core.settings import Static
from pp_bandits.decide.rules import Scored, scored_numbers
from pp_bandits.inference.base import Inference
from pp_bandits.kernels.random import fork
from pp_bandits.model.rows import Rows
from pp_bandits.model.target import Target, target_for


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BayesState:
    target: Target
    rows: Rows
    posterior: State


@dataclass(frozen=True)
class Bayes(Policy):
    """Choose by `rule` from the posterior of `model`, refitted every `refit_every` updates."""

    model: Model
    inference: Inference
    rule: Rule
    _: KW_ONLY
    refit_every: int = 1

    def __post_init__(self) -> None:
        validate.instance("inference", self.inference, Inference)
        validate.instance("rule", self.rule, Rule)
        validate.whole("refit_every", self.refit_every)

    def path(self, problem: Problem) -> str:
        target = target_for(self.model, problem.n_arms, problem.n_features)
        return self.inference.specialise(target).path(target)

    def lanes(self, problem: Problem) -> int:
        target = target_for(self.model, problem.n_arms, problem.n_features)
        return self.inference.specialise(target).lanes(target)

    def init(self, problem: Problem, key: Array) -> BayesState:
        target = target_for(self.model, problem.n_arms, problem.n_features)
        method = self.inference.specialise(target)
        if reason := method.unsuitable(target):
            raise ValueError(reason)
        rows = target.empty_rows(problem.capacity if method.needs_rows else None)
        name = type(method).__name__
        with explained(f"{name}.init"):
            posterior = method.init(target, key)
        with explained(f"{name}.draw"):
            theta = jax.eval_shape(method.draw, target, posterior, key)
        if getattr(theta, "shape", None) != (target.size,):
            raise ValueError(f"{name}.draw must return a flat array of length target.size")
        return BayesState(target, rows, posterior)

    def choose(self, state: BayesState, x: Array, key: Array) -> Choice:
        belief = _Belief(self.inference.specialise(state.target), state, x, fork(key, 0))
        name = f"{type(self.rule).__name__}.choose"
        with explained(name):
            choice = self.rule.choose(belief, fork(key, 1))
        is_choice(name, choice, belief.n_arms)
        return choice

    def update(self, state: BayesState, observation: Observation) -> BayesState:
        target = state.target
        posterior = self.inference.specialise(target).update(target, state.posterior, observation)
        return BayesState(target, target.append(state.rows, observation), posterior)

    def refit(self, state: BayesState, key: Array) -> BayesState:
        method = self.inference.specialise(state.target)
        name = f"{type(method).__name__}.refit"
        with explained(name):
            posterior = _refit(Static(method), state.target, state.posterior, state.rows, key)
        same_structure(name, state.posterior, posterior)
        return replace(state, posterior=posterior)

    def accepts(self, state: BayesState, reward: Array) -> Array:
        return state.target.accepts(reward)

    def health(self, state: BayesState) -> dict[str, Array]:
        return self.inference.specialise(state.target).health(state.posterior)

    def _knobs(self) -> tuple[float, ...]:
        return scored_numbers(self.rule) if type(self) is Bayes else ()

    def _with_knobs(self, knobs: Any) -> Policy:
        return replace(self, rule=Scored(*knobs)) if len(knobs) else self


@jax.jit
def _refit(method: Static, target: Target, posterior: State, rows: Rows, key: Array) -> State:
    """Jitted apart, so that policies that differ only in their rule trace the fit once."""
    return method.value.refit(target, posterior, rows, key)


class _Belief:
    """Computes only what the rule asks for."""

    def __init__(self, method: Inference, state: BayesState, x: Array, key: Array) -> None:
        self._method, self._x, self._key = method, x, key
        self._target, self._posterior = state.target, state.posterior
        self.n_arms, self.t = state.target.n_arms, state.rows.count

    @functools.cached_property
    def _moments(self) -> tuple[Array, Array]:
        return self._method.moments(self._target, self._posterior, self._x, self._key)

    @property
    def mean(self) -> Array:
        return self._moments[0]

    @property
    def sd(self) -> Array:
        return self._moments[1]

    def draw(self, key: Array) -> Array:
        return self._target.values(self._method.draw(self._target, self._posterior, key), self._x)

    def draw_best(self, key: Array) -> Array:
        best = self._method.draw_best(self._target, self._posterior, self._x, key)
        return best.astype(jnp.int32)
