"""One run of one policy, as a pure function of its seed."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.core import validate
from pp_bandits.core.contracts import Environment, State
from pp_bandits.core.digits import Extents
from pp_bandits.core.records import LIMIT, OPEN, Context, Observation, Problem, blank_rows, row_at
from pp_bandits.core.trees import pytree
from pp_bandits.kernels.lockstep import when
from pp_bandits.kernels.random import fork
from pp_bandits.kernels.sums import Sum
from pp_bandits.run.learner import Learner, Learning, Step, Streams
from pp_bandits.run.tracing import FittedRows, TracedEnvironment, traced_environment

_TOTALS = "regret", "realised_regret", "total_reward"


def prepare_environment(env: Environment, steps: int) -> tuple[TracedEnvironment, Problem]:
    """The environment as it is at this moment, as data, and the problem that it sets."""
    validate.instance("the environment", env, Environment)
    name = type(env).__name__
    n_arms = validate.whole(f"{name}.n_arms", getattr(env, "n_arms", None))
    n_features = validate.whole(f"{name}.n_features", env.n_features, low=0)
    data = traced_environment(env)
    of_arms = 0 if data.round.arm_x is None else data.round.arm_x.shape[1]
    names = (*validate.names(f"{name}.arm_names", env.arm_names, n_arms, ""),)
    validate.row_names(f"{name}.feature_names", env.feature_names, n_features, of_arms)
    if env.max_steps is not None and steps > env.max_steps:
        raise ValueError(f"steps is {steps:,}, but the environment has {env.max_steps:,} rows")
    width = n_features + of_arms
    problem = Problem(n_arms=n_arms, n_features=width, capacity=steps, n_arm_features=of_arms)
    return data, replace(problem, arm_names=names)


class _Trial(NamedTuple):
    """What a trial's summary needs, however sparsely its steps are recorded."""

    pulls: Array
    means: Sum


class _Carry(NamedTuple):
    env: State
    totals: dict[str, Sum]
    best_pulls: Array
    first_fault: Array
    extents: Extents
    trial: _Trial | None


