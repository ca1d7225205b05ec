"""A learner driven from Python: its steps are compiled once, for any number of rows."""

import functools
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
from pp_bandits.execute.bundles import bundled
from pp_bandits.execute.compiled import machine_for
from pp_bandits.kernels.random import fork
from pp_bandits.run.learner import Learner, Streams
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
        self._fixed, self._state, names = self._run(_start)
        self._names = sorted(names)

    def feed(self, columns: dict[str, Any]) -> dict[str, int]:
        """Learn from these rows, and count any trouble. Call it first, even with none."""
        n_rows = len(columns["arm"])
        for start in range(0, max(1, n_rows), CHUNK):
            rows = padded_rows(
                {name: each[start:][:CHUNK] for name, each in columns.items()},
                CHUNK,
                self.precision,
            )
            self._state, report = self._run(_feed, self._state, rows, np.int32(n_rows - start))
        return dict(zip(self._names, np.asarray(report).tolist(), strict=True))

    def require_support(self, rewards: NDArray[Any]) -> None:
        chunks = np.resize(rewards.astype(self.precision), (-(-len(rewards) // CHUNK), CHUNK))
        accepted = np.ravel([self._run(_accepts, self._state, chunk) for chunk in chunks])
        validate.supported(rewards, accepted[: len(rewards)])

    def choose(
        self, contexts: Context, draws: int, turn: Turn | None = None
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """An arm and all arms' probabilities for each context. Without a turn, it is a replay."""
        n_rows, n_arms, mask = len(contexts.x), self.problem.n_arms, contexts.available
        found = np.empty((n_rows, 1 + n_arms))
        for start in range(0, n_rows, CHUNK):
            count = min(CHUNK, n_rows - start)
            chunk = Context(
                **{name: self._chunk(each, start) for name, each in vars(contexts).items()}
            )
            number, n_seen, pending, is_seeded = turn or Turn(0, 0, 0, is_seeded=True)
            entropy = (0, 0) if is_seeded else memoryview(os.urandom(8)).cast("I")
            span = np.array(
                [count, (number + start) % 2**32, n_seen, pending + start, *entropy], "I"
            )
            options: dict[str, Any] = {"static": (draws, not turn), "variant": mask is None}
            part = self._run(_choose, self._state, chunk, span, **options)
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
        return jax.device_get(self._run(_fitted_rows, self._state))

    def closing_checks(self) -> dict[str, int]:
        """The checks that end a simulated run, on the rows handed over so far."""
        return {kind: int(n) for kind, n in self._run(_closing_checks, self._state).items()}

    def winner(self) -> int:
        found = self._run(_winner, self._state)
        return -1 if found is None else int(found)

    def in_own_precision(self) -> Any:
        return jax.enable_x64(self.precision == "float64")

    def _run(self, step: Any, *arguments: Any, static: Any = (), variant: Any = None) -> Any:
        """`variant` tells apart calls whose arguments differ in structure."""
        key = step, static, variant
        with self.in_own_precision():
            if key not in self._compiled:
                with full_precision():
                    trace = step.trace(self._fixed, *arguments, *static)
                self._compiled[key] = machine_for(trace, active_device()).ready()[0]
            return self._compiled[key](self._fixed, *arguments)

    def _chunk(self, column: NDArray[Any] | None, start: int) -> Any:
        if column is None:
            return None
        part = column[start : start + CHUNK]
        chunk = np.zeros((CHUNK, *part.shape[1:]), bool if part.dtype == bool else self.precision)
        chunk[: len(part)] = part
        return chunk


@jax.jit
def _start(fixed: Packed) -> tuple[Packed, Packed, dict[str, None]]:
    """`fixed` holds the learner and the seed. The last result names the counts of `_feed`."""
    learner, seed = fixed.value
    state = learner.start(Streams.of(seed))
    return bundled(fixed.value), bundled(state), dict.fromkeys(learner.policy.health(state.policy))


@functools.partial(jax.jit, donate_argnums=1)
def _feed(fixed: Packed, before: Packed, rows: Observation, left: Array) -> tuple[Packed, Array]:
    learner, seed = fixed.value
    count = jnp.minimum(left, CHUNK)
    state = learner.feed(before.value, rows, count, Streams.of(seed), to_come=left - count)
    health = dict(sorted(learner.policy.health(state.policy).items()))
    report = [jnp.asarray(each).astype(jnp.int32) for each in health.values()]
    return bundled(state), jnp.array(report, jnp.int32)


@jax.jit
def _accepts(fixed: Packed, state: Packed, rewards: Array) -> Array:
    return fixed.value[0].policy.accepts(state.value.policy, rewards)


@jax.jit
def _fitted_rows(fixed: Packed, state: Packed) -> list[FittedRows]:
    return fixed.value[0].policy.fitted_rows(state.value.policy)


@jax.jit
def _closing_checks(fixed: Packed, state: Packed) -> dict[str, Array]:
    learner, seed = fixed.value
    keys, now = Streams.of(seed), state.value
    # The checks are of a posterior that has digested every row.
    fitted = learner.policy.refit(now.policy, fork(keys.refits, now.n_rows))
    return learner.closing_checks(now._replace(policy=fitted), keys)


@jax.jit
def _winner(fixed: Packed, state: Packed) -> Array | None:
    return fixed.value[0].policy.winner(state.value.policy)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _choose(
    fixed: Packed, now: Packed, contexts: Context, span: Array, draws: int, replaying: bool
) -> Array:
    """Rows of an arm and the probabilities. `span` has a count, a `Turn` and any entropy."""
    (learner, seed), state = fixed.value, now.value
    count, first, n_rows, pending = span[:4]
    keys = Streams.of(0, replaying=True) if replaying else Streams.of(seed)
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
