"""Drive a policy along a log: its probabilities, and its replays by rejection sampling."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array, lax
from numpy.typing import NDArray

from pp_bandits.core import validate
from pp_bandits.core.contracts import Observation, Policy, Problem, State
from pp_bandits.core.settings import remembered
from pp_bandits.execute.batches import compile_options, executable, in_parallel
from pp_bandits.io.logs import no_rows, padded_rows, row_at
from pp_bandits.kernels.random import fork
from pp_bandits.run.agent import Agent
from pp_bandits.run.check import check_policy, rejected_reward, warn_of_health
from pp_bandits.run.loop import Streams, choose
from pp_bandits.run.stepwise import stepwise_for

WEIGHT_DRAWS = 64
RESAMPLED_LOGS, REPLAYS_A_RESAMPLE = 20, 4


def probabilities(policy: Policy | Agent, problem: Problem, log: xr.Dataset) -> Any:
    """Check the policy; then each arm's chance in each row, or None if the policy learns."""
    if isinstance(policy, Agent):
        theirs, ours = (each["arm_name"].values.tolist() for each in (policy.log, log))
        if len(theirs) != len(ours):
            raise ValueError(f"the agent's arms are {theirs}, but the log's are {ours}")
        validate.same_order("arms", theirs, ours)
        validate.same_order("features", policy._feature_names, log["feature"].values.tolist())
        contexts, state = policy._contexts(log["x"].values, 0), policy._current()
        return policy._programs.choose(state, contexts, 0, np.uint32(0), WEIGHT_DRAWS)[1]
    check_policy(policy, problem)
    programs = stepwise_for(policy, problem)
    if (bad := rejected_reward(policy, problem, np.unique(log["reward"].values))) is not None:
        validate.supported(log["reward"].values, log["reward"].values != bad)
    if policy.learns:
        return None
    state = programs.start(np.uint32(0))
    return programs.choose(state, log["x"].values, 0, np.uint32(0), WEIGHT_DRAWS)[1]


def replays(
    name: str,
    policy: Policy,
    problem: Problem,
    log: xr.Dataset,
    prob: Any,
    seeds: Any,
    shuffle: bool,
) -> tuple[list[NDArray[Any]], list[list[NDArray[Any]]]]:
    """The rows that each seed accepted; and for a learner, those of replays of resampled logs."""
    run = _compiled(policy, problem)
    rows, x64 = jax.device_put(padded_rows(log, problem.capacity)), jax.enable_x64.value

    def once(source: NDArray[Any], seed: np.uint32) -> tuple[NDArray[Any], Any]:
        generator = np.random.default_rng(seed)
        # Thinning gives every arm, in every context, the same chance of being on offer.
        offered = source[generator.random(len(source)) * prob[source] <= prob.min()]
        if shuffle:
            generator.shuffle(offered)
        order = np.resize(offered, problem.capacity).astype(np.int32)
        with jax.enable_x64(x64):
            matched, health = run(rows, order, np.int32(len(offered)), seed)
        return offered[matched[: len(offered)]], health

    def job(number: int, device: Any) -> tuple[int, Any]:
        if number < len(seeds):
            return number, once(np.arange(len(prob)), seeds[number])
        generator = np.random.default_rng([seeds[0], number - len(seeds) + 1])
        source = np.sort(generator.integers(len(prob), size=len(prob)))
        others = generator.integers(2**32, size=REPLAYS_A_RESAMPLE, dtype=np.uint32)
        return number, [once(source, seed)[0] for seed in others]

    numbers = range(len(seeds) + RESAMPLED_LOGS * policy.learns)
    done = dict(in_parallel([functools.partial(job, number) for number in numbers]))
    found = [done[number] for number in numbers]
    taken, health = zip(*found[: len(seeds)], strict=True)
    warn_of_health(name, jax.tree.map(lambda *counts: np.array(counts), *health))
    return list(taken), found[len(seeds) :]


@remembered
def _compiled(policy: Policy, problem: Problem) -> Any:
    """One replay. Seeds accept different rows, so they run on threads rather than under vmap."""

    def run(rows: Observation, order: Array, n: Array, seed: Array) -> Any:
        keys = Streams.of(seed)

        def offer(state: State, at: Array) -> tuple[Array, Observation]:
            row = row_at(rows, order[at])
            choice = choose(policy, state, row.x, fork(keys.choices, at), problem.n_arms, 0)
            prob = choice.prob.astype(float)
            return choice.arm == row.arm, Observation(
                x=row.x, arm=row.arm, reward=row.reward, prob=prob
            )

        def next_match(state: State, at: Array, wanted: Any = True) -> Array:
            return lax.while_loop(
                lambda i: wanted & (i < n) & ~offer(state, i)[0], lambda i: i + 1, at
            )

        def accept(carry: Any) -> Any:
            state, at, matched, left = carry
            state = policy.update(state, offer(state, at)[1])
            return state, next_match(state, at + 1, left > 1), matched.at[at].set(True), left - 1

        def block(carry: Any) -> Any:
            state, at, matched = carry
            state = policy.refit(state, fork(keys.refits, at))
            start = state, next_match(state, at), matched, policy.refit_every
            return lax.while_loop(lambda c: (c[1] < n) & (c[3] > 0), accept, start)[:3]

        start = policy.init(problem, keys.policy_init), jnp.int32(0), jnp.zeros(len(order), bool)
        state, _, matched = lax.while_loop(lambda carry: carry[1] < n, block, start)
        return matched, policy.health(state)

    rows, order = (
        no_rows(problem.n_features, problem.capacity),
        np.zeros(problem.capacity, np.int32),
    )
    return executable(jax.jit(run).lower(rows, order, np.int32(0), np.uint32(0)), compile_options())
