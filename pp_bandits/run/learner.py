"""One learner behind `simulate`, `replay` and `Agent`: act, observe, and refit on schedule."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pp_bandits.core import validate
from pp_bandits.core.contracts import Policy, State
from pp_bandits.core.memo import contents
from pp_bandits.core.programs import run_now
from pp_bandits.core.records import (
    OPEN,
    SUPERIORITY,
    Choice,
    Context,
    Observation,
    Problem,
    padded_rows,
    row_at,
)
from pp_bandits.core.runtime import on_cpu, precision
from pp_bandits.core.trees import pytree
from pp_bandits.decide.wrapper import bayes_within, needs_only_last_refit
from pp_bandits.io.logs import bucket
from pp_bandits.kernels.lockstep import when
from pp_bandits.kernels.random import fork, seed_key
from pp_bandits.model.audit import audit
from pp_bandits.model.density import is_unedited
from pp_bandits.model.target import Target
from pp_bandits.run.tracing import FittedRows, Inspect, TracedPolicy, traced_policy

_SCATTER = np.uint32(0x9E3779B1)


class Streams(NamedTuple):
    """A seed's keys. They do not depend on the policy, so policies meet the same rounds."""

    env_init: Array
    rounds: Array
    policy_init: Array
    choices: Array
    refits: Array

    @classmethod
    def of(cls, seed: Any, *, replaying: bool = False) -> "Streams":
        """A replay has streams of its own, or it would repeat the luck of a simulated logger."""
        root = fork(seed_key(seed), len(cls._fields)) if replaying else seed_key(seed)
        return cls(*(fork(root, index) for index in range(len(cls._fields))))

    def choice(self, number: Array, n_rows: Array) -> Array:
        """A choice's key. It follows the rows too, in case choices were made and not saved."""
        number = number.astype(jnp.uint32)
        return fork(self.choices, number + (number - n_rows.astype(jnp.uint32)) * _SCATTER)


class Learning(NamedTuple):
    policy: State
    n_rows: Array
    until_refit: Array
    """How many more rows may arrive before the next refit."""


Step = Callable[[Learning, Any], tuple[Learning, Any]]


@pytree("policy", "refit_every", "history")
@dataclass(frozen=True, eq=False)
class Learner:
    """A policy as data, with its schedule."""

    policy: TracedPolicy
    refit_every: Any
    problem: Problem
    sees_means: bool
    history: tuple[Observation, Any] | None = None
    """Earlier rows, padded, and their number."""
    block: int | None = None
    """`refit_every`, where it shapes the program: see `run_counted`."""
    skips_refits: bool = False
    """Whether `feed` may make only the last refit that is due."""

    def start(self, keys: Streams) -> Learning:
        """A first refit is due, so that `run` makes it before any choice."""
        none = jnp.zeros((), jnp.int32)
        state = Learning(self.policy.init(keys.policy_init), none, none)
        if self.history is None:
            return state
        rows, count = jax.tree.map(jnp.asarray, self.history)
        state = self.feed(state, rows, count - 1, keys, to_come=1)
        return self.observe(state, row_at(rows, count - 1))._replace(until_refit=none)

    def feed(
        self, state: Learning, rows: Observation, count: Array, keys: Streams, to_come: Any
    ) -> Learning:
        """Observe the first `count` rows on schedule. No choice is made until `to_come` more."""
        if self.skips_refits:
            last = (state.n_rows + count + to_come) // self.refit_every * self.refit_every
            state = state._replace(until_refit=jnp.maximum(state.until_refit, last - state.n_rows))

        def turn(now: Learning, index: Array) -> tuple[Learning, Array]:
            return self.observe(now, row_at(rows, index)), index + 1

        return self.run(state, jnp.int32(0), turn, lambda at: at < count, keys, ends=False)[0]

    def act(self, state: Learning, context: Context, key: Array, draws: int = 0) -> Choice:
        """The policy's choice. Where it gives no probabilities, `draws` repeats of it supply them.

        The arm is one of those repeats, so its share of them is its true chance given the set.
        """
        program: Any = self.policy.choose if context.available is None else self.policy.masked
        choose = functools.partial(program, state.policy, context)
        choice = choose(key)
        if choice.probs is not None or not draws:
            return choice
        others = jax.vmap(lambda i: choose(fork(fork(key, 2**31 - 1), i)).arm)
        arms = jnp.append(choice.arm, others(jnp.arange(draws - 1)))
        each_arm = jnp.arange(self.problem.n_arms, dtype=jnp.int32)[:, None]
        return Choice(arm=choice.arm, probs=(arms[None] == each_arm).sum(1, float) / draws)

    def observe(self, state: Learning, observation: Observation) -> Learning:
        after = self.policy.update(state.policy, observation)
        return Learning(after, state.n_rows + 1, state.until_refit - 1)

    def accepts(self, state: Learning, reward: Array) -> Array:
        return jnp.vectorize(lambda each: self.policy.accepts(state.policy, each))(reward)

    def winner(self, state: Learning) -> Array:
        found = self.policy.winner(state.policy)
        return jnp.full((), -1, jnp.int32) if found is None else found

    def ending(self, state: Learning) -> Array:
        """A position in `ENDINGS`."""
        outcome, zero = self.policy.outcome, jnp.zeros((), jnp.int32)
        own = outcome["ending"](state.policy) if "ending" in outcome.results else zero + OPEN
        return jnp.where(self.winner(state) >= 0, SUPERIORITY, own).astype(jnp.int32)

    def closing_health(self, state: Learning, keys: Streams) -> dict[str, Array]:
        return self.policy.health(state.policy) | self.closing_checks(state, keys)

    def closing_checks(self, state: Learning, keys: Streams) -> dict[str, Array]:
        return self.policy.final_health(state.policy, fork(keys.refits, 2**31 - 1))

    def run(
        self,
        state: Learning,
        carry: Any,
        turn: Step,
        more: Callable[[Any], Array],
        keys: Streams,
        *,
        ends: bool | Array = True,
    ) -> tuple[Learning, Any]:
        """Take turns while `more(carry)`, each observing at most one row, and refit when due.

        A run that `ends` here digests its last rows too; one that will go on keeps the schedule.
        """
        refit = functools.partial(self.refit, keys=keys)

        def block(both: tuple[Learning, Any]) -> tuple[Learning, Any]:
            now, carried = lax.while_loop(
                lambda b: more(b[1]) & (b[0].until_refit > 0), lambda b: turn(*b), both
            )
            is_due = ends | (now.until_refit <= 0)
            return refit(now) if ends is True else when(is_due, refit, now), carried

        return lax.while_loop(lambda b: more(b[1]) | (b[0].until_refit <= 0), block, (state, carry))

    def run_counted(
        self, state: Learning, carry: Any, turn: Step, turns: int, keys: Streams
    ) -> tuple[Learning, Any]:
        """`run` for turns that each observe a row, in loops whose lengths are all fixed.

        A GPU waits for the host at every turn of any other loop.
        """

        def block(length: int, both: tuple[Learning, Any]) -> tuple[Learning, Any]:
            now, carried = lax.scan(lambda b, _: (turn(*b), None), both, length=length)[0]
            return self.refit(now, keys), carried

        every, both = self.block or 1, (self.refit(state, keys), carry)
        lead = min(turns, (turns - self.problem.capacity) % every)
        whole, tail = divmod(turns - lead, every)
        both = block(lead, both) if lead else both
        both = lax.scan(lambda b, _: (block(every, b), None), both, length=whole)[0]
        return block(tail, both) if tail else both

    def refit(self, now: Learning, keys: Streams) -> Learning:
        fitted = self.policy.refit(now.policy, fork(keys.refits, now.n_rows))
        return Learning(fitted, now.n_rows, self.refit_every - now.n_rows % self.refit_every)


