"""The compiled programs of a fit: one that draws from the posterior, one that sums the draws up."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from pp_bandits.core.conformance import has_shape
from pp_bandits.core.contracts import State
from pp_bandits.core.errors import explained
from pp_bandits.core.records import Observation, row_at
from pp_bandits.core.runtime import active_device
from pp_bandits.core.trees import pytree
from pp_bandits.execute.batches import lanes_that_fit
from pp_bandits.execute.compiled import Executable, executable
from pp_bandits.execute.threads import interruptibly
from pp_bandits.inference.base import Inference, Sample
from pp_bandits.internals.programs import Program, traced
from pp_bandits.kernels.random import fork, seed_key
from pp_bandits.kernels.select import is_best
from pp_bandits.kernels.sums import Sum
from pp_bandits.model.conflict import can_conflict, conflicts
from pp_bandits.model.target import Target
from pp_bandits.units.method import with_units


class SampleShape(NamedTuple):
    chains: int
    draws: int


def sampling_program(
    method: Inference, target: Target, rows: Observation, shape: SampleShape, n_arm_features: int
) -> Program:
    """From rows like these, a count of them and a seed, to the method's `Sample`."""
    name = type(method).__name__
    method = with_units(method, target, n_arm_features=n_arm_features)

    def sample(rows: Observation, count: Array, seed: Array) -> Sample:
        def update(index: Array, state: State) -> State:
            return method.update(target, state, row_at(rows, index))

        key = fork(seed_key(seed), count)
        with explained(name):
            state = lax.fori_loop(jnp.int32(0), count, update, method.init(target, fork(key, 0)))
            kept = target.remembered(target.rows_from(rows.x, rows.arm, rows.reward, count))
            drawn = method.sample(target, state, kept, fork(key, 1), **shape._asdict())
        has_shape(f"{name}.sample's theta", drawn.theta, (*shape, target.size))
        return drawn

    return traced(sample, rows, np.int32(0), np.uint32(0))


@pytree("program")
@dataclass(frozen=True)
class _SideBySide:
    program: Program

    def __call__(self, rows: Observation, count: Array, seeds: Array) -> Sample:
        if len(seeds) > 1:
            return jax.vmap(self.program, (0, None, 0))(rows, count, seeds)
        sample = self.program(row_at(rows, 0), count, seeds[0])
        return jax.tree.map(lambda array: array[None], sample)


class Sampler:
    """A sampling program, compiled to fit up to `lanes` logs at once."""

    def __init__(self, program: Program, rows: Observation, lanes: int = 1) -> None:
        def compiled(width: int) -> Executable[Sample]:
            logs = _stacked([rows] * width)
            return executable(_SideBySide(program), logs, np.int32(0), np.zeros(width, np.uint32))

        if lanes > 1:
            lanes = lanes_that_fit(lambda n: compiled(n).bytes_needed(), lanes, active_device())
        self.lanes = lanes
        self._run = compiled(lanes)
        interruptibly(self._run.compile)

    def __call__(
        self, logs: Sequence[Observation], count: int, seeds: Sequence[int]
    ) -> list[Sample]:
        """A sample for each log and its seed, given the first `count` rows."""
        places = np.arange(self.lanes) % len(logs)
        rows = _stacked([logs[place] for place in places.tolist()])
        own_seeds = np.asarray(seeds, np.uint32)[places]
        samples = interruptibly(lambda: self._run(rows, np.int32(count), own_seeds))
        return [jax.tree.map(operator.itemgetter(place), samples) for place in range(len(logs))]


def _stacked(logs: Sequence[Observation]) -> Observation:
    return jax.tree.map(lambda *columns: np.stack(columns), *logs)


def contexts_from(
    target: Target, x: NDArray[np.floating], n_arm_features: int, n: int
) -> NDArray[np.floating]:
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

    def __call__(
        self, thetas: Array, contexts: Array
    ) -> tuple[dict[str, Array], Array, dict[str, Array]]:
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
