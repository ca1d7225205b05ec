"""A learner driven from Python: its steps are compiled once, for any number of rows."""

import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.stages import Compiled
from numpy.typing import NDArray

from pp_bandits.core import validate
from pp_bandits.core.digits import working_in
from pp_bandits.core.records import Choice, Columns, Context, Observation, padded_rows
from pp_bandits.core.runtime import active_device, full_precision, precision
from pp_bandits.core.trees import Packed
from pp_bandits.execute.compiled import machine_for
from pp_bandits.run.learner import Learner, Learning
from pp_bandits.run.loop import feed, start
from pp_bandits.run.streams import Streams
from pp_bandits.run.tracing import FittedRows

CHUNK = 128
"""Rows and contexts are padded to this many, so that one program serves for any number."""
Result = TypeVar("Result")


class Turn(NamedTuple):
    """Where a choice stands: after so many choices and rows, with so many rewards to come."""

    number: int
    n_rows: int
    pending: int
    is_seeded: bool


class _Order(NamedTuple):
    """A chunk of choices to make. It crosses to the device as one array, which is quicker."""

    n_choices: Any
    first_number: Any
    n_rows: Any
    first_pending: Any
    high_entropy: Any
    low_entropy: Any

    @classmethod
    def of(cls, turn: Turn, skipped: int, n_choices: int) -> "_Order":
        high, low = (0, 0) if turn.is_seeded else memoryview(os.urandom(8)).cast("I")
        return cls(
            n_choices=n_choices,
            first_number=(turn.number + skipped) % 2**32,
            n_rows=turn.n_rows,
            first_pending=turn.pending + skipped,
            high_entropy=high,
            low_entropy=low,
        )


