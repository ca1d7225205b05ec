"""A policy or an environment as data: each method checked, and traced to a program."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pp_bandits.core import validate
from pp_bandits.core.conformance import choice_of, has_shape, is_choice, same_structure
from pp_bandits.core.contracts import Environment, Policy, State
from pp_bandits.core.errors import explained
from pp_bandits.core.records import Choice, Context, Problem, Round, blank_rows
from pp_bandits.decide.bayes import BayesState, bayes_states
from pp_bandits.internals.programs import Program, afresh, traced
from pp_bandits.internals.reading import keeps_first_argument
from pp_bandits.kernels.random import key_shape
from pp_bandits.model.rows import Rows
from pp_bandits.model.sites import stored_name
from pp_bandits.model.target import Target

Inspect = Callable[[State, Array], object]
"""Reads something of a policy's state, given a key."""


class _Change(NamedTuple):
    """A method that returns the next state, and examples of its arguments after the state."""

    method: Callable[..., State]
    arguments: tuple[object, ...]


class _States:
    """Traces methods between flat states, whose types are those that a loop would settle on."""

    def __init__(
        self, name: str, init: Callable[[Array], State], changes: dict[str, _Change]
    ) -> None:
        self.name = name

        def start(key: Array) -> list[Array]:
            self.first = init(key)
            leaves, self.layout = jax.tree.flatten(self.first)
            leaves = [jnp.asarray(leaf) for leaf in leaves]
            if any(leaf.weak_type for leaf in leaves):
                for method, change in changes.items():
                    leaves = self._promoted_by(method, change, leaves)
            self.types = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
            return self.flat(leaves)

        with explained(f"{name}.init"):
            self.init = traced(start, key_shape())

    def _promoted_by(self, method: str, change: _Change, leaves: list[Array]) -> list[Array]:
        """A state that starts as a plain 0 takes the type of what is added to it."""
        state = jax.tree.unflatten(self.layout, leaves)
        with explained(f"{self.name}.{method}"):
            after = jax.eval_shape(lambda *args: change.method(*args), state, *change.arguments)
        same_structure(f"{self.name}.{method}", state, after)
        return list(map(_promoted, leaves, jax.tree.leaves(after)))

    def flat(self, state: State) -> list[Array]:
        pairs = zip(map(jnp.asarray, jax.tree.leaves(state)), self.types, strict=True)
        return [leaf.astype(kind.dtype) if leaf.weak_type else leaf for leaf, kind in pairs]

    def checked(self, method: str, before: State, after: State) -> list[Array]:
        same_structure(f"{self.name}.{method}", before, after)
        return self.flat(after)

    def trace(self, method: str, function: Callable[..., object], *arguments: object) -> Program:
        def on_leaves(leaves: list[Array], *others: object) -> object:
            return function(jax.tree.unflatten(self.layout, leaves), *others)

        with explained(f"{self.name}.{method}"):
            return traced(on_leaves, self.types, *arguments)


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
    recommend: Program | None

    @property
    def is_trial(self) -> bool:
        return self.winner.results is not None


def _audited(state: State) -> list[BayesState]:
    return [each for each in bayes_states(state) if each.target.needs_audit]


def _fitted_rows(state: State) -> list[FittedRows]:
    return [FittedRows(each.rows, each.probe.theta) for each in _audited(state) if each.probe]


@afresh()
def traced_policy(
    policy: Policy,
    problem: Problem,
    *,
    masked: bool,
    delayed: bool,
    inspect: Inspect | None,
    recommends: bool,
) -> tuple[TracedPolicy, list[Target]]:
    """The policy as it is now, and the targets that its `fitted_rows` are about."""
    name = type(policy).__name__
    row = blank_rows(problem.n_features)
    key = key_shape()
    changes = {"update": _Change(policy.update, (row,)), "refit": _Change(policy.refit, (key,))}
    states = _States(name, lambda key: policy.init(problem, key), changes)

    def choose(state: State, context: Context, key: Array) -> Choice:
        choice = choice_of(policy, state, context, key)
        is_choice(f"{name}.choose", choice, problem.n_arms)
        probs = None if choice.probs is None else jnp.asarray(choice.probs, float)
        return Choice(arm=jnp.asarray(choice.arm, jnp.int32), probs=probs)

    def recommend(state: State, context: Context, key: Array) -> Array | None:
        if (arm := policy.recommend(state, context, key)) is None:
            return None
        is_choice(f"{name}.recommend", Choice(arm=arm), problem.n_arms)
        return jnp.asarray(arm, jnp.int32)

    def health(state: State) -> dict[str, Array]:
        counts = policy.health(state)
        for kind, count in counts.items():
            has_shape(f"{name}.health's {kind!r}", count, ())
        return {kind: jnp.asarray(count) for kind, count in counts.items()}

    def quantities(state: State) -> dict[str, Array]:
        values = {kind: jnp.asarray(each, float) for kind, each in policy.quantities(state).items()}
        for kind, each in values.items():
            has_shape(f"{name}.quantities' {kind!r}", each, (problem.n_arms,) if each.ndim else ())
        return values

    def changing(method: str) -> Program:
        def next_state(state: State, argument: object) -> list[Array]:
            return states.checked(method, state, changes[method].method(state, argument))

        return states.trace(method, next_state, *changes[method].arguments)

    shown = _blank_context(problem, policy.sees_means, delayed)
    with_mask = replace(shown, available=np.ones(problem.n_arms, bool))
    fresh = replace(with_mask if masked else shown, pending=None)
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
        recommend=states.trace("recommend", recommend, fresh, key) if recommends else None,
        fitted_rows=states.trace("init", _fitted_rows),
        masked=states.trace("choose", choose, with_mask, key) if masked else None,
    )
    return data, [each.target for each in _audited(states.first)]


