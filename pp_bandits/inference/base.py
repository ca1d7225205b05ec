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
    """Posterior draws, as `Inference.sample` returns them to `pb.fit`.

    Args:
        theta: The unconstrained draws, `[chains, draws, size]`.
        stats: Statistics of each draw by name, each `[chains, draws]`.
        health: Diagnostic counts by name, each a scalar.
    """

    theta: Array
    stats: dict[str, Array] = field(default_factory=dict)
    health: dict[str, Array] = field(default_factory=dict)


class Inference(ABC):
    """The base class of inference methods, which find a posterior from a model and its data.

    A subclass needs only `init`, `refit` and `draw`, and then works in `pb.Bayes` and `pb.fit`.
    They are pure JAX functions of a state, which is any pytree of arrays with fixed shapes.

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
            rows: All the observations so far.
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

    def draw_best(self, target: Target, state: State, x: Array, key: Array) -> Array:
        """Return the best arm in one draw, as an integer scalar.

        Args:
            target: The model.
            state: The posterior's state.
            x: The context, `[n_features]`.
            key: A JAX random key.
        """
        values = self._draw_values(target, state, x, fork(key, 0))
        return select.any_best(values, fork(key, 1))

    def moments(self, target: Target, state: State, x: Array, key: Array) -> tuple[Array, Array]:
        """Return the mean and sd of each arm's value, both `[n_arms]`; by default from 128 draws.

        Args:
            target: The model.
            state: The posterior's state.
            x: The context, `[n_features]`.
            key: A JAX random key.
        """
        thetas = self.draws(target, state, key, 128)
        values = jax.vmap(target.values, (0, None))(thetas, x)
        return values.mean(0), values.std(0)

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

    def _marginals(self, target: Target, state: State, x: Array) -> Any:
        """Each arm's posterior, for `kernels.best`, where arms are known to be independent."""
        return None

    def _distinct_draws(self, state: State) -> float:
        """How many different draws a state can give."""
        return math.inf

    def _refits_afresh(self, draws_needed: int) -> bool:
        """Whether a refit owes nothing to the last, so that only the last in a batch matters."""
        return False

    def _refit_fading(
        self, target: Target, state: State, rows: Rows, discount: Array, kept: Array, room: int
    ) -> State | None:
        """A refit under a discount that need not visit all the rows, if the method has one."""
        return None

    def _forgetting(self, discount: Any, kept: Any, room: int) -> "Inference | None":
        """A method that forgets faster than by refitting on weighted rows, if there is one."""
        return None

    def draws(self, target: Target, state: State, key: Array, n: int) -> Array:
        """Return several draws of `theta`, `[n, size]`.

        Args:
            target: The model.
            state: The posterior's state.
            key: A JAX random key.
            n: The number of draws.
        """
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