@pytree("env", "learner", "stops")
@dataclass(frozen=True, eq=False)
class Loop:
    env: TracedEnvironment
    learner: Learner
    steps: int
    record_every: int
    propensity_draws: int
    delay: int = 0
    as_trial: bool = False
    stops: Any = None
    """Numbers of outcomes, up to `steps`, after which the policy is inspected."""

    def __call__(self, seeds: Array) -> tuple[dict[str, Any], list[FittedRows]]:
        """The runs of these seeds, and the rows for an audit of the first."""
        if len(seeds) == 1:
            runs, found = self.run(seeds[0])
            return jax.tree.map(lambda each: each[None], runs), found
        runs, found = jax.vmap(self.run)(seeds)
        return runs, jax.tree.map(lambda each: each[0], found)

    def run(self, seed: Array) -> tuple[dict[str, Any], list[Any]]:
        """The records of the policy and of the rounds, how it ended, and its first bad step."""
        keys, learner, zero = Streams.of(seed), self.learner, jnp.zeros((), jnp.int32)
        n_arms, delay = learner.problem.n_arms, min(self.delay, self.steps)
        totals = {name: Sum.zeros() for name in _TOTALS}
        trial = _Trial(jnp.zeros(n_arms, jnp.int32), Sum.zeros((n_arms,)))
        unmet = jnp.full(learner.problem.n_features, -jnp.inf, float)
        extents = Extents(unmet, unmet, *jnp.zeros(3))
        carry = _Carry(self.env.init(keys.env_init), totals, zero, zero + self.steps, extents, None)
        carry = carry._replace(trial=trial) if self.as_trial else carry
        state, play = learner.start(keys), jax.jit(self._play)
        n_records = -(-self.steps // self.record_every)
        shapes = jax.eval_shape(play, state, carry, zero, keys)[2]
        records = jax.tree.map(lambda s: jnp.zeros((n_records, *s.shape), s.dtype), shapes)
        # The latest rows: those whose rewards are yet to come, or all if they will be inspected.
        room = delay + 1 if self.stops is None else self.steps + 1
        latest = blank_rows(learner.problem.n_features, room) if room > 1 else None

        def turn(now: Learning, before: Any) -> tuple[Learning, Any]:
            t = before[0]

            def act(so_far: Any) -> tuple[Any, Observation]:
                after, row, record = play(now, so_far[0], t, keys)
                # Each slot is overwritten until its last step, so any spacing needs no branch.
                kept = _put(so_far[1], record, t // self.record_every)
                return (after, kept, so_far[2] and _put(so_far[2], row, t % room)), row

            if not delay:
                after, row = act(before[1])
                return learner.observe(now, row), (t + 1, after)
            # The last turns play no round, and only deliver the rewards that are still due.
            after = when(t < self.steps, lambda so_far: act(so_far)[0], before[1])
            due = row_at(after[2], (t - delay) % room)
            return when(t >= delay, lambda s: learner.observe(s, due), now), (t + 1, after)

        start, turns = (zero, (carry, records, latest)), self.steps + delay
        seen = None
        if self.stops is not None:
            (state, last), seen = self._with_stops(state, start, turn, keys)
        elif learner.block and not delay:
            state, last = learner.run_counted(state, start, turn, turns, keys)
        else:
            state, last = learner.run(state, start, turn, lambda c: c[0] < turns, keys)
        end, records, latest = last[1]
        ending = {
            "health": learner.closing_health(state, keys),
            "outcome": self._outcome(state, end.trial) if end.trial else {},
            "fault": end.first_fault,
            "extents": end.extents,
            "truth": self.env.truth(carry.env),
        }
        ending |= {"inspected": (seen, latest)} if seen else {}
        return records | ending, learner.policy.fitted_rows(state.policy)

    def _with_stops(self, state: Learning, start: Any, turn: Step, keys: Streams) -> Any:
        """The same run in legs, and what `inspect` finds at the end of each."""
        learner, delay = self.learner, min(self.delay, self.steps)

        def leg(both: tuple[Learning, Any], stop: Array) -> Any:
            ends = stop == self.steps
            after = learner.run(*both, turn, lambda c: c[0] < stop + delay, keys, ends=ends)
            key, inspect = fork(fork(keys.refits, 2**31 - 2), stop), learner.policy.inspect
            return after, inspect(after[0].policy, key) if inspect else None

        return lax.scan(leg, (state, start), self.stops)

    def _play(
        self, state: Learning, carry: _Carry, t: Array, keys: Streams
    ) -> tuple[_Carry, Observation, dict[str, Any]]:
        learner, policy = self.learner, self.learner.policy
        # After a history, a seed goes on where it left off, and does not bring the same luck again.
        number = t + (learner.history[1] if learner.history else 0)
        env_state, now = self.env.step(carry.env, t, fork(keys.rounds, number))
        x, rewards, means = (jnp.asarray(part, float) for part in (now.x, now.rewards, now.means))
        context = Context(x=x, available=now.available, arm_x=now.arm_x)
        shown = Context(x=means, available=now.available) if learner.sees_means else context
        shown = replace(shown, pending=number - state.n_rows) if self.delay else shown
        key = keys.choice(number, state.n_rows if self.delay else number)
        choice = learner.act(state, shown, key, self.propensity_draws)
        offered = means if now.available is None else jnp.where(now.available, means, -jnp.inf)
        arm, best_arm = choice.arm, offered.argmax().astype(jnp.int32)
        reward, top, prob = rewards[arm], offered[best_arm], choice.prob.astype(float)
        gap = top - offered[arm]
        row = Observation(x=context.row(arm), arm=arm, reward=reward, prob=prob)
        # An arm that is not on offer leaves a gap that is not finite.
        valid = (arm >= 0) & (arm < len(means)) & learner.accepts(state, reward)
        valid &= jnp.isfinite(row.x).all() & jnp.isfinite(gap)
        first_fault = jnp.minimum(carry.first_fault, jnp.where(valid, self.steps, t))
        # A success is exact, however near to 1 its chance was.
        noise = jnp.where(reward == 1, 0, abs(reward - offered[arm]))
        met = Extents(row.x, -row.x, abs(top), top - means.min(), noise)
        extents = jax.tree.map(jnp.maximum, carry.extents, met)

        terms = dict(zip(_TOTALS, (gap, rewards[best_arm] - reward, reward), strict=True))
        own, was_best, trial = {"arm": arm, "reward": reward, "prob": prob}, gap == 0, carry.trial
        if trial:
            # Runs in lockstep all go on, so one that has stopped is only left out of the record.
            ending = learner.ending(state)
            played = (ending == OPEN) | (ending == LIMIT)
            terms = {name: jnp.where(played, term, 0) for name, term in terms.items()}
            own = {n: jnp.where(played, v, -1 if n == "arm" else jnp.nan) for n, v in own.items()}
            pulled = jnp.arange(len(means), dtype=jnp.int32) == own["arm"]
            trial = _Trial(trial.pulls + pulled.astype(jnp.int32), trial.means.add(means))
            was_best &= played
        totals = {name: total.add(terms[name]) for name, total in carry.totals.items()}
        best_pulls = carry.best_pulls + was_best.astype(jnp.int32)
        own |= {name: total.value for name, total in totals.items()} | {"best_pulls": best_pulls}
        shared = {"best_arm": best_arm}
        (shared if now.arm_x is None else own)["x"] = row.x
        if now.available is not None:
            shared["available"] = now.available
        own = _joined(own, policy.quantities(state.policy))
        record = {"policy": own, "round": _joined(shared, now.info)}
        return _Carry(env_state, totals, best_pulls, first_fault, extents, trial), row, record

    def _outcome(self, state: Learning, trial: _Trial) -> dict[str, Array]:
        winner, means = self.learner.winner(state), trial.means.value
        right = (winner >= 0) & ((means >= means[winner]).sum() == 1)
        size, is_right = trial.pulls.sum(dtype=jnp.int32), right.astype(jnp.int32)
        found = {"size": size, "winner": winner, "right_winner": is_right, "pulls": trial.pulls}
        own, ending = self.learner.policy.outcome(state.policy), self.learner.ending(state)
        own = {"chosen": winner} | own | {"ending": jnp.where(ending == OPEN, LIMIT, ending)}
        if "estimate" in own:
            error = own["estimate"] - means[own["chosen"]] / self.steps
            own["estimate_error"] = error.astype(float)
        return _joined(found, own)


def _put(series: Any, values: Any, slot: Array) -> Any:
    return jax.tree.map(lambda a, v: lax.dynamic_update_index_in_dim(a, v, slot, 0), series, values)


def _joined(ours: dict[str, Array], theirs: dict[str, Array]) -> dict[str, Array]:
    if taken := sorted(set(ours) & set(theirs)):
        raise ValueError(f"runs already record {taken[0]!r}; give that entry another name")
    return ours | theirs
