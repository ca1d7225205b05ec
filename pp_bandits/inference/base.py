"""The contract of an inference method."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from pp_bandits.core.contracts import State
from pp_bandits.core.errors import explained
from pp_bandits.core.overrides import depth, reset_shortcuts
from pp_bandits.core.records import Observation
from pp_bandits.inference.posteriors import Posterior, chance_of_a_repeat
from pp_bandits.inference.weights import weigh
from pp_bandits.internals.reading import reads_argument
from pp_bandits.kernels.random import fork, key_shape, seed_key
from pp_bandits.model.rows import Rows
from pp_bandits.model.target import Target

CLOSING_DRAWS, COUNTING_DRAWS = 48, 1024


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Sample:
    """Posterior draws, as `Inference.sample` returns them to `pb.fit`.

    Args:
        theta: The unconstrained draws, `[chains, draws, size]`.
        stats: Statistics of each draw by name, each `[chains, draws]`.
        health: Diagnostic counts by name, each a scalar.
        formula: The `formula` of their posterior. It is dropped if `theta` changes.
    """

    theta: Array
    stats: dict[str, Array] = field(default_factory=dict)
    health: dict[str, Array] = field(default_factory=dict)
    formula: dict[str, Array] = field(default_factory=dict)


class Inference(ABC):
    """The base class of inference methods, which find a posterior from a model and its data.

    A subclass needs only `init`, `refit` and `draw`, and then works in `pb.Bayes` and `pb.fit`.
    They are pure JAX functions of a state, which is any pytree of arrays with fixed shapes. A
    class that writes `draw` loses an inherited `posterior`, one that writes `refit` loses `extend`,
    and either loses `sample`, so that no override is passed over.

    Examples:
        This method finds the mode by gradient ascent, and treats it as the whole posterior.

        >>> class Mode(pb.Inference):
        ...     def init(self, target, key):
        ...         return jnp.zeros(target.size)
        ...
        ...     def refit(self, target, state, rows, key):
        ...         def step(_, theta):
        ...             return theta + 0.1 * jax.grad(target.log_density)(theta, rows)
        ...
        ...         return jax.lax.fori_loop(0, 100, step, state)
        ...
        ...     def draw(self, target, state, key):
        ...         return state
        >>> policy = pb.Bayes(pb.models.BetaBernoulli(2), Mode(), pb.rules.Thompson())
        >>> agent = pb.Agent(policy, n_arms=2)
        >>> agent.update(None, arm=[0, 1], reward=[0, 1])
        >>> agent.choose().probs.tolist()
        [0.0, 1.0]
    """

    needs_rows: ClassVar[bool] = True
    """False if `update` keeps all that `refit` needs; `rows` then holds only its count."""
    forgets: ClassVar[bool] = False
    """True if `refit` can start afresh from any rows, and honours `rows.weight`."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        draws, fits = ("draw", "draws", "log_prob"), ("refit",)
        sources = {"posterior": draws, "extend": fits, "refits_afresh": (*fits, "extend")}
        reset_shortcuts(cls, Inference, **sources, sample=(*draws, *fits, "posterior"))

    @abstractmethod
    def init(self, target: Target, key: Array) -> State:
        """Return a state of the right shapes. It is refitted, on no rows, before any draw.

        Args:
            target: The model, as a density over `theta`.
            key: A JAX random key.
        """

    @abstractmethod
    def refit(self, target: Target, state: State, rows: Rows, key: Array) -> State:
        """Return the posterior's new state. If the fit fails, keep the last one and count it.

        Args:
            target: The model, as a density over `theta`.
            state: The last state, whose shapes must be kept.
            rows: The observations to fit, which may be any.
            key: A JAX random key.
        """

    @abstractmethod
    def draw(self, target: Target, state: State, key: Array) -> Array:
        """Return one `theta` from the posterior, `[size]`.

        Args:
            target: The model, as a density over `theta`.
            state: The posterior's state.
            key: A JAX random key.
        """

    def extend(self, target: Target, state: State, rows: Rows, first: Array, key: Array) -> State:
        """Return the state after more rows. A policy calls this; by default, it is a full `refit`.

        Args:
            target: The model, whose `discount` or `window` must be honoured.
            state: The last state, which stands for the rows before `first`.
            rows: All the observations so far.
            first: The position of the first new row, as an integer scalar.
            key: A JAX random key.
        """
        return self.refit(target, state, target.remembered(rows), key)

    def posterior(self, target: Target, state: State) -> Posterior:
        """Return the posterior as one of `pb.posteriors`; by default, one that calls `draw`.

        Args:
            target: The model.
            state: The posterior's state.
        """
        return Drawn(self, target, state)

    def candidates(self, target: Target) -> list["Inference"]:
        """Return the methods for `pb.fit` to try until one is healthy; by default, only this one.

        Args:
            target: The model.
        """
        return [self.specialise(target)]

    def refits_afresh(self, draws: int) -> bool:
        """Return whether a refit owes nothing to the last, so that a batch of rows needs only one.

        Args:
            draws: The `draws` of the `pb.Problem`.
        """
        return False

    def specialise(self, target: Target) -> "Inference":
        """Return the method to run on this model; by default, this one.

        Args:
            target: The model.

        Raises:
            ValueError: If the method cannot run on it.
        """
        return self

    def unsuitable(self, target: Target) -> str | None:
        """Return why this method would mislead, or None. A policy refuses, and `pb.fit` warns.

        Args:
            target: The model.
        """
        return None

    def lanes(self, target: Target) -> int:
        """Return the most runs to vectorise together on one CPU core. All wait for the slowest.

        Args:
            target: The model.
        """
        return 16

    def path(self, target: Target) -> str:
        """Return the name of the algorithm used, which results record as `path`.

        Args:
            target: The model.
        """
        return type(self).__name__

    def update(self, target: Target, state: State, observation: Observation) -> State:
        """Return the state after a cheap update from one row; by default, it is unchanged.

        Args:
            target: The model.
            state: The posterior's state.
            observation: The new row.
        """
        return state

    def health(self, state: State) -> dict[str, Array]:
        """Return diagnostic counts by name. Results record them, and any above 0 gives a warning.

        Args:
            state: The posterior's state.
        """
        return {}

    def final_health(
        self, target: Target, state: State, rows: Rows, key: Array
    ) -> dict[str, Array]:
        """Return counts from dearer checks; by default `poor_fits`, if the posterior has a density.

        Args:
            target: The model.
            state: The posterior's state, just after a refit.
            rows: The observations that it stands for.
            key: A JAX random key.
        """
        posterior = self.posterior(target, state)
        if posterior.log_prob is None or target.structure.convex:
            return {}
        thetas = posterior.draws(key, CLOSING_DRAWS)
        return {"poor_fits": weigh(target.structure, rows, thetas, posterior.log_prob)[1]}

    def quantities(self, state: State) -> dict[str, Array]:
        """Return numbers for runs to record at each choice, by name: scalars, or `[n_arms]`.

        Args:
            state: The posterior's state.
        """
        return {}

    def draw_best(self, target: Target, state: State, x: Array, key: Array) -> Array:
        """Return the best arm in one draw, as an integer scalar.

        Args:
            target: The model.
            state: The posterior's state.
            x: The context, `[n_features]`.
            key: A JAX random key.
        """
        return self.posterior(target, state).draw_best(target, x, key)

    def moments(self, target: Target, state: State, x: Array, key: Array) -> tuple[Array, Array]:
        """Return the mean and sd of each arm's value, both `[n_arms]`; by default the posterior's.

        Args:
            target: The model.
            state: The posterior's state.
            x: The context, `[n_features]`.
            key: A JAX random key.
        """
        return self.posterior(target, state).moments(target, x, key)

    def sample(
        self, target: Target, state: State, rows: Rows, key: Array, *, chains: int, draws: int
    ) -> Sample:
        """Return draws for `pb.fit`; by default, from one refit. Override it to fit more carefully.

        Args:
            target: The model.
            state: A state from `init`, after `update` with each row.
            rows: The observations to fit.
            key: A JAX random key.
            chains: The number of chains.
            draws: The number of draws in each chain.
        """
        state = self.refit(target, state, rows, fork(key, 0))
        return sample_of(self, target, state, rows, fork(key, 1), chains, draws)

    def draws(self, target: Target, state: State, key: Array, n: int) -> Array:
        """Return several draws of `theta`, `[n, size]`.

        Args:
            target: The model.
            state: The posterior's state.
            key: A JAX random key.
            n: The number of draws.
        """
        return jax.vmap(lambda i: self.draw(target, state, fork(key, i)))(jnp.arange(n))


