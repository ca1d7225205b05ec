"""Ask a policy which arm it would keep, and score that on rounds that it never learns from."""

from collections.abc import Iterable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.core import validate
from pp_bandits.core.contracts import State
from pp_bandits.core.records import Round
from pp_bandits.kernels import select
from pp_bandits.kernels.random import fork
from pp_bandits.run.learner import Learner, Learning
from pp_bandits.run.streams import Streams
from pp_bandits.run.tracing import TracedEnvironment

FRESH_ROUNDS = 256
MOST_BUDGETS = 1000


def checked_budgets(given: int | Iterable[int] | None, steps: int) -> list[int]:
    if given is None:
        return []
    if isinstance(given, str) or not isinstance(given, Iterable):
        given = [given]
    listed = validate.listed("recommend", given, MOST_BUDGETS)
    return sorted({validate.whole("a budget in recommend", each, high=steps) for each in listed})


def require_unseen_rows(n_played: int, max_steps: int | None) -> None:
    if max_steps is not None and n_played >= max_steps:
        raise ValueError(
            f"a recommendation is scored on rows that the run has not met, and after "
            f"{n_played:,} steps this environment has none left; recommend earlier"
        )


@dataclass(frozen=True)
class Scorer:
    n_budgets: int
    max_steps: int | None
    """The environment's, if it is a table."""

    def __call__(
        self,
        learner: Learner,
        learning: Learning,
        keys: Streams,
        *,
        env: TracedEnvironment,
        env_state: State,
        n_played: Array,
        pulls: Array,
    ) -> dict[str, Array]:
        """The run itself goes on as if nothing had been asked."""
        key = keys.recommendation(learning.n_rows)
        fitted = learner.refit(learning, keys)

        def recommended(round_: Round) -> Array:
            assert learner.policy.recommend
            context = learner.shown(round_)
            arm = learner.policy.recommend(fitted.policy, context, fork(key, 0))
            if arm is None:
                return select.any_best(pulls.astype(float), fork(key, 1), context.available)
            return arm

        shapes = env.round
        has_context = shapes.x.size or shapes.arm_x is not None or shapes.available is not None
        if not has_context and self.max_steps is None:
            _, round_ = env.step(env_state, n_played - 1, keys.fresh_round(n_played))
            return _scores(learner, round_, recommended(round_))

        rounds, weights = self._fresh_rounds(env, env_state, n_played, keys)

        def average(by_round: Array) -> Array:
            return jnp.tensordot(weights, by_round, 1, precision="highest")

        if has_context:
            scores = jax.vmap(lambda round_: _scores(learner, round_, recommended(round_)))(rounds)
            return jax.tree.map(average, scores)
        means = average(rounds.means)
        typical = Round(x=rounds.x[0], rewards=means, means=means)
        return _scores(learner, typical, recommended(typical))

    def _fresh_rounds(
        self, env: TracedEnvironment, state: State, first: Array, keys: Streams
    ) -> tuple[Round, Array]:
        """The next rounds with other luck, and their weights, which are 0 past a table's end."""
        numbers = first + jnp.arange(FRESH_ROUNDS, dtype=jnp.int32)
        last = numbers[-1] if self.max_steps is None else self.max_steps - 1

        def step(state: State, number: Array) -> tuple[State, Round]:
            return env.step(state, jnp.minimum(number, last), keys.fresh_round(number))

        _, rounds = lax.scan(step, state, numbers)
        exists = (numbers <= last).astype(float)
        return rounds, exists / exists.sum()


def _scores(learner: Learner, round_: Round, arm: Array) -> dict[str, Array]:
    merits = -round_.means if learner.lower_is_better else round_.means
    if round_.available is not None:
        merits = jnp.where(round_.available, merits, -jnp.inf)
    regret = merits.max() - merits.at[arm].get(mode="fill", wrap_negative_indices=False)
    return {
        "simple_regret": regret,
        "correct_selection": jnp.where(jnp.isfinite(regret), regret == 0, jnp.nan).astype(float),
    }
