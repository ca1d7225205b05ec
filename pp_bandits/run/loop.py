"""One run of one policy, as a pure function of its seed."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.core import validate
from pp_bandits.core.contracts import Environment, State
from pp_bandits.core.records import Context, Observation, Problem
from pp_bandits.core.settings import is_data, pytree, snapshot
from pp_bandits.kernels.random import fork
from pp_bandits.kernels.sums import Sum
from pp_bandits.run.foreign import evidence, traced_environment
from pp_bandits.run.learner import Learner, Learning, Streams


def prepare_environment(env: Environment, steps: int) -> tuple[Environment, Problem]:
    """The environment as it is at this moment, as data, and the problem that it sets."""
    validate.instance("the environment", env, Environment)
    name = type(env).__name__
    n_arms = validate.whole(f"{name}.n_arms", getattr(env, "n_arms", None))
    n_features = validate.whole(f"{name}.n_features", env.n_features, low=0)
    validate.names(f"{name}.arm_names", env.arm_names, n_arms, "")
    validate.names(f"{name}.feature_names", env.feature_names, n_features, "")
    if env.max_steps is not None and steps > env.max_steps:
        raise ValueError(f"steps is {steps:,}, but the environment has {env.max_steps:,} rows")
    problem = Problem(n_arms=n_arms, n_features=n_features, capacity=steps)
    return snapshot(env) if is_data(env) else traced_environment(env), problem


class _Carry(NamedTuple):
    t: Array
    env: State
    totals: dict[str, Sum]
    best_pulls: Array
    first_fault: Array
    records: Any


@pytree("env", "learner")
@dataclass(frozen=True, eq=False)
class Loop:
    env: Environment
    learner: Learner
    steps: int
    record_every: int
    propensity_draws: int

    def __call__(self, seeds: Array) -> tuple[dict[str, Any], list[Any]]:
        """The runs of these seeds, and the evidence for an audit of the first."""
        runs, found = jax.vmap(self.run)(seeds)
        return runs, jax.tree.map(lambda each: each[0], found)

    def run(self, seed: Array) -> tuple[dict[str, Any], list[Any]]:
        """What was recorded of the policy and of the rounds, its health, and its first bad step."""
        keys, learner, zero = Streams.of(seed), self.learner, jnp.zeros((), jnp.int32)
        totals = {name: Sum.zeros() for name in ("regret", "realised_regret", "total_reward")}
        carry = _Carry(zero, self.env.init(keys.env_init), totals, zero, zero + self.steps, None)
        state, play = learner.start(keys), jax.jit(self._play)
        n_records = -(-self.steps // self.record_every)
        shapes = jax.eval_shape(play, state, carry, keys)[2]
        empty = jax.tree.map(lambda s: jnp.zeros((n_records, *s.shape), s.dtype), shapes)

        def turn(now: Learning, before: _Carry) -> tuple[Learning, _Carry]:
            now, after, record = play(now, before._replace(records=None), keys)

            # Each slot is overwritten until its last step, so any spacing needs no branch.
            def put(series: Array, value: Array) -> Array:
                slot = before.t // self.record_every
                return lax.dynamic_update_index_in_dim(series, value, slot, 0)

            return now, after._replace(records=jax.tree.map(put, before.records, record))

        state, end = learner.run(
            state, carry._replace(records=empty), turn, lambda now: now.t < self.steps, keys
        )
        ending = {"health": learner.closing_health(state, keys), "fault": end.first_fault}
        return end.records | ending, evidence(learner.policy, state.policy)

    def _play(
        self, state: Learning, carry: _Carry, keys: Streams
    ) -> tuple[Learning, _Carry, dict[str, Any]]:
        learner, t = self.learner, carry.t
        env_state, now = self.env.step(carry.env, t, fork(keys.rounds, t))
        x, rewards, means = (jnp.asarray(part, float) for part in (now.x, now.rewards, now.means))
        context = Context(x=means if learner.sees_means else x)
        choice = learner.act(state, context, fork(keys.choices, t), self.propensity_draws)
        arm, best_arm = choice.arm, means.argmax().astype(jnp.int32)
        reward, gap, prob = rewards[arm], means[best_arm] - means[arm], choice.prob.astype(float)
        state = learner.observe(state, Observation(x=x, arm=arm, reward=reward, prob=prob))

        terms = {
            "regret": gap,
            "realised_regret": rewards[best_arm] - reward,
            "total_reward": reward,
        }
        totals = {name: total.add(terms[name]) for name, total in carry.totals.items()}
        best_pulls = carry.best_pulls + (gap == 0).astype(jnp.int32)
        valid = (arm >= 0) & (arm < len(means)) & learner.policy.accepts(state.policy, reward)
        valid &= jnp.isfinite(x).all() & jnp.isfinite(gap)
        first_fault = jnp.minimum(carry.first_fault, jnp.where(valid, self.steps, t))
        own = {name: total.value for name, total in totals.items()}
        own |= {"best_pulls": best_pulls, "arm": arm, "reward": reward, "prob": prob}
        shared = {"x": x, "best_arm": best_arm}
        if taken := sorted(set(now.info) & set(shared)):
            raise ValueError(f"runs already record {taken[0]!r}; give that entry another name")
        record = {"policy": own, "round": shared | now.info}
        return state, _Carry(t + 1, env_state, totals, best_pulls, first_fault, None), record