@dataclass(frozen=True)
class Prepared:
    """A learner, and what stays outside its compiled programs."""

    learner: Learner
    targets: list[Target]
    settings: Any

    def is_current(self, policy: Policy) -> bool:
        """Whether the policy is surely as it was. False means only that it may not be."""
        if self.settings is None or _settings(policy) != self.settings:
            return False
        return all(is_unedited(target.model, target.density) for target in self.targets)

    def audit_before(self, n_rows: int) -> None:
        for target in self.targets:
            audit(target, target.density.probe[1:], real=False, at_least=min(n_rows, 2**16))

    def audit_after(self, found: list[FittedRows]) -> None:
        """Hold the user's models to NumPyro on the rows that one run met, where it ended."""
        for target, (rows, theta) in zip(self.targets, found, strict=True):
            columns = [np.asarray(each)[: rows.count] for each in (rows.x, rows.arm, rows.reward)]
            audit(target, columns, fitted=theta)


def prepare(
    policy: Policy,
    problem: Problem,
    *,
    masked: bool = False,
    late: bool = False,
    history: dict[str, Any] | None = None,
    inspect: Inspect | None = None,
) -> Prepared:
    """The policy as it is at this moment. Raises ValueError if it does not suit the problem."""
    validate.instance("a policy", policy, Policy)
    every = validate.whole(f"{type(policy).__name__}.refit_every", policy.refit_every)
    data, targets = traced_policy(policy, problem, masked, late, inspect)
    learner = Learner(data, np.array(every, np.int32), problem, bool(policy.sees_means))
    skips_refits = needs_only_last_refit(policy, problem)
    learner = replace(learner, skips_refits=skips_refits, block=None if on_cpu() else every)
    if history is not None:
        count = len(history["arm"])
        rows = padded_rows(history, bucket(count))
        validate.supported(history["reward"], accepted(learner, rows.reward)[:count])
        learner = replace(learner, history=(rows, np.array(count, np.int32)))
    return Prepared(learner, targets, _settings(policy))


def _settings(policy: Policy) -> Any:
    """All that decides a policy, if the only code of a user's in it is a model."""
    bayes = bayes_within(policy)
    found = contents(policy) or (bayes and contents(policy, bayes.model))
    return found and (found, precision())


@run_now
def accepted(learner: Learner, rewards: Array) -> Array:
    """Which of these rewards the policy can learn from."""
    return learner.accepts(learner.start(Streams.of(0)), rewards.astype(float))
