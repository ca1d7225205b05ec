"""The compiled programs of a fit: one that draws from the posterior, one that sums the draws up."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pp_bandits.core.conformance import has_shape
from pp_bandits.core.errors import explained
from pp_bandits.core.records import Observation, row_at
from pp_bandits.core.trees import pytree
from pp_bandits.execute.compiled import executable
from pp_bandits.execute.threads import interruptibly
from pp_bandits.inference.base import Inference, Sample
from pp_bandits.internals.programs import traced
from pp_bandits.kernels.random import fork, seed_key
from pp_bandits.kernels.select import is_best
from pp_bandits.kernels.sums import Sum
from pp_bandits.model.conflict import can_conflict, conflicts
from pp_bandits.model.target import Target
from pp_bandits.units.method import with_units


class Sampler:
    """A method's `sample`, compiled for rows like these."""

    def __init__(
        self,
        method: Inference,
        target: Target,
        data: Observation,
        shape: Sequence[int],
        n_arm_features: int,
    ) -> None:
        name = type(method).__name__
        chains, draws = shape
        method = with_units(method, target, n_arm_features=n_arm_features)

        def sample(data: Observation, count: Array, seed: Array) -> Sample:
            def note(index: Array, state: Any) -> Any:
                return method.update(target, state, row_at(data, index))

            key = fork(seed_key(seed), count)
            with explained(name):
                state = lax.fori_loop(jnp.int32(0), count, note, method.init(target, fork(key, 0)))
                rows = target.remembered(target.rows_from(data.x, data.arm, data.reward, count))
                found = method.sample(target, state, rows, fork(key, 1), chains=chains, draws=draws)
            has_shape(f"{name}.sample's theta", found.theta, (chains, draws, target.size))
            return found

        started, arguments = time.perf_counter(), (data, np.int32(0), np.uint32(0))
        self.program = traced(sample, *arguments)
        self._sample = executable(self.program, *arguments)
        interruptibly(self._sample.compile)
        self.compile_seconds = time.perf_counter() - started

    def __call__(self, data: Observation, count: int, seed: int) -> tuple[Any, float]:
        """The sample given the first `count` rows, and the seconds that it took."""
        started = time.perf_counter()
        result = interruptibly(lambda: self._sample(data, np.int32(count), np.uint32(seed)))
        return result, time.perf_counter() - started


def contexts_from(target: Target, x: Any, n_arm_features: int, n: int) -> Any:
    """`n` contexts, made of these rows' features over and over."""
    contexts = np.resize(x if len(x) else target.density.probe[1], (n, target.n_features))
    if not n_arm_features:
        return contexts
    # A log keeps only the chosen arm's features, so each arm offers those of another row.
    offers = [np.roll(contexts, -arm, 0) for arm in range(target.n_arms)]
    is_own = np.arange(target.n_features) >= target.n_features - n_arm_features
    return np.where(is_own, np.stack(offers, 1), contexts[:, None])


@pytree("target")
@dataclass(frozen=True)
class Summariser:
    """From draws: the sites, each arm's chance of being best in each context, and any trouble."""

    target: Target

    def __call__(self, thetas: Array, contexts: Array) -> tuple[Any, Array, dict[str, Array]]:
        target = self.target
        distinct = contexts if target.n_features else contexts[:1]

        # A draw at a time, so that what a model makes of its parameters serves every context.
        def count(wins: Sum, theta: Array) -> tuple[Sum, Array]:
            values = jax.vmap(target.values, (None, 0))(theta, distinct)
            best = jax.vmap(is_best)(values).astype(float)
            spoilt = jnp.isnan(values).any() | jnp.isnan(theta).any()
            return wins.add(best / best.sum(1, keepdims=True)), spoilt

        wins, spoilt = lax.scan(count, Sum.zeros((len(distinct), target.n_arms)), thetas)
        p_best = jnp.broadcast_to(wins.value / len(thetas), (len(contexts), target.n_arms))
        counts = {"nan_values": spoilt.sum(dtype=jnp.int32)}
        if can_conflict(target):
            counts["prior_conflicts"] = conflicts(target, thetas)
        derived = jax.vmap(lambda theta: target.density.read("deterministic", theta))(thetas)
        return jax.vmap(target.constrain)(thetas) | derived, p_best, counts
