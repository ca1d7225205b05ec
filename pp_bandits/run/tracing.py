"""A policy or an environment as data: each method checked, and traced to a program."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pp_bandits.core.conformance import choice_of, has_shape, is_choice, same_structure
from pp_bandits.core.contracts import Environment, Policy, State
from pp_bandits.core.errors import explained
from pp_bandits.core.programs import Program, afresh, traced
from pp_bandits.core.records import Choice, Context, Problem, Round, blank_rows
from pp_bandits.decide.bayes import BayesState, bayes_states
from pp_bandits.kernels.random import key_shape
from pp_bandits.model.rows import Rows
from pp_bandits.model.sites import stored_name
from pp_bandits.model.target import Target

Inspect = Callable[[State, Array], Any]
"""Reads something of a policy's state, given a key."""


class _States:
    """Traces methods between flat states, whose types are those that a loop would settle on."""

    def __init__(self, name: str, init: Callable[[Array], State], changes: dict[str, Any]) -> None:
        self.name, self.types = name, list[Any]()
        self.layout: Any = None

        def start(key: Array) -> list[Any]:
            self.first = init(key)
            leaves, self.layout = jax.tree.flatten(self.first)
            leaves = [jnp.asarray(leaf) for leaf in leaves]
            if any(leaf.weak_type for leaf in leaves):
                # A state that starts as a plain 0 takes the type of what is added to it.
                for method, (change, *arguments) in changes.items():
                    state = self.layout.unflatten(leaves)
                    with explained(f"{name}.{method}"):
                        after = jax.eval_shape(lambda *a, f=change: f(*a), state, *arguments)
                    same_structure(f"{name}.{method}", state, after)
                    leaves = list(map(_promoted, leaves, jax.tree.leaves(after)))
            self.types = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
            return self.flat(leaves)

        with explained(f"{name}.init"):
            self.init = traced(start, key_shape())

    def flat(self, state: State) -> list[Any]:
        pairs = zip(map(jnp.asarray, jax.tree.leaves(state)), self.types, strict=True)
        return [leaf.astype(kind.dtype) if leaf.weak_type else leaf for leaf, kind in pairs]

    def checked(self, method: str, before: State, after: State) -> list[Any]:
        same_structure(f"{self.name}.{method}", before, after)
        return self.flat(after)

    def trace(self, method: str, function: Callable[..., Any], *arguments: Any) -> Program:
        unflatten = self.layout.unflatten
        with explained(f"{self.name}.{method}"):
            return traced(lambda s, *rest: function(unflatten(s), *rest), self.types, *arguments)


def _promoted(old: Array, new: Array) -> Array:
    return old if old.dtype == new.dtype else old.astype(jnp.result_type(old, new.dtype))


class FittedRows(NamedTuple):
    """What the audit of a user's model needs of a run: its rows, and a `theta` fitted to them."""

    rows: Rows
    theta: Array


class TracedPolicy(NamedTuple):
    """The methods of `Policy`. `masked` is `choose` under a mask, and `inspect` a runner's own."""

    init: Program
    choose: Program
    masked: Program | None
    update: Program
    refit: Program
    accepts: Program
    health: Program
    final_health: Program
    quantities: Program
    winner: Program
    outcome: Program
    fitted_rows: Program
    inspect: Program | None

    @property
    def is_trial(self) -> bool:
        return self.winner.results is not None


def _audited(state: State) -> list[BayesState]:
    return [each for each in bayes_states(state) if each.target.needs_audit]


def _fitted_rows(state: State) -> list[FittedRows]:
    return [FittedRows(each.rows, each.probe.theta) for each in _audited(state) if each.probe]