class Drawn(Posterior):
    """The posterior of a method that only draws."""

    def __init__(self, method: Any, target: Target, state: State) -> None:
        self._method, self._given = method, (target, state)
        if depth(type(method), "log_prob") <= depth(type(method), "draw", "draws"):
            self.log_prob = lambda theta: method.log_prob(target, state, theta)

    def draw(self, key: Array) -> Array:
        with explained(f"{type(self._method).__name__}.draw"):
            theta = self._method.draw(*self._given, key)
        if getattr(theta, "shape", None) != (self._given[0].size,):
            name = type(self._method).__name__
            raise ValueError(f"{name}.draw must return a flat array of length target.size")
        return jnp.asarray(theta, float)

    def draws(self, key: Array, n: int) -> Array:
        jax.eval_shape(self.draw, key)
        return jnp.asarray(self._method.draws(*self._given, key, n), float)

    @property
    def most_draws(self) -> float:  # type: ignore[override]
        return math.inf if reads_argument(self.draw, key_shape()) else 1

    @property
    def effective_draws(self) -> Array:
        """Estimated from how often a draw repeats."""
        n = COUNTING_DRAWS
        repeats = chance_of_a_repeat(self.draws(seed_key(0), n), jnp.ones(n)) - n
        return n * (n - 1) / repeats


def sample_of(
    method: Inference, target: Target, state: State, rows: Rows, key: Array, chains: int, draws: int
) -> Sample:
    """Draws from a state that has been fitted, with their weights if it has a density."""
    posterior, stats, health = method.posterior(target, state), {}, dict(method.health(state))
    theta = posterior.draws(key, chains * draws)
    if posterior.log_prob:
        log_weight, health["poor_fits"] = weigh(target.structure, rows, theta, posterior.log_prob)
        stats["log_weight"] = log_weight.reshape(chains, draws)
    theta = theta.reshape(chains, draws, -1)
    formula = posterior.formula | {"first_draws": theta[:, 0]}
    return Sample(theta=theta, stats=stats, health=health, formula=formula)
