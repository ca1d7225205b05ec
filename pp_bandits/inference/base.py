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
from pp_bandits.core.overrides import reset_shortcuts
from pp_bandits.core.records import Observation
from pp_bandits.inference.posterior import Posterior
from pp_bandits.inference.posteriors import chance_of_a_repeat
from pp_bandits.inference.weights import weigh
from pp_bandits.internals.reading import reads_argument
from pp_bandits.kernels.random import fork, key_shape, seed_key
from pp_bandits.model.rows import Rows
from pp_bandits.model.target import Target

CLOSING_DRAWS = 48
COUNTING_DRAWS = 1024
_ON_THE_POSTERIOR = "write it on a subclass of one of pb.posteriors, and return that from posterior"
_NEVER_CALLED = {
    "draw_best": _ON_THE_POSTERIOR,
    "moments": _ON_THE_POSTERIOR,
    "specialise": "raise any ValueError in init, and choose what to run in each method",
    "unsuitable": "raise a ValueError in init",
    "candidates": "try the methods in turn within sample",
    "refits_afresh": "delete it",
}
"""Members that a class might expect to be used, and what it must do instead."""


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
    and either loses `sample`, so that no override is passed over. To wrap another method, forward
    `init`, `refit`, `extend` and `draw`.

    Attributes:
        forgets: True if `refit` can start afresh from any rows, and honours `rows.weight`. A policy
            may then have a `discount` or a `window`.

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

    forgets: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name, step in _NEVER_CALLED.items():
            if hasattr(cls, name):
                raise ValueError(f"{cls.__name__}.{name} would never be called; {step}")
        if not callable(cls.needs_rows):
            raise ValueError(f"make {cls.__name__}.needs_rows a method needs_rows(self, target)")
        drawing = "draw", "draws", "log_prob"
        reset_shortcuts(
            cls,
            Inference,
            log_prob=("draw", "draws"),
            posterior=drawing,
            extend=("refit",),
            needs_rows=("refit", "extend"),
            sample=(*drawing, "refit", "posterior"),
        )

    @abstractmethod
    def init(self, target: Target, key: Array) -> State:
        """Return a state of the right shapes. It is refitted, on no rows, before any draw.

        Args:
            target: The model, as a density over `theta`.
            key: A JAX random key.

        Raises:
            ValueError: If the method cannot run on this model.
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

    def needs_rows(self, target: Target) -> bool:
        """Return False if `update` keeps all that is needed; a policy's `rows` are then a count.

        Args:
            target: The model.
        """
        return True

    def health(self, state: State) -> dict[str, Array]:
        """Return diagnostic counts by name. Results record them, and any above 0 gives a warning.

        By default they are those of each part of the state that has a method `health()`, as the
        state of every built-in has.

        Args:
            state: The posterior's state.
        """
        parts = jax.tree.leaves(state, is_leaf=_counts_trouble)
        return total_counts(*(part.health() for part in parts if _counts_trouble(part)))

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


def _counts_trouble(part: State) -> bool:
    return callable(getattr(part, "health", None))


def total_counts(*tallies: dict[str, Array]) -> dict[str, Array]:
    totals: dict[str, Array] = {}
    for tally in tallies:
        for kind, count in tally.items():
            totals[kind] = totals[kind] + count if kind in totals else count
    return totals


class Drawn(Posterior):
    """The posterior of a method that only draws, and perhaps has a `log_prob`."""

    static = ("method",)

    def __init__(self, method: Inference, target: Target, state: State) -> None:
        self.method = method
        self.target = target
        self.state = state

    def draw(self, key: Array) -> Array:
        name = f"{type(self.method).__name__}.draw"
        with explained(name):
            theta = self.method.draw(self.target, self.state, key)
        if getattr(theta, "shape", None) != (self.target.size,):
            raise ValueError(f"{name} must return a flat array of length target.size")
        return jnp.asarray(theta, float)

    def draws(self, key: Array, n: int) -> Array:
        jax.eval_shape(self.draw, key)  # For its errors.
        return jnp.asarray(self.method.draws(self.target, self.state, key, n), float)

    @property
    def log_prob(self) -> Callable[[Array], Array] | None:  # type: ignore[override]
        log_prob = getattr(self.method, "log_prob", None)
        return log_prob and functools.partial(log_prob, self.target, self.state)

    @property
    def most_draws(self) -> float:
        return math.inf if reads_argument(self.draw, key_shape()) else 1

    @property
    def effective_draws(self) -> Array:
        """Estimated from how often a draw repeats; at most what a wrapped chain's are worth."""
        n = COUNTING_DRAWS
        repeats = chance_of_a_repeat(self.draws(seed_key(0), n), jnp.ones(n)) - n
        return jnp.minimum(n * (n - 1) / repeats, getattr(self.state, "effective_draws", jnp.inf))


def sample_of(
    method: Inference, target: Target, state: State, rows: Rows, key: Array, chains: int, draws: int
) -> Sample:
    """Draws from a state that has been fitted, with their weights if it has a density."""
    posterior = method.posterior(target, state)
    stats = {}
    health = dict(method.health(state))
    theta = posterior.draws(key, chains * draws)
    if posterior.log_prob:
        log_weight, health["poor_fits"] = weigh(target.structure, rows, theta, posterior.log_prob)
        stats["log_weight"] = log_weight.reshape(chains, draws)
    theta = theta.reshape(chains, draws, -1)
    formula = posterior.formula | {"first_draws": theta[:, 0]}
    return Sample(theta=theta, stats=stats, health=health, formula=formula)