@afresh()
def traced_policy(
    policy: Policy, problem: Problem, masked: bool, delayed: bool, inspect: Inspect | None
) -> tuple[TracedPolicy, list[Target]]:
    """The policy as it is now, and the targets that its `fitted_rows` are about."""
    name, row, key = type(policy).__name__, blank_rows(problem.n_features), key_shape()
    changes: dict[str, Any] = {"update": (policy.update, row), "refit": (policy.refit, key)}
    states = _States(name, lambda key: policy.init(problem, key), changes)

    def choose(state: State, context: Context, key: Array) -> Choice:
        choice = choice_of(policy, state, context, key)
        is_choice(f"{name}.choose", choice, problem.n_arms)
        probs = None if choice.probs is None else jnp.asarray(choice.probs, float)
        return Choice(arm=jnp.asarray(choice.arm, jnp.int32), probs=probs)

    def health(state: State) -> dict[str, Array]:
        counts = policy.health(state)
        for kind, count in counts.items():
            has_shape(f"{name}.health's {kind!r}", count, ())
        return {kind: jnp.asarray(count) for kind, count in counts.items()}

    def quantities(state: State) -> dict[str, Array]:
        found = {kind: jnp.asarray(each, float) for kind, each in policy.quantities(state).items()}
        for kind, each in found.items():
            has_shape(f"{name}.quantities' {kind!r}", each, (problem.n_arms,)[: each.ndim])
        return found

    def changing(method: str) -> Program:
        change, argument = changes[method]
        return states.trace(method, lambda s, a: states.checked(method, s, change(s, a)), argument)

    of_arms, zeros = problem.n_arm_features, np.zeros(problem.n_arms, row.x.dtype)
    shown = Context(x=row.x[of_arms:], arm_x=np.outer(zeros, row.x[:of_arms]) if of_arms else None)
    shown = Context(x=zeros) if policy.sees_means else shown
    shown = replace(shown, pending=np.int32(0) if delayed else None)
    with_mask = replace(shown, available=zeros == 0)
    data = TracedPolicy(
        init=states.init,
        choose=states.trace("choose", choose, shown, key),
        update=changing("update"),
        refit=changing("refit"),
        accepts=states.trace("accepts", policy.accepts, row.reward),
        health=states.trace("health", health),
        final_health=states.trace("final_health", policy.final_health, key),
        quantities=states.trace("quantities", quantities),
        winner=states.trace("winner", policy.winner),
        outcome=states.trace("outcome", policy.outcome),
        inspect=states.trace("posterior", inspect, key) if inspect else None,
        fitted_rows=states.trace("init", _fitted_rows),
        masked=states.trace("choose", choose, with_mask, key) if masked else None,
    )
    return data, [each.target for each in _audited(states.first)]


class TracedEnvironment(NamedTuple):
    init: Program
    step: Program
    truth: Program

    @property
    def round(self) -> Round:
        """The shapes and types of a round."""
        return self.step.results[1]


@afresh()
def traced_environment(env: Environment) -> TracedEnvironment:
    name, arguments = type(env).__name__, (np.int32(0), key_shape())

    def step(state: State, t: Array, key: Array) -> tuple[State, Round]:
        result = env.step(state, t, key)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Round)):
            raise ValueError(f"{name}.step must return (state, pb.Round(...))")
        now = result[1]
        for part, size in (("x", env.n_features), ("rewards", env.n_arms), ("means", env.n_arms)):
            has_shape(f"{name}.step's {part}", getattr(now, part), (size,))
        for part, value in now.info.items():
            has_shape(f"{name}.step's info {part!r}", value, getattr(value, "shape", ()))
        if now.available is not None:
            has_shape(f"{name}.step's available", now.available, (env.n_arms,))
            now = replace(now, available=jnp.asarray(now.available, bool))
        if now.arm_x is not None:
            what = f"{name}.step's arm_x, given n_arm_features = {env.n_arm_features},"
            has_shape(what, now.arm_x, (env.n_arms, env.n_arm_features))
            now = replace(now, arm_x=jnp.asarray(now.arm_x, float) if env.n_arm_features else None)
        return result[0], jax.tree.map(jnp.asarray, now)

    states = _States(name, env.init, {"step": (lambda *args: step(*args)[0], *arguments)})

    def advance(state: State, t: Array, key: Array) -> tuple[State, Round]:
        after, now = step(state, t, key)
        return states.checked("step", state, after), now

    def truth(state: State) -> dict[str, Array]:
        found = env.true_parameters(state).items()
        return {f"true_{stored_name(site)}": jnp.asarray(value, float) for site, value in found}

    programs = states.trace("step", advance, *arguments), states.trace("true_parameters", truth)
    return TracedEnvironment(states.init, *programs)
