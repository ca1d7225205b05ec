"""A policy's methods, compiled once for any number of rows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from pp_bandits.core import validate
from pp_bandits.core.contracts import Observation, Policy, Problem, State
from pp_bandits.core.settings import remembered
from pp_bandits.io.logs import row_at
from pp_bandits.kernels.random import fork
from pp_bandits.run.loop import Streams, choose

CHUNK = 128


class Stepwise:
    """Keys and the refit schedule are those of a simulated run with the same seed."""

    def __init__(self, policy: Policy, problem: Problem) -> None:
        if policy.sees_means:
            raise ValueError("an oracle needs the true means, so it runs only in pb.simulate")
        self.policy, self.problem = policy, problem
        self.start = jax.jit(self._start)
        self.feed = jax.jit(self._feed, donate_argnums=0)
        self._accepts = jax.jit(lambda state, rewards: policy.accepts(state, rewards))
        self._choose = jax.jit(self._choose_chunk, static_argnums=5)

    def require_support(self, state: State, rewards: NDArray[Any]) -> None:
        chunks = np.resize(rewards, (-(-len(rewards) // CHUNK), CHUNK))
        accepted = np.ravel([self._accepts(state, chunk) for chunk in chunks])
        validate.supported(rewards, accepted[: len(rewards)])

    def choose(
        self, state: State, contexts: NDArray[Any], first: int, seed: Any, draws: int
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """An arm and all arms' probabilities for each context, as choices `first` and on."""
        n_arms = self.problem.n_arms
        arms, probs = np.zeros(len(contexts), int), np.zeros((len(contexts), n_arms))
        for start in range(0, len(contexts), CHUNK):
            span, number = slice(start, start + CHUNK), np.uint32((first + start) % 2**32)
            count = len(arms[span])
            chunk = np.resize(contexts[span], (CHUNK, self.problem.n_features))
            found = self._choose(state, chunk, number, count, seed, draws)
            arms[span], probs[span] = (np.asarray(part)[:count] for part in found)
        if ((arms < 0) | (arms >= n_arms)).any():
            raise ValueError(f"the policy chose an arm outside 0 to {n_arms - 1}")
        return arms, probs

    def _start(self, seed: Array) -> State:
        keys = Streams.of(seed)
        return self.policy.refit(
            self.policy.init(self.problem, keys.policy_init), fork(keys.refits, 0)
        )

    def _feed(
        self, state: State, rows: Observation, first: Array, count: Array, seed: Array
    ) -> tuple[State, dict[str, Array]]:
        policy, refits = self.policy, Streams.of(seed).refits

        def learn(index: Array, before: State) -> State:
            after, seen = policy.update(before, row_at(rows, index)), first + index + 1
            due = seen % policy.refit_every == 0
            return lax.cond(due, lambda s: policy.refit(s, fork(refits, seen)), lambda s: s, after)

        state = lax.fori_loop(0, count, learn, state)
        return state, policy.health(state)

    def _choose_chunk(
        self, state: State, contexts: Array, first: Array, count: Array, seed: Array, draws: int
    ) -> tuple[Array, Array]:
        n_arms, choices = self.problem.n_arms, Streams.of(seed).choices

        def one(index: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
            key = fork(choices, first + index.astype(jnp.uint32))
            choice = choose(self.policy, state, contexts[index], key, n_arms, draws)
            return found[0].at[index].set(choice.arm), found[1].at[index].set(choice.probs)

        return lax.fori_loop(
            0, count, one, (jnp.zeros(CHUNK, jnp.int32), jnp.zeros((CHUNK, n_arms)))
        )


stepwise_for = remembered(Stepwise)