class Stepwise:
    """Keys and the refit schedule are those of a simulated run with the same seed."""

    def __init__(self, learner: Learner, seed: int) -> None:
        if learner.sees_means:
            raise ValueError("an oracle needs the true means, so it runs only in pb.simulate")
        self.problem = learner.problem
        self.precision = precision()
        self._device = active_device()
        self._health_kinds = sorted(learner.policy.health.results)
        self._compiled: dict[Hashable, Compiled] = {}
        self._fixed = jax.device_put(Packed.of((learner, np.uint32(seed))), self._device)
        self._state = Packed.of(None)
        self._state = self._run(_start)

    def feed(self, columns: Columns) -> dict[str, int]:
        """Learn from these rows, and count any trouble. Call it first, even with none."""
        n_rows = len(columns["arm"])
        for first in range(0, max(1, n_rows), CHUNK):
            chunk = {name: column[first : first + CHUNK] for name, column in columns.items()}
            rows = padded_rows(chunk, CHUNK, self.precision)
            self._state, counts = self._run(_feed, rows, np.int32(n_rows - first), changes=True)
        return dict(zip(self._health_kinds, np.asarray(counts).tolist(), strict=True))

    def require_support(self, rewards: NDArray[np.floating]) -> None:
        n_chunks = -(-len(rewards) // CHUNK)
        chunks = np.resize(rewards.astype(self.precision), (n_chunks, CHUNK))
        accepted = np.ravel([self._run(_accepts, chunk) for chunk in chunks])
        validate.supported(rewards, accepted[: len(rewards)])

    def choose(self, contexts: Context, draws: int, turn: Turn | None = None) -> Choice:
        """An arm and all arms' probabilities for each context. Without a turn, it is a replay."""
        choose = _Choose(draws, replaying=turn is None)
        turn = turn or Turn(number=0, n_rows=0, pending=0, is_seeded=True)
        n_contexts = len(contexts.x)
        table = np.empty((n_contexts, 1 + self.problem.n_arms))
        for first in range(0, n_contexts, CHUNK):
            count = min(CHUNK, n_contexts - first)
            order = np.array(_Order.of(turn, first, count), np.uint32)
            chosen = self._run(choose, self._chunk(contexts, first), order)
            table[first : first + count] = np.asarray(chosen)[:count]
        return _checked(table[:, 0].astype(int), table[:, 1:], contexts.available)

    def fitted_rows(self) -> list[FittedRows]:
        return jax.device_get(self._run(_fitted_rows))

    def closing_checks(self) -> dict[str, int]:
        """The checks that end a simulated run, on the rows handed over so far."""
        return {kind: int(count) for kind, count in self._run(_closing_checks).items()}

    def outcome(self) -> dict[str, NDArray[Any]]:
        return jax.device_get(self._run(_outcome))

    def _run(
        self, step: Callable[..., Result], *arguments: object, changes: bool = False
    ) -> Result:
        """A step that `changes` the state is given its buffers."""
        key = (step, jax.tree.structure(arguments))
        with working_in(self.precision):
            if key not in self._compiled:
                jitted = _changing if changes else _reading
                with full_precision(), jax.default_device(self._device):
                    trace = jitted.trace(step, self._fixed, self._state, *arguments)
                    self._compiled[key] = machine_for(trace, self._device).compiled()
            return self._compiled[key](self._fixed, self._state, *arguments)

    def _chunk(self, contexts: Context, first: int) -> Context:
        def padded(column: NDArray[Any]) -> NDArray[Any]:
            part = column[first : first + CHUNK]
            dtype = bool if part.dtype == bool else self.precision
            chunk = np.zeros((CHUNK, *part.shape[1:]), dtype)
            chunk[: len(part)] = part
            return chunk

        return jax.tree.map(padded, contexts)


def _checked(
    arms: NDArray[np.int_], probs: NDArray[np.float64], available: NDArray[np.bool_] | None
) -> Choice:
    n_contexts, n_arms = probs.shape
    if not all(0 <= arm < n_arms for arm in arms.tolist()):
        raise ValueError(f"the policy chose an arm outside 0 to {n_arms - 1}")
    if available is not None and not available[np.arange(n_contexts), arms].all():
        raise ValueError("the policy chose an arm that is not available")
    # NumPy's samplers want a sum of 1 to more digits than float32 has.
    total = probs.sum(1, keepdims=True)
    return Choice(arm=arms, probs=np.divide(probs, total, out=probs, where=abs(total - 1) < 1e-4))


# The compiled steps. Each takes the learner, its keys and its state, and then its own arguments.


def _unpacked(
    step: Callable[..., Result], fixed: Packed, state: Packed, *arguments: object
) -> Result:
    learner, seed = fixed.value
    return step(learner, Streams.of(seed), state.value, *arguments)


_reading = jax.jit(_unpacked, static_argnames="step")
_changing = jax.jit(_unpacked, static_argnames="step", donate_argnames="state")


def _start(learner: Learner, keys: Streams, _: None) -> Packed:
    return Packed.of(start(learner, keys))


def _feed(
    learner: Learner, keys: Streams, learning: Learning, rows: Observation, n_left: Array
) -> tuple[Packed, Array]:
    """The new state, and its health counts in the order of their names."""
    count = jnp.minimum(n_left, CHUNK)
    learning = feed(learner, keys, learning, rows, count, to_come=n_left - count)
    health = learner.policy.health(learning.policy)
    counts = [health[kind].astype(jnp.int32) for kind in sorted(health)]
    return Packed.of(learning), jnp.array(counts, jnp.int32)


def _accepts(learner: Learner, _: Streams, learning: Learning, rewards: Array) -> Array:
    return learner.accepts(learning, rewards)


def _fitted_rows(learner: Learner, _: Streams, learning: Learning) -> list[FittedRows]:
    return learner.policy.fitted_rows(learning.policy)


def _closing_checks(learner: Learner, keys: Streams, learning: Learning) -> dict[str, Array]:
    # The checks are of a posterior that has digested every row.
    return learner.closing_checks(learner.refit(learning, keys), keys)


def _outcome(learner: Learner, _: Streams, learning: Learning) -> dict[str, Array]:
    reported = learner.policy.outcome(learning.policy)
    return reported | {"winner": learner.winner(learning), "ending": learner.ending(learning)}


@dataclass(frozen=True)
class _Choose:
    """Gives a table, with an arm and then the probabilities in each row."""

    draws: int
    replaying: bool

    def __call__(
        self, learner: Learner, keys: Streams, learning: Learning, contexts: Context, words: Array
    ) -> Array:
        order = _Order(*words)
        keys = Streams.of(0, replaying=True) if self.replaying else keys
        keys = keys.with_entropy(jnp.stack([order.high_entropy, order.low_entropy]))

        def add_choice(index: Array, table: Array) -> Array:
            number = order.first_number + index
            # A replay values each context as if no reward were outstanding.
            pending = 0 if self.replaying else order.first_pending + index
            key = keys.choice(number, number if self.replaying else order.n_rows)
            context = jax.tree.map(lambda column: column[index], contexts)
            context = replace(context, pending=jnp.int32(pending))
            choice = learner.act(learning, context, key, self.draws)
            return table.at[index].set(jnp.append(choice.arm.astype(float), choice.probs))

        blank = jnp.zeros((CHUNK, 1 + learner.problem.n_arms))
        return lax.fori_loop(jnp.uint32(0), order.n_choices, add_choice, blank)
