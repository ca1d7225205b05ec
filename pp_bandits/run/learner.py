"""One learner behind `simulate`, `replay` and `Agent`: a traced policy that counts its rows."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from pp_bandits.core import validate
from pp_bandits.core.contracts import Policy, State
from pp_bandits.core.memo import contents
from pp_bandits.core.records import (
    OPEN,
    SUPERIORITY,
    Choice,
    Columns,
    Context,
    Observation,
    Problem,
    Round,
    padded_rows,
)
from pp_bandits.core.runtime import precision
from pp_bandits.core.trees import pytree
from pp_bandits.decide.wrapper import bayes_within, needs_only_last_refit
from pp_bandits.internals.programs import run_now
from pp_bandits.io.logs import bucket
from pp_bandits.model.audit import audit
from pp_bandits.model.density import is_unedited
from pp_bandits.model.target import Target
from pp_bandits.run.streams import Streams, repeat_of
from pp_bandits.run.tracing import (
    FittedRows,
    Inspect,
    TracedPolicy,
    require_work_to_put_off,
    traced_policy,
)

MOST_ROWS_AUDITED_BEFORE = 2**16
Count = Array | NDArray[np.int32]
"""An integer scalar that is an argument of the compiled program, not part of it."""


class Learning(NamedTuple):
    """A learner's state."""

    policy: State
    n_rows: Array
    until_refit: Array
    """How many more rows may arrive before the next refit."""


class History(NamedTuple):
    """Earlier rows, padded, and their number."""

    rows: Observation
    n_rows: Count


@pytree("policy", "refit_every", "history")
@dataclass(frozen=True, eq=False)
class Learner:
    """A policy as data, with its schedule. `run.loop.drive` calls its methods in turn."""

    policy: TracedPolicy
    refit_every: Count
    problem: Problem
    sees_means: bool
    lower_is_better: bool
    needs_only_last_refit: bool
    """Whether, of the refits due within a batch of rows, the others would leave no trace."""
    history: History | None = None

    @property
    def earlier_rows(self) -> Count | int:
        return 0 if self.history is None else self.history.n_rows

    def init(self, keys: Streams) -> Learning:
        """Before any row, a history's included, and with a first refit due."""
        zero = jnp.zeros((), jnp.int32)
        return Learning(self.policy.init(keys.policy_init), n_rows=zero, until_refit=zero)

    def shown(self, round_: Round) -> Context:
        """What the policy may see of a round."""
        if self.sees_means:
            merits = -round_.means if self.lower_is_better else round_.means
            return Context(x=merits, available=round_.available)
        return Context(x=round_.x, available=round_.available, arm_x=round_.arm_x)

    def act(self, learning: Learning, context: Context, key: Array, draws: int = 0) -> Choice:
        """The policy's choice. Where it gives no probabilities, `draws` repeats of it supply them.

        The arm is one of those repeats, so its share of them is its true chance given the set.
        """
        program = self.policy.choose if context.available is None else self.policy.masked
        assert program, "the policy was prepared for rounds without a mask"
        choose = functools.partial(program, learning.policy, context)
        choice: Choice = choose(key)
        if choice.probs is not None or not draws:
            return choice
        repeats = jax.vmap(lambda number: choose(repeat_of(key, number)).arm)
        arms = jnp.append(choice.arm, repeats(jnp.arange(draws - 1)))
        each_arm = jnp.arange(self.problem.n_arms, dtype=jnp.int32)[:, None]
        return Choice(arm=choice.arm, probs=(arms[None] == each_arm).sum(1, float) / draws)

    def observe(self, learning: Learning, row: Observation) -> Learning:
        return Learning(
            policy=self.policy.update(learning.policy, row),
            n_rows=learning.n_rows + 1,
            until_refit=learning.until_refit - 1,
        )

    def refit(self, learning: Learning, keys: Streams) -> Learning:
        since_due = learning.n_rows % self.refit_every
        return Learning(
            policy=self.policy.refit(learning.policy, keys.refit(learning.n_rows)),
            n_rows=learning.n_rows,
            until_refit=jnp.subtract(self.refit_every, since_due),
        )

    def without_needless_refits(self, learning: Learning, n_coming: Array) -> Learning:
        """Given that this many rows will come before the next choice."""
        if not self.needs_only_last_refit:
            return learning
        last_due = (learning.n_rows + n_coming) // self.refit_every * self.refit_every
        until_refit = jnp.maximum(learning.until_refit, last_due - learning.n_rows)
        return learning._replace(until_refit=until_refit)

    def accepts(self, learning: Learning, rewards: Array) -> Array:
        return jnp.vectorize(lambda reward: self.policy.accepts(learning.policy, reward))(rewards)

    def inspect(self, learning: Learning, key: Array) -> object:
        return self.policy.inspect and self.policy.inspect(learning.policy, key)

    def winner(self, learning: Learning) -> Array:
        arm = self.policy.winner(learning.policy)
        return jnp.full((), -1, jnp.int32) if arm is None else arm

    def ending(self, learning: Learning) -> Array:
        """A position in `ENDINGS`."""
        reported = jnp.full((), OPEN, jnp.int32)
        if "ending" in self.policy.outcome.results:
            reported = self.policy.outcome["ending"](learning.policy)
        return jnp.where(self.winner(learning) >= 0, SUPERIORITY, reported).astype(jnp.int32)

    def closing_health(self, learning: Learning, keys: Streams) -> dict[str, Array]:
        return self.policy.health(learning.policy) | self.closing_checks(learning, keys)

    def closing_checks(self, learning: Learning, keys: Streams) -> dict[str, Array]:
        return self.policy.final_health(learning.policy, keys.closing_checks())


