"""A learner driven from Python: its steps are compiled once, for any number of rows."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from pp_bandits.core import validate
from pp_bandits.core.records import COLUMNS, Context, Observation, padded_rows, row_at
from pp_bandits.core.runtime import active_device, full_precision, precision
from pp_bandits.core.settings import Packed
from pp_bandits.decide.bayes import Bayes
from pp_bandits.execute.compiled import machine_for
from pp_bandits.kernels.random import fork
from pp_bandits.run.foreign import evidence
from pp_bandits.run.learner import Learner, Learning, Streams

CHUNK = 128


class Stepwise:
    """Keys and the refit schedule are those of a simulated run with the same seed."""

    def __init__(self, learner: Learner, seed: int) -> None:
        if learner.sees_means:
            raise ValueError("an oracle needs the true means, so it runs only in pb.simulate")
        self.problem = learner.problem
        self._learner, self._seed = jax.device_put((Packed.of(learner), np.uint32(seed)))
        self._compiled: dict[Any, Any] = {}
        self._state = self._run(_start, self._seed)
        self._fixed_support = isinstance(learner.policy, Bayes)
        self._supported: set[int] = set()

    def feed(self, columns: dict[str, Any]) -> dict[str, int]:
        """Learn from these rows, and count any trouble. Call it first, even with none."""
        n_rows = len(columns["arm"])
        for start in range(0, max(1, n_rows), CHUNK):
            rows = padded_rows(
                {name: columns[name][start : start + CHUNK] for name in COLUMNS}, CHUNK
            )
            count = np.int32(min(CHUNK, n_rows - start))
            self._state, health = self._run(_feed, self._state, rows, count, self._seed)
        return dict(zip(health.layout, np.asarray(*health.leaves).tolist(), strict=True))

    def require_support(self, rewards: NDArray[Any]) -> None:
        if len(rewards) == 1 and rewards[0] in self._supported:
            return
        chunks = np.resize(rewards.astype(precision()), (-(-len(rewards) // CHUNK), CHUNK))
        accepted = np.ravel([self._run(_accepts, self._state, chunk) for chunk in chunks])
        validate.supported(rewards, accepted[: len(rewards)])
        if self._fixed_support:
            self._supported |= {0, 1}.intersection(rewards[:CHUNK].tolist())

    def choose(
        self, contexts: Context, first: int, draws: int, *, replaying: bool = False
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """An arm and all arms' probabilities for each context, as choices `first` and on."""
        n_arms = self.problem.n_arms
        arms, probs = np.zeros(len(contexts.x), int), np.zeros((len(contexts.x), n_arms))
        for start in range(0, len(contexts.x), CHUNK):
            span, number = slice(start, start + CHUNK), np.uint32((first + start) % 2**32)
            count = len(arms[span])
            chunk = jax.tree.map(functools.partial(_chunk, start), contexts)
            arguments = self._state, chunk, number, np.int32(count), self._seed
            masked = chunk.available is not None
            found = self._run(_choose, *arguments, static=(draws, replaying), variant=masked)
            arms[span], probs[span] = (np.asarray(part)[:count] for part in found)
        if ((arms < 0) | (arms >= n_arms)).any():
            raise ValueError(f"the policy chose an arm outside 0 to {n_arms - 1}")
        if (
            contexts.available is not None
            and not contexts.available[np.arange(len(arms)), arms].all()
        ):
            raise ValueError("the policy chose an arm that is not available")
        # NumPy's samplers want a sum of 1 to more digits than float32 has.
        total = probs.sum(1, keepdims=True)
        return arms, probs / np.where(np.abs(total - 1) < 1e-4, total, 1)

    def evidence(self) -> list[Any]:
        return jax.device_get(self._run(_evidence, self._state))

    def winner(self) -> int:
        found = self._learner.value.policy._winner(self._state.value.policy)
        return -1 if found is None else int(found)

    def _run(self, step: Any, *arguments: Any, static: Any = (), variant: Any = None) -> Any:
        """`variant` tells apart calls whose arguments differ in structure."""
        key = step, static, variant, precision()
        if key not in self._compiled:
            with full_precision():
                trace = step.trace(self._learner, *arguments, *static)
            self._compiled[key] = machine_for(trace, active_device()).ready()[0]
        return self._compiled[key](self._learner, *arguments)


def _chunk(start: int, column: NDArray[Any]) -> NDArray[Any]:
    part = column[start : start + CHUNK]
    chunk = np.zeros((CHUNK, *part.shape[1:]), bool if part.dtype == bool else precision())
    chunk[: len(part)] = part
    return chunk


@jax.jit
def _start(learner: Packed, seed: Array) -> Packed:
    return Packed.of(learner.value.start(Streams.of(seed)))


@functools.partial(jax.jit, donate_argnums=1)
def _feed(
    packed: Packed, before: Packed, rows: Observation, count: Array, seed: Array
) -> tuple[Packed, Packed]:
    learner, state = packed.value, before.value

    def turn(now: Learning, index: Array) -> tuple[Learning, Array]:
        return learner.observe(now, row_at(rows, index)), index + 1

    state, _ = learner.run(
        state, jnp.int32(0), turn, lambda index: index < count, Streams.of(seed), ends=False
    )
    # As one array, since each costs a transfer.
    health = dict(sorted(learner.policy.health(state.policy).items()))
    counts = jnp.array([jnp.asarray(count).astype(jnp.int32) for count in health.values()])
    return Packed.of(state), Packed([counts], tuple(health))


@jax.jit
def _accepts(learner: Packed, state: Packed, rewards: Array) -> Array:
    return learner.value.policy.accepts(state.value.policy, rewards)


@jax.jit
def _evidence(learner: Packed, state: Packed) -> list[Any]:
    return evidence(learner.value.policy, state.value.policy)


@functools.partial(jax.jit, static_argnums=(6, 7))
def _choose(
    packed: Packed,
    now: Packed,
    contexts: Context,
    first: Array,
    count: Array,
    seed: Array,
    draws: int,
    replaying: bool,
) -> tuple[Array, Array]:
    learner, state = packed.value, now.value
    choices = Streams.of(seed, replaying=replaying).choices

    def one(index: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        context = jax.tree.map(lambda column: column[index], contexts)
        choice = learner.act(state, context, fork(choices, first + index.astype(jnp.uint32)), draws)
        return found[0].at[index].set(choice.arm), found[1].at[index].set(choice.probs)

    blank = jnp.zeros(CHUNK, jnp.int32), jnp.zeros((CHUNK, learner.problem.n_arms))
    return lax.fori_loop(jnp.int32(0), count, one, blank)
