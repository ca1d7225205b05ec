"""What environments and policies promise each other.

Implementations hold immutable settings. Their methods are pure JAX functions of one run's state,
which may be any pytree of arrays whose shapes never change. Runners add `jit`, `scan` and `vmap`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from pp_bandits.core.records import Choice, Context, Observation, Problem, Round

State = Any
"""A pytree of arrays, whose layout only the part that made it knows."""
Model = Callable[..., object]
"""A NumPyro function `model(x, arm, reward=None)` whose rows are observed at the site `reward`."""


class Environment(ABC):
    """The base class of environments: the source of each round's context and rewards.

    A subclass sets `n_arms` and writes `step`. It never sees the arm chosen, so with one seed all
    policies meet the same rounds. Its methods are pure JAX functions of one run.

    Attributes:
        n_arms: The number of arms.
        n_features: The length of a round's context `x`.
        n_arm_features: The length of each arm's row in a round's `arm_x`.
        max_steps: The most rounds that a run can have, or None for no limit.
        arm_names: A name for each arm, `[n_arms]`, or None to number them from 0.
        feature_names: A name for each feature, or None to number them.

    Examples:
        >>> class Coins(pb.Environment):
        ...     n_arms = 2
        ...
        ...     def step(self, state, t, key):
        ...         means = jnp.array([0.25, 0.75])
        ...         rewards = jax.random.bernoulli(key, means)
        ...         return state, pb.Round(x=jnp.zeros(0), rewards=rewards, means=means)
        >>> runs = pb.simulate(Coins(), {"first": pb.policies.Fixed(0)}, steps=100, seeds=8)
        >>> pb.metrics.regret(runs)["mean"].item()
        50.0
    """

    n_arms: int
    n_features: int = 0
    n_arm_features: int = 0
    max_steps: int | None = None
    arm_names: Sequence[str] | None = None
    feature_names: Sequence[str] | None = None

    def init(self, key: Array) -> State:
        """Return one run's starting state, which is None unless this is overridden.

        Args:
            key: A JAX random key, for whatever is drawn once a run.
        """
        return None

    @abstractmethod
    def step(self, state: State, t: Array, key: Array) -> tuple[State, Round]:
        """Make one round.

        Args:
            state: What `init` or the last `step` returned.
            t: The round's number from 0, as an integer scalar.
            key: A JAX random key for this round.

        Returns:
            The next state, with unchanged shapes, and the `pb.Round`.
        """

    def true_parameters(self, state: State) -> dict[str, Array]:
        """Return a run's true values of a model's sites, by name; by default, none.

        Runs record each as `true_<name>`, and `pb.assess` ranks them in the posterior.

        Args:
            state: What `init` returned.
        """
        return {}


class Policy(ABC):
    """The base class of policies: anything that chooses arms and may learn from their rewards.

    A subclass needs only `init` and `choose`, and `update` if it learns. The object holds settings.
    Whatever changes during a run belongs in the state, a pytree of arrays with fixed shapes. The
    methods are pure JAX functions of one run. For a policy with a model, use `pb.Bayes`.

    Attributes:
        refit_every: The number of updates between calls of `refit`.
        lower_is_better: True if it seeks the lowest mean, so that runs judge it by that.

    Examples:
        >>> class WinStayLoseShift(pb.Policy):
        ...     def init(self, problem, key):
        ...         return jnp.zeros((), int)
        ...
        ...     def choose(self, state, x, key):
        ...         return pb.Choice(arm=state)
        ...
        ...     def update(self, state, observation):
        ...         return jnp.where(observation.reward > 0, state, 1 - state)
        >>> env = pb.envs.Bernoulli([0.0, 1.0])
        >>> runs = pb.simulate(env, {"mine": WinStayLoseShift()}, steps=4, seeds=1)
        >>> runs["arm"].values.ravel().tolist()
        [0, 1, 1, 1]
    """

    refit_every: int = 1
    lower_is_better: bool = False
    learns: ClassVar[bool] = True
    """False if choices ignore the rewards seen, so that importance weighting can value them."""
    sees_means: ClassVar[bool] = False
    """True for a reference that `choose` shows the arms' true means in place of the context."""

    @abstractmethod
    def init(self, problem: Problem, key: Array) -> State:
        """Return one run's starting state.

        Args:
            problem: The numbers of arms and features, and the most observations to expect.
            key: A JAX random key.

        Raises:
            ValueError: If the policy does not suit the problem.
        """

    def choose(self, state: State, x: Array, key: Array) -> Choice:
        """Choose an arm.

        Args:
            state: The run's current state.
            x: The context, `[n_features]`.
            key: A JAX random key for this choice.
        """
        return self.choose_in(state, Context(x=x), key)

    def choose_in(self, state: State, context: Context, key: Array) -> Choice:
        """Choose an arm where the arms vary by round. Write this in place of `choose`.

        Args:
            state: The run's current state.
            context: The round's `x`, and its `available` and `arm_x`, which must be honoured.
            key: A JAX random key for this choice.
        """
        raise ValueError(f"{type(self).__name__} needs a method choose(state, x, key)")

    def update(self, state: State, observation: Observation) -> State:
        """Return the state after one outcome. Keep this cheap, and leave costly work to `refit`.

        Args:
            state: The run's current state.
            observation: One decision and its reward.
        """
        return state

    def refit(self, state: State, key: Array) -> State:
        """Return the state after any costly work on the outcomes so far.

        It is called before the first choice, after every `refit_every` updates, and when a run
        ends.

        Args:
            state: The run's current state.
            key: A JAX random key for this refit.
        """
        return state

    def recommend(self, state: State, context: Context, key: Array) -> Array | None:
        """Return the arm that it would keep for good; by default None, for its most pulled.

        Args:
            state: The run's state, just after a refit.
            context: A round's context, whose `available` must be honoured.
            key: A JAX random key.
        """
        return None

    def accepts(self, state: State, reward: Array) -> Array:
        """Return a mask of the rewards that the policy can learn from; by default the finite ones.

        Args:
            state: The run's current state.
            reward: Rewards of any shape, which is also the mask's.
        """
        return jnp.isfinite(reward)

    def health(self, state: State) -> dict[str, Array]:
        """Return diagnostic counts by name. Results record them, and any above 0 gives a warning.

        Args:
            state: The run's current state.
        """
        return {}

    def quantities(self, state: State) -> dict[str, Array]:
        """Return numbers to record at each choice, by name. Each is a scalar or `[n_arms]`.

        Args:
            state: The run's current state.
        """
        return {}

    def path(self, problem: Problem) -> str:
        """Return the name of the algorithm used, which results record as `path`.

        Args:
            problem: The problem's sizes.
        """
        return "none"

    def lanes(self, problem: Problem) -> int:
        """Return the most runs to vectorise together on one CPU core. It is a hint for speed.

        Args:
            problem: The problem's sizes.
        """
        return 1024

    def final_health(self, state: State, key: Array) -> dict[str, Array]:
        """Return counts from checks too dear for `health`, at a run's end or when rows double.

        Args:
            state: The run's state, just after a refit.
            key: A JAX random key.
        """
        return {}

    def winner(self, state: State) -> Array | None:
        """Return the arm that has won a trial and so ends it, or -1; None if this is no trial.

        Args:
            state: The run's current state.
        """
        return None

    def outcome(self, state: State) -> dict[str, Array]:
        """Return what else a trial's runs record at their end, by name: scalars, or `[n_arms]`.

        An `ending` of 2, for futility, or 3, for equivalence, stops a trial that has no winner.

        Args:
            state: The run's current state.
        """
        return {}
