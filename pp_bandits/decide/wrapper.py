"""A policy round another, which forwards whatever it does not change."""

from typing import Any, ClassVar

from jax import Array

from pp_bandits.core import validate
from pp_bandits.core.conformance import choice_of
from pp_bandits.core.contracts import Policy, State
from pp_bandits.core.overrides import overrides, reset_shortcuts
from pp_bandits.core.records import Choice, Context, Observation, Problem
from pp_bandits.decide.bayes import Bayes
from pp_bandits.inference.chains import ChainMethod


class _Forwarded:
    """A setting that is the wrapped policy's, until the wrapper or its class is given its own."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, wrapper: "Wrapper | None", owner: type) -> Any:
        return getattr(Policy if wrapper is None else wrapper.policy, self.name)


class Wrapper(Policy):
    """A base class for changing one thing about another policy.

    Subclass it, and override only what differs. Every other method is forwarded to `self.policy`,
    whose state is also the wrapper's. An agent gives the posterior of a wrapped `pb.Bayes`, unless
    `update` is overridden.

    Args:
        policy: The policy to wrap.
    """

    refit_every = _Forwarded()
    learns = _Forwarded()
    sees_means = _Forwarded()
    passes_rows_on: ClassVar[bool] = False
    """True if an `update` of its own still gives `policy` every row as it came."""

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        reset_shortcuts(cls, Wrapper, passes_rows_on=("update",))

    def __init__(self, policy: Policy) -> None:
        validate.instance("policy", policy, Policy)
        self.policy = policy

    def init(self, problem: Problem, key: Array) -> State:
        return self.policy.init(problem, key)

    def choose_in(self, state: State, context: Context, key: Array) -> Choice:
        return choice_of(self.policy, state, context, key)

    def update(self, state: State, observation: Observation) -> State:
        return self.policy.update(state, observation)

    def refit(self, state: State, key: Array) -> State:
        return self.policy.refit(state, key)

    def accepts(self, state: State, reward: Array) -> Array:
        return self.policy.accepts(state, reward)

    def health(self, state: State) -> dict[str, Array]:
        return self.policy.health(state)

    def quantities(self, state: State) -> dict[str, Array]:
        return self.policy.quantities(state)

    def path(self, problem: Problem) -> str:
        return self.policy.path(problem)

    def lanes(self, problem: Problem) -> int:
        return self.policy.lanes(problem)

    def final_health(self, state: State, key: Array) -> dict[str, Array]:
        return self.policy.final_health(state, key)

    def winner(self, state: State) -> Array | None:
        return self.policy.winner(state)

    def outcome(self, state: State) -> dict[str, Array]:
        return self.policy.outcome(state)


def needs_only_last_refit(policy: Policy, problem: Problem) -> bool:
    """Whether, of the refits due within a batch of rows, the others would leave no trace."""
    while isinstance(policy, Wrapper) and not overrides(policy, Wrapper, "refit"):
        policy = policy.policy
    if not isinstance(policy, Bayes) or overrides(policy, Bayes, "refit"):
        return False
    method = policy.inference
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
