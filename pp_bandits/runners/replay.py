"""What policies would have earned on a log."""

import functools
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array, lax
from numpy.typing import NDArray

from pp_bandits import validate
from pp_bandits.contracts import Observation, Policy, Problem, State
from pp_bandits.errors import HealthWarning
from pp_bandits.kernels.random import fork
from pp_bandits.logs import bucket, checked_log, no_rows, padded_rows, row_at
from pp_bandits.runners import estimators
from pp_bandits.runners.agent import Agent
from pp_bandits.runners.batches import compile_options, executable, in_parallel
from pp_bandits.runners.check import check_policy, rejected_reward, warn_of_health
from pp_bandits.runners.estimators import Estimate
from pp_bandits.runners.loop import Streams, choose
from pp_bandits.runners.stepwise import stepwise_for
from pp_bandits.settings import describe, provenance, remembered

ESTIMATORS = ("replay", "ips", "snips", "dr")
MIN_ROWS, MIN_EVENTS = 100, 10
WEIGHT_DRAWS = 64
RESAMPLED_LOGS, REPLAYS_A_RESAMPLE = 20, 4


def replay(
    log: xr.Dataset,
    policies: Mapping[str, Policy | Agent],
    *,
    seeds: int | Iterable[int] = 20,
    uniform: bool = False,
    shuffle: bool = True,
) -> xr.Dataset:
    """Estimate each policy's mean reward a step from logged decisions.

    A policy is replayed by rejection sampling, learning as it goes. One that does not learn, or a
    trained `Agent`, which is left as it is, gets IPS, self-normalised and doubly robust estimates.

    Args:
        uniform: declare that the log chose among its arms uniformly, in place of its `prob`.
        shuffle: give each seed its own order of rows. Turn it off if the order matters.

    Returns:
        Over (policy, estimator): `value`, `se`, a 95% interval `lower` to `upper`, and `ess`, NaN
        where an estimator does not apply. Over policy: rows `accepted` in a replay, and `reliable`.
    """
    log, seed_list = checked_log(log), validate.seed_list(seeds)
    policies = validate.named_policies(policies)
    n_rows, n_arms = validate.whole("the number of rows", log.sizes["step"]), log.sizes["arm_name"]
    x, arm, reward = (log[name].values for name in ("x", "arm", "reward"))
    prob = propensities(log, uniform)
    problem = Problem(n_arms=n_arms, n_features=x.shape[1], capacity=bucket(n_rows))
    frozen = {name: _probabilities(policy, problem, log) for name, policy in policies.items()}
    binary = bool(np.isin(reward, (0, 1)).all())
    predicted = functools.cache(lambda: estimators.predicted_rewards(x, arm, reward, n_arms))

    table, accepted, faults = [], [], {}
    for name, policy in policies.items():
        found = dict.fromkeys(ESTIMATORS, Estimate())
        taken: list[NDArray[Any]] = []
        if isinstance(policy, Policy):
            taken, resampled = _replays(name, policy, problem, log, prob, seed_list, shuffle)
            found["replay"] = estimators.from_replays(taken, resampled, reward)
        accepted.append(np.mean([len(rows) for rows in taken]) if taken else np.nan)
        rows, coverage = accepted[-1], accepted[-1] / (n_rows * prob.min())
        if (probs := frozen[name]) is not None:
            logged = np.arange(n_rows), arm
            weights = probs[logged] / prob
            found["ips"] = estimators.ips(weights, reward)
            found["snips"] = estimators.snips(weights, reward)
            on_policy = (probs * predicted()).sum(1)
            found["dr"] = estimators.doubly_robust(weights, reward, on_policy, predicted()[logged])
            rows, coverage = found["ips"].ess, weights.mean()
        if fault := _too_little(float(rows), coverage, reward.mean() if binary else None):
            faults[name] = fault
        dof = RESAMPLED_LOGS - 1 if probs is None else np.inf
        table.append(
            [[*e, *estimators.interval(e, binary=binary, dof=dof)] for e in found.values()]
        )

    warning = ""
    if faults:
        causes = "; ".join(f"{name} {fault}" for name, fault in faults.items())
        warning = f"this log is too small to rank policies, or overlaps them too little: {causes}"
        warnings.warn(warning, HealthWarning, stacklevel=2)
    columns = zip(
        ("value", "se", "ess", "lower", "upper"), np.transpose(table, (2, 0, 1)), strict=True
    )
    result = xr.Dataset(
        {name: (("policy", "estimator"), values) for name, values in columns},
        {"policy": list(policies), "estimator": list(ESTIMATORS)},
        provenance() | {"rows": n_rows, "seeds": len(seed_list), "warning": warning},
    )
    return result.assign(
        accepted=("policy", accepted),
        reliable=("policy", [name not in faults for name in policies]),
    ).assign_coords(settings=("policy", [describe(policy) for policy in policies.values()]))


def propensities(log: xr.Dataset, uniform: bool) -> NDArray[Any]:
    prob, even = log["prob"].values, 1 / log.sizes["arm_name"]
    if uniform:
        if (abs(prob / even - 1) > 0.02).any():
            raise ValueError("the log is declared uniform, but its own probabilities are not")
        return np.full(len(prob), even)
    if np.isnan(prob).any():
        raise ValueError(
            f"the log has no propensity at row {np.isnan(prob).argmax()}; give the probability of "
            "each logged arm (for a simulated Thompson run, simulate with propensity_draws=200), "
            "or declare the log uniform if it was (uniform=True)"
        )
    return prob


def _too_little(rows: float, coverage: float, event_rate: float | None) -> str:
    """Why an estimate resting on this many rows is unreliable, if it is."""
    if rows < MIN_ROWS:
        return f"rests on about {rows:.0f} rows"
    if event_rate is not None and (events := rows * min(event_rate, 1 - event_rate)) < MIN_EVENTS:
        return f"can expect only about {events:.0f} of the rarer outcome at the log's rate"
    if abs(coverage - 1) > 0.05 + 4 / np.sqrt(rows):
        return f"matches the log {coverage:.2f} times as often as the propensities imply"
    return ""


def _probabilities(policy: Policy | Agent, problem: Problem, log: xr.Dataset) -> Any:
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


def _replays(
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
