"""What environments, policies and rules promise each other.

Implementations hold immutable settings. Their methods are pure JAX functions of one run's state,
which may be any pytree of arrays whose shapes never change. Runners add `jit`, `scan` and `vmap`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

import jax.numpy as jnp
from jax import Array

from pp_bandits.core.records import Choice, Context, Observation, Problem, Round

State = Any
Model = Callable[..., Any]
"""A NumPyro function `model(x, arm, reward=None)` whose rows are observed at the site `reward`."""


class Environment(ABC):
    """A source of rounds. They never depend on the arms chosen, so policies meet the same ones."""

    n_arms: int
    n_features: int = 0
    n_arm_features: int = 0
    max_steps: int | None = None
    arm_names: Sequence[str] | None = None
    feature_names: Sequence[str] | None = None

    def init(self, key: Array) -> State:
        """One run's starting state."""
        return None

    @abstractmethod
    def step(self, state: State, t: Array, key: Array) -> tuple[State, Round]:
        """The next state, and round `t`, counted from 0."""


class Policy(ABC):
    """A way to choose arms.

    Only `init` and `choose` are required. Runners call `refit` before the first choice, after
    every `refit_every` updates, and when a run ends.
    """

    refit_every: int = 1
    learns: ClassVar[bool] = True
    """False if choices ignore the rewards seen, so that importance weighting can value them."""
    sees_means: ClassVar[bool] = False
    """True for a reference that `choose` shows the arms' true means in place of the context."""

    @abstractmethod
    def init(self, problem: Problem, key: Array) -> State:
        """One run's starting state. Raises ValueError if the policy does not suit the problem."""

    def choose(self, state: State, x: Array, key: Array) -> Choice:
        """The arm for context `x`."""
        return self.choose_in(state, Context(x=x), key)

    def choose_in(self, state: State, context: Context, key: Array) -> Choice:
        """Write this in place of `choose` to honour `context.available` and `context.arm_x`."""
        raise ValueError(f"{type(self).__name__} needs a method choose(state, x, key)")

    def update(self, state: State, observation: Observation) -> State:
        """Take note of an outcome. Keep this cheap, and leave dear work to `refit`."""
        return state

    def refit(self, state: State, key: Array) -> State:
        """Digest the outcomes noted so far."""
        return state

    def accepts(self, state: State, reward: Array) -> Array:
        """Which of these rewards the policy can learn from."""
        return jnp.isfinite(reward)

    def health(self, state: State) -> dict[str, Array]:
        """Counts of things gone wrong, by name. Runners record them, and warn of any above 0."""
        return {}

    def quantities(self, state: State) -> dict[str, Array]:
        """Numbers for runs to record at each choice, by name: scalars, or one for each arm."""
        return {}

    def path(self, problem: Problem) -> str:
        """The name of the computation used on this problem, for the record."""
        return "none"

    def lanes(self, problem: Problem) -> int:
        """The most runs that a CPU core should advance in lockstep."""
        return 1024

    def _closing_health(self, state: State, key: Array) -> dict[str, Array]:
        """Counts from checks too dear to make more than once, when a run ends."""
        return {}

    def _winner(self, state: State) -> Array | None:
        """For a trial: the arm that has won and so ended it, or -1."""
        return None

    def _for_problem(self, problem: Problem) -> "Policy":
        """A built-in with all settled that needs its actual numbers, before they are traced."""
        return self


class Belief(Protocol):
    """The posterior of every arm's value in one context, as a rule sees it.

    An arm that is not on offer has the value -inf in `mean` and in draws.
    """

    @property
    def n_arms(self) -> int:
        """The number of arms."""

    @property
    def t(self) -> Array:
        """The number of observations so far."""

    @property
    def mean(self) -> Array:
        """Each arm's posterior mean, `[n_arms]`."""

    @property
    def sd(self) -> Array:
        """Each arm's posterior standard deviation, `[n_arms]`."""

    @property
    def available(self) -> Array:
        """Which arms are on offer, `[n_arms]`."""

    @property
    def p_best(self) -> Array:
        """Each arm's chance of being the best on offer, `[n_arms]`."""

    def draw(self, key: Array) -> Array:
        """One joint draw of the values, `[n_arms]`."""

    def draw_best(self, key: Array) -> Array:
        """The best arm in one joint draw. Unlike `draw(key).argmax()`, it breaks ties fairly."""


class Rule(ABC):
    """A way to turn a posterior into an arm."""

    @abstractmethod
    def choose(self, belief: Belief, key: Array) -> Choice:
        """The arm to pull under this belief."""

    def _canonical(self, n_arms: int) -> "Rule":
        """The same rule in the form that it shares, with its compiled loop, with others."""
        return self
