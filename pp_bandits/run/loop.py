"""One run of one policy, as a pure function of its seed."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.core.contracts import Choice, Environment, Observation, Policy, Problem, State
from pp_bandits.kernels.random import fork, seed_key
from pp_bandits.kernels.sums import Sum


class Streams(NamedTuple):
    """A seed's keys. They do not depend on the policy, so policies meet the same rounds."""

    env_init: Array
    rounds: Array
    policy_init: Array
    choices: Array
    refits: Array

    @classmethod
    def of(cls, seed: Any) -> "Streams":
        return cls(*(fork(seed_key(seed), index) for index in range(5)))


def choose(policy: Policy, state: State, x: Array, key: Array, n_arms: int, draws: int) -> Choice:
    """The policy's choice. Where it gives no probabilities, `draws` repeats of it supply them.

    The arm is one of those repeats, so its share of them is its true chance given the set.
    """
    choice = policy.choose(state, x, key)
    arm = jnp.asarray(choice.arm, jnp.int32)
    if choice.probs is not None or not draws:
        return Choice(arm=arm, probs=choice.probs)
    others = jax.vmap(lambda i: policy.choose(state, x, fork(fork(key, 2**31 - 1), i)).arm)
    arms = jnp.append(arm, others(jnp.arange(draws - 1)))
    return Choice(arm=arm, probs=(arms == jnp.arange(n_arms)[:, None]).sum(1) / draws)


class _Carry(NamedTuple):
    env: State
    policy: State
    totals: dict[str, Sum]
    best_pulls: Array
    first_fault: Array
    records: Any


@dataclass(frozen=True)
class Loop:
    env: Environment
    policy: Policy
    steps: int
    record_every: int
    propensity_draws: int

    @property
    def problem(self) -> Problem:
        env = self.env
        return Problem(n_arms=env.n_arms, n_features=env.n_features, capacity=self.steps)

    def __call__(self, seed: Array) -> dict[str, Any]:
        """What was recorded of the policy and of the rounds, its health, and its first bad step."""
        keys, every = Streams.of(seed), int(self.policy.refit_every)
        totals = {name: Sum.zeros() for name in ("regret", "realised_regret", "total_reward")}
        carry = _Carry(
            self.env.init(keys.env_init),
            self.policy.init(self.problem, keys.policy_init),
            totals,
            best_pulls=jnp.zeros((), jnp.int32),
            first_fault=jnp.full((), self.steps, jnp.int32),
            records=None,
        )
        play = jax.jit(self._play)
        n_records = -(-self.steps // self.record_every)
        shapes = jax.eval_shape(play, carry, jnp.int32(0), keys)[1]
        empty = jax.tree.map(lambda s: jnp.zeros((n_records, *s.shape), s.dtype), shapes)

        def step(t: Array, before: _Carry) -> _Carry:
            after, record = play(before._replace(records=None), t, keys)

            # Each slot is overwritten until its last step, so any spacing needs no branch.
            def put(series: Array, value: Array) -> Array:
                return lax.dynamic_update_index_in_dim(series, value, t // self.record_every, 0)

            return after._replace(records=jax.tree.map(put, before.records, record))

        def block(before: _Carry, start: Array) -> tuple[_Carry, None]:
            fresh = before._replace(
                policy=self.policy.refit(before.policy, fork(keys.refits, start))
            )
            if every == 1:
                return step(start, fresh), None
            return lax.fori_loop(start, jnp.minimum(start + every, self.steps), step, fresh), None

        starts = jnp.arange(0, self.steps, every, dtype=jnp.int32)
        end, _ = lax.scan(block, carry._replace(records=empty), starts)
        return end.records | {"health": self.policy.health(end.policy), "fault": end.first_fault}

    def _play(self, carry: _Carry, t: Array, keys: Streams) -> tuple[_Carry, dict[str, Any]]:
        policy, n_arms = self.policy, self.env.n_arms
        env_state, now = self.env.step(carry.env, t, fork(keys.rounds, t))
        x, rewards, means = (jnp.asarray(part, float) for part in (now.x, now.rewards, now.means))
        shown = means if policy.sees_means else x
        key = fork(keys.choices, t)
        choice = choose(policy, carry.policy, shown, key, n_arms, self.propensity_draws)
        arm, best_arm = choice.arm, means.argmax().astype(jnp.int32)
        reward, gap, prob = rewards[arm], means[best_arm] - means[arm], choice.prob.astype(float)
        state = policy.update(carry.policy, Observation(x=x, arm=arm, reward=reward, prob=prob))

        terms = {
            "regret": gap,
            "realised_regret": rewards[best_arm] - reward,
            "total_reward": reward,
        }
        totals = {name: total.add(terms[name]) for name, total in carry.totals.items()}
        best_pulls = carry.best_pulls + (gap == 0)
        valid = (arm >= 0) & (arm < n_arms) & policy.accepts(state, reward)
        valid &= jnp.isfinite(x).all() & jnp.isfinite(gap)
        first_fault = jnp.minimum(carry.first_fault, jnp.where(valid, self.steps, t))
        own = {name: total.value for name, total in totals.items()}
        own |= {"best_pulls": best_pulls, "arm": arm, "reward": reward, "prob": prob}
        record = {"policy": own, "round": {"x": x, "best_arm": best_arm, **now.info}}
        return _Carry(env_state, state, totals, best_pulls, first_fault, None), record