def _blank_context(problem: Problem, sees_means: bool, delayed: bool) -> Context:
    """With the shapes and types of what the policy will be shown."""
    dtype = jax.dtypes.canonicalize_dtype(float)
    pending = np.int32(0) if delayed else None
    if sees_means:
        return Context(x=np.zeros(problem.n_arms, dtype), pending=pending)
    n_of_arms = problem.n_arm_features
    x = np.zeros(problem.n_features - n_of_arms, dtype)
    arm_x = np.zeros((problem.n_arms, n_of_arms), dtype) if n_of_arms else None
    return Context(x=x, arm_x=arm_x, pending=pending)


def require_work_to_put_off(name: str, policy: TracedPolicy, refit_every: int) -> None:
    """Refuse a `refit_every` that looks like learning in batches, and would change nothing."""
    if refit_every == 1 or keeps_first_argument(policy.update):
        return
    if keeps_first_argument(policy.refit):
        raise ValueError(
            f"{name}.refit_every is {refit_every:,}, which would change nothing: this policy "
            "learns in `update`, and its `refit` does nothing. Leave it at 1; or, to learn in "
            "batches, wrap it in pb.policies.Batched"
        )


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
    name = type(env).__name__
    arguments = (np.int32(0), key_shape())

    def step(state: State, t: Array, key: Array) -> tuple[State, Round]:
        result = env.step(state, t, key)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Round)):
            raise ValueError(f"{name}.step must return (state, pb.Round(...))")
        after, now = result
        sizes = {"x": env.n_features, "rewards": env.n_arms, "means": env.n_arms}
        for part, size in sizes.items():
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
        now = replace(
            now,
            x=jnp.asarray(now.x, float),
            rewards=jnp.asarray(now.rewards, float),
            means=jnp.asarray(now.means, float),
        )
        return after, jax.tree.map(jnp.asarray, now)

    states = _States(name, env.init, {"step": _Change(lambda *args: step(*args)[0], arguments)})

    def advance(state: State, t: Array, key: Array) -> tuple[State, Round]:
        after, now = step(state, t, key)
        return states.checked("step", state, after), now

    def truth(state: State) -> dict[str, Array]:
        sites = env.true_parameters(state).items()
        return {f"true_{stored_name(site)}": jnp.asarray(value, float) for site, value in sites}

    return TracedEnvironment(
        init=states.init,
        step=states.trace("step", advance, *arguments),
        truth=states.trace("true_parameters", truth),
    )


def prepare_environment(env: Environment, steps: int) -> tuple[TracedEnvironment, Problem]:
    """The environment as it is at this moment, as data, and the problem that it sets."""
    validate.instance("the environment", env, Environment)
    name = type(env).__name__
    n_arms = validate.whole(f"{name}.n_arms", getattr(env, "n_arms", None))
    n_shared = validate.whole(f"{name}.n_features", env.n_features, low=0)
    data = traced_environment(env)
    n_of_arms = 0 if data.round.arm_x is None else data.round.arm_x.shape[1]
    arm_names = validate.names(f"{name}.arm_names", env.arm_names, n_arms, "")
    validate.row_names(f"{name}.feature_names", env.feature_names, n_shared, n_of_arms)
    if env.max_steps is not None and steps > env.max_steps:
        raise ValueError(f"steps is {steps:,}, but the environment has {env.max_steps:,} rows")
    problem = Problem(
        n_arms=n_arms,
        n_features=n_shared + n_of_arms,
        capacity=steps,
        n_arm_features=n_of_arms,
        arm_names=tuple(arm_names),
    )
    return data, problem
