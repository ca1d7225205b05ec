"""A policy round another, which forwards whatever it does not change."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
from jax import Array

from pp_bandits.core import validate
from pp_bandits.core.conformance import choice_of
from pp_bandits.core.contracts import Policy, State
from pp_bandits.core.overrides import overrides, reset_shortcuts
from pp_bandits.core.records import Choice, Context, Observation, Problem
from pp_bandits.decide.bayes import Bayes
from pp_bandits.inference.chains import ChainMethod
from pp_bandits.kernels.random import fork

_OWN_STREAM = 2**30
"""Far from any stream that the wrapped policy takes from the same key."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class WrapperState:
    inner: State
    own: State


class _Forwarded:
    """A setting that is the wrapped policy's, until the wrapper or its class is given its own."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, wrapper: "Wrapper | None", owner: type) -> Any:
        return getattr(Policy if wrapper is None else wrapper.policy, self.name)


class Wrapper(Policy):
    """A base class for changing one thing about another policy.

    Subclass it, and override only what differs. Every other method is forwarded to `self.policy`,
    whose state is also the wrapper's. If it writes `init_own`, its state is instead a dataclass
    with the fields `inner`, for `self.policy`, and `own`.

    Args:
        policy: The policy to wrap.

    Attributes:
        passes_rows_on: Set it on a class whose own `update` still gives `policy` every row as it
            came. An agent and `pb.assess` can then read the posterior of a wrapped `pb.Bayes`.

    Examples:
        This wrapper records the last reward.

        >>> from dataclasses import replace
        >>> class Remembering(pb.policies.Wrapper):
        ...     def init_own(self, problem, key):
        ...         return jnp.zeros(())
        ...
        ...     def update(self, state, observation):
        ...         return replace(super().update(state, observation), own=observation.reward)
        ...
        ...     def quantities(self, state):
        ...         return {"last": state.own}
        >>> policies = {"mine": Remembering(pb.policies.Fixed(1))}
        >>> runs = pb.simulate(pb.envs.Bernoulli([0, 1]), policies, steps=3, seeds=1)
        >>> runs["last"].values.ravel().tolist()
        [0.0, 1.0, 1.0]
    """

    refit_every = _Forwarded()
    learns = _Forwarded()
    sees_means = _Forwarded()
    lower_is_better = _Forwarded()
    passes_rows_on: ClassVar[bool] = False

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        reset_shortcuts(cls, Wrapper, passes_rows_on=("update",))

    def __init__(self, policy: Policy) -> None:
        validate.instance("policy", policy, Policy)
        self.policy = policy

    def init_own(self, problem: Problem, key: Array) -> State:
        """Return the wrapper's own starting state, if it keeps one.

        Args:
            problem: The problem's sizes.
            key: A JAX random key.
        """
        return None

    def init(self, problem: Problem, key: Array) -> State:
        inner = self.policy.init(problem, key)
        if not self._has_own_state:
            return inner
        return WrapperState(inner=inner, own=self.init_own(problem, fork(key, _OWN_STREAM)))

    def choose_in(self, state: State, context: Context, key: Array) -> Choice:
        return choice_of(self.policy, self._inner(state), context, key)

    def update(self, state: State, observation: Observation) -> State:
        return self._with_inner(state, self.policy.update(self._inner(state), observation))

    def refit(self, state: State, key: Array) -> State:
        return self._with_inner(state, self.policy.refit(self._inner(state), key))

    def recommend(self, state: State, context: Context, key: Array) -> Array | None:
        return self.policy.recommend(self._inner(state), context, key)

    def accepts(self, state: State, reward: Array) -> Array:
        return self.policy.accepts(self._inner(state), reward)

    def health(self, state: State) -> dict[str, Array]:
        return self.policy.health(self._inner(state))

    def quantities(self, state: State) -> dict[str, Array]:
        return self.policy.quantities(self._inner(state))

    def path(self, problem: Problem) -> str:
        return self.policy.path(problem)

    def lanes(self, problem: Problem) -> int:
        return self.policy.lanes(problem)

    def final_health(self, state: State, key: Array) -> dict[str, Array]:
        return self.policy.final_health(self._inner(state), key)

    def winner(self, state: State) -> Array | None:
        return self.policy.winner(self._inner(state))

    def outcome(self, state: State) -> dict[str, Array]:
        return self.policy.outcome(self._inner(state))

    @property
    def _has_own_state(self) -> bool:
        return overrides(self, Wrapper, "init_own")

    def _inner(self, state: State) -> State:
        return state.inner if self._has_own_state else state

    def _with_inner(self, state: State, inner: State) -> State:
        return replace(state, inner=inner) if self._has_own_state else inner


def layers(policy: Policy) -> Iterator[Policy]:
    """The policy, the one that it wraps, and so on inwards."""
    yield policy
    if isinstance(policy, Wrapper):
        yield from layers(policy.policy)


def needs_only_last_refit(policy: Policy, problem: Problem) -> bool:
    """Whether, of the refits due within a batch of rows, the others would leave no trace."""
    *wrappers, core = layers(policy)
    if any(overrides(wrapper, Wrapper, "refit") for wrapper in wrappers):
        return False
    if not isinstance(core, Bayes) or overrides(core, Bayes, "refit"):
        return False
    method = core.inference
    if not isinstance(method, ChainMethod) or overrides(method, ChainMethod, "extend"):
        return False
    return method.starts_anew(problem.draws)


def bayes_within(policy: Policy) -> Bayes | None:
    """The Bayesian policy that sees just the rows that `policy` does, if there is one."""
    while isinstance(policy, Wrapper):
        if overrides(policy, Wrapper, "update") and not policy.passes_rows_on:
            return None
        policy = policy.policy
    return policy if isinstance(policy, Bayes) else None