@dataclass(frozen=True)
class Prepared:
    """A learner, and what stays outside its compiled programs."""

    learner: Learner
    targets: list[Target]
    settings: Hashable

    def is_current(self, policy: Policy) -> bool:
        """Whether the policy is surely as it was. False means only that it may not be."""
        if self.settings is None or _settings(policy) != self.settings:
            return False
        return all(is_unedited(target.model, target.density) for target in self.targets)

    def audit_before(self, n_rows: int) -> None:
        at_least = min(n_rows, MOST_ROWS_AUDITED_BEFORE)
        for target in self.targets:
            audit(target, target.density.probe[1:], real=False, at_least=at_least)

    def audit_after(self, fitted: list[FittedRows]) -> None:
        """Hold the user's models to NumPyro on the rows that one run met, where it ended."""
        for target, (rows, theta) in zip(self.targets, fitted, strict=True):
            columns = [np.asarray(each)[: rows.count] for each in (rows.x, rows.arm, rows.reward)]
            audit(target, columns, fitted=theta)


def prepare(
    policy: Policy,
    problem: Problem,
    *,
    masked: bool = False,
    late: bool = False,
    history: Columns | None = None,
    inspect: Inspect | None = None,
    recommends: bool = False,
) -> Prepared:
    """The policy as it is at this moment. Raises ValueError if it does not suit the problem."""
    validate.instance("a policy", policy, Policy)
    name = type(policy).__name__
    refit_every = validate.whole(f"{name}.refit_every", policy.refit_every)
    traced, targets = traced_policy(
        policy, problem, masked=masked, delayed=late, inspect=inspect, recommends=recommends
    )
    require_work_to_put_off(name, traced, refit_every)
    learner = Learner(
        policy=traced,
        refit_every=np.array(refit_every, np.int32),
        problem=problem,
        sees_means=bool(policy.sees_means),
        lower_is_better=bool(policy.lower_is_better),
        needs_only_last_refit=needs_only_last_refit(policy, problem),
    )
    if history is not None:
        count = len(history["arm"])
        rows = padded_rows(history, bucket(count))
        validate.supported(history["reward"], accepted(learner, rows.reward)[:count])
        learner = replace(learner, history=History(rows, np.array(count, np.int32)))
    return Prepared(learner, targets, _settings(policy))


def _settings(policy: Policy) -> Hashable:
    """All that decides a policy, if the only code of a user's in it is a model."""
    bayes = bayes_within(policy)
    known = contents(policy) or (bayes and contents(policy, bayes.model))
    return (known, precision()) if known else None


@run_now
def accepted(learner: Learner, rewards: Array) -> Array:
    """Which of these rewards the policy can learn from."""
    return learner.accepts(learner.init(Streams.of(0)), rewards.astype(float))
