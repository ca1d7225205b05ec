"""A learner driven from Python: its steps are compiled once, for any number of rows."""

import os
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from pp_bandits.core import validate
from pp_bandits.core.records import Context, Observation, padded_rows
from pp_bandits.core.runtime import active_device, full_precision, precision
from pp_bandits.core.trees import Packed
from pp_bandits.execute.compiled import machine_for
from pp_bandits.run.learner import Learner, Learning, Streams
from pp_bandits.run.tracing import FittedRows

CHUNK = 128


class Turn(NamedTuple):
    """Where a choice stands: after so many choices and rows, with so many rewards to come."""

    number: int
    n_rows: int
    pending: int
    is_seeded: bool


class Stepwise:
    """Keys and the refit schedule are those of a simulated run with the same seed."""

    def __init__(self, learner: Learner, seed: int) -> None:
        if learner.sees_means:
            raise ValueError("an oracle needs the true means, so it runs only in pb.simulate")
        self.problem, self.precision = learner.problem, precision()
        self._compiled: dict[Any, Any] = {}
        self._fixed = jax.device_put(Packed.of((learner, np.uint32(seed))))
        self._state = Packed.of(None)
        self._state, names = self._run(_start)
        self._names = sorted(names)

    def feed(self, columns: dict[str, Any]) -> dict[str, int]:
        """Learn from these rows, and count any trouble. Call it first, even with none."""
        n_rows = len(columns["arm"])
        for start in range(0, max(1, n_rows), CHUNK):
            part = {name: each[start:][:CHUNK] for name, each in columns.items()}
            rows = padded_rows(part, CHUNK, self.precision)
            self._state, report = self._run(_feed, rows, np.int32(n_rows - start), changes=True)
        return dict(zip(self._names, np.asarray(report).tolist(), strict=True))

    def require_support(self, rewards: NDArray[Any]) -> None:
        chunks = np.resize(rewards.astype(self.precision), (-(-len(rewards) // CHUNK), CHUNK))
        accepted = np.ravel([self._run(_accepts, chunk) for chunk in chunks])
        validate.supported(rewards, accepted[: len(rewards)])

    def choose(
        self, contexts: Context, draws: int, turn: Turn | None = None
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """An arm and all arms' probabilities for each context. Without a turn, it is a replay."""
        n_rows, n_arms, mask = len(contexts.x), self.problem.n_arms, contexts.available
        found = np.empty((n_rows, 1 + n_arms))
        for start in range(0, n_rows, CHUNK):
            count = min(CHUNK, n_rows - start)
            chunk = jax.tree.map(lambda each, at=start: self._chunk(each[at:][:CHUNK]), contexts)
            number, n_seen, pending, is_seeded = turn or Turn(0, 0, 0, is_seeded=True)
            entropy = (0, 0) if is_seeded else memoryview(os.urandom(8)).cast("I")
            span = [count, (number + start) % 2**32, n_seen, pending + start, *entropy]
            part = self._run(_choose, chunk, np.array(span, "I"), static=(draws, not turn))
            found[start : start + count] = np.asarray(part)[:count]
        arms, probs = found[:, 0].astype(int), found[:, 1:]
        if not all(0 <= arm < n_arms for arm in arms.tolist()):
            raise ValueError(f"the policy chose an arm outside 0 to {n_arms - 1}")
        if mask is not None and not mask[np.arange(n_rows), arms].all():
            raise ValueError("the policy chose an arm that is not available")
        # NumPy's samplers want a sum of 1 to more digits than float32 has.
        total = probs.sum(1, keepdims=True)
        return arms, np.divide(probs, total, out=probs, where=abs(total - 1) < 1e-4)

    def fitted_rows(self) -> list[FittedRows]:
        return jax.device_get(self._run(_fitted_rows))

    def closing_checks(self) -> dict[str, int]:
        """The checks that end a simulated run, on the rows handed over so far."""
        return {kind: int(n) for kind, n in self._run(_closing_checks).items()}

    def outcome(self) -> dict[str, Any]:
        return jax.device_get(self._run(_outcome))

    def in_own_precision(self) -> Any:
        return jax.enable_x64(self.precision == "float64")

    def _run(
        self, step: Any, *arguments: Any, static: tuple[Any, ...] = (), changes: bool = False
    ) -> Any:
        key, given = (step, static, jax.tree.structure(arguments)), (self._fixed, self._state)
        with self.in_own_precision():
            if key not in self._compiled:
                jitted = _changing if changes else _reading
                with full_precision():
                    trace = jitted.trace(step, static, *given, *arguments)
                self._compiled[key] = machine_for(trace, active_device()).compiled()
            return self._compiled[key](*given, *arguments)

    def _chunk(self, part: NDArray[Any]) -> NDArray[Any]:
        chunk = np.zeros((CHUNK, *part.shape[1:]), bool if part.dtype == bool else self.precision)
        chunk[: len(part)] = part
        return chunk


def _unpacked(step: Any, static: Any, fixed: Packed, state: Packed, *arguments: Any) -> Any:
    learner, seed = fixed.value
    return step(learner, Streams.of(seed), state.value, *arguments, *static)


_reading = jax.jit(_unpacked, static_argnums=(0, 1))
_changing = jax.jit(_unpacked, static_argnums=(0, 1), donate_argnums=3)


def _start(learner: Learner, keys: Streams, _: None) -> tuple[Packed, dict[str, None]]:
    """The second result names the counts of `_feed`."""
    state = learner.start(keys)
    return Packed.of(state), dict.fromkeys(learner.policy.health(state.policy))


def _feed(learner: Learner, keys: Streams, state: Learning, rows: Observation, left: Array) -> Any:
    count = jnp.minimum(left, CHUNK)
    state = learner.feed(state, rows, count, keys, to_come=left - count)
    health = sorted(learner.policy.health(state.policy).items())
    return Packed.of(state), jnp.array([each.astype(jnp.int32) for _, each in health], jnp.int32)


def _accepts(learner: Learner, _: Streams, state: Learning, rewards: Array) -> Array:
    return learner.accepts(state, rewards)


def _fitted_rows(learner: Learner, _: Streams, state: Learning) -> list[FittedRows]:
    return learner.policy.fitted_rows(state.policy)


def _closing_checks(learner: Learner, keys: Streams, state: Learning) -> dict[str, Array]:
    # The checks are of a posterior that has digested every row.
    return learner.closing_checks(learner.refit(state, keys), keys)


def _outcome(learner: Learner, _: Streams, state: Learning) -> dict[str, Array]:
    own = learner.policy.outcome(state.policy)
    return own | {"winner": learner.winner(state), "ending": learner.ending(state)}


def _choose(
    learner: Learner, keys: Streams, state: Learning, contexts: Context, span: Array, *static: int
) -> Array:
    """Rows of an arm and the probabilities. `span` has a count, a `Turn` and any entropy."""
    draws, replaying = static
    count, first, n_rows, pending = span[:4]
    keys = Streams.of(0, replaying=True) if replaying else keys
    words = jax.random.key_data(keys.choices) ^ span[4:]
    keys = keys._replace(choices=jax.random.wrap_key_data(words, impl="threefry2x32"))

    def one(index: Array, found: Array) -> Array:
        context, number = jax.tree.map(lambda column: column[index], contexts), first + index
        context = replace(context, pending=jnp.int32(0 if replaying else pending + index))
        key = keys.choice(number, number if replaying else n_rows)
        choice = learner.act(state, context, key, draws)
        return found.at[index].set(jnp.append(choice.arm.astype(float), choice.probs))

    blank = jnp.zeros((CHUNK, 1 + learner.problem.n_arms))
    return lax.fori_loop(jnp.uint32(0), count, one, blank)
