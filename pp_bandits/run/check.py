"""Check an environment or a policy against its contract, and explain any breach."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pp_bandits.core import validate
from pp_bandits.core.conformance import has_shape, is_choice, same_structure
from pp_bandits.core.contracts import (
    Choice,
    Environment,
    Observation,
    Policy,
    Problem,
    Round,
    State,
)
from pp_bandits.core.errors import HealthWarning, explained
from pp_bandits.core.settings import remembered
from pp_bandits.kernels.random import fork
from pp_bandits.model.analysis import run_now
from pp_bandits.run.loop import Loop, Streams

TRIAL_STEPS = 64


def check(policy: Policy, env: Environment) -> None:
    """Raise a ValueError that says what is wrong with a policy, its parts or an environment.

    It checks types, shapes and state, then runs a few steps to check values and purity.
    """
    steps = min(TRIAL_STEPS, getattr(env, "max_steps", None) or TRIAL_STEPS)
    check_pair(policy, env, steps)
    loop = Loop(env, policy, steps, record_every=1, propensity_draws=0)
    # Two separate traces: Python's or NumPy's randomness is frozen into each.
    first, second = (run_now(lambda seed: loop(seed), np.uint32(0)) for _ in range(2))
    name = type(policy).__name__
    if first["fault"] < steps:
        raise fault(name, env, 0, int(first["fault"]), first["policy"]["arm"][first["fault"]])
    rounds = [_sample_rounds(env), _rounds(env), _rounds(env)]
    for results, owner in ((rounds, f"{type(env).__name__}.step"), ([first, second], name)):
        each_leaf = zip(*map(jax.tree.leaves, results), strict=True)
        if not all(np.array_equal(a, b, equal_nan=True) for a, *rest in each_leaf for b in rest):
            raise ValueError(
                f"{owner} gave two results for one seed; draw all randomness from `key`, and keep "
                "whatever changes in the state"
            )
    _check_probabilities(policy, loop.problem, first["round"]["x"][0])
    warn_of_health(name, first["health"])


def check_pair(policy: Policy, env: Environment, steps: int) -> None:
    """The quick checks that precede every simulation."""
    validate.instance("the environment", env, Environment)
    sample = _sample_rounds(env)
    if env.max_steps is not None and steps > env.max_steps:
        raise ValueError(f"steps is {steps:,}, but the environment has {env.max_steps:,} rows")
    problem = Problem(n_arms=env.n_arms, n_features=env.n_features, capacity=steps)
    check_policy(policy, problem)
    if (bad := rejected_reward(policy, problem, np.unique(sample.rewards))) is not None:
        raise ValueError(
            f"{type(env).__name__} gives the reward {bad:g}, which is outside the support of the "
            "policy's model"
        )


@remembered
def rejected_reward(policy: Policy, problem: Problem, rewards: Any) -> float | None:
    """The first of these rewards that the policy cannot learn from."""

    def judge(values: Array) -> Array:
        return policy.accepts(policy.init(problem, Streams.of(0).policy_init), values)

    accepted = run_now(judge, rewards)
    return None if accepted.all() else float(rewards[accepted.argmin()])


def fault(name: str, env: Environment, seed: int, step: int, arm: Any = None) -> ValueError:
    cause = (
        f"chose arm {arm}, but the arms are numbered 0 to {env.n_arms - 1}"
        if arm is not None and not 0 <= arm < env.n_arms
        else "met a feature or mean that is not finite, a reward outside its model's support, or "
        f"chose an arm outside 0 to {env.n_arms - 1}"
    )
    return ValueError(f"at step {step + 1} of seed {seed}, {name} {cause}")


def warn_of_health(name: str, health: dict[str, Any]) -> None:
    troubles = [
        f"{int(np.sum(counts)):,} {kind.replace('_', ' ')} in {np.count_nonzero(counts):,} of "
        f"{np.size(counts):,} runs"
        for kind, counts in health.items()
        if np.any(counts)
    ]
    if troubles:
        warnings.warn(f"{name}: {'; '.join(troubles)}", HealthWarning, stacklevel=3)


def _rounds(env: Environment) -> Round:
    name = type(env).__name__
    n_arms = validate.whole(f"{name}.n_arms", getattr(env, "n_arms", None))
    n_features = validate.whole(f"{name}.n_features", env.n_features, low=0)
    validate.names(f"{name}.arm_names", env.arm_names, n_arms, "")
    validate.names(f"{name}.feature_names", env.feature_names, n_features, "")

    def step(state: State, t: Array) -> tuple[State, Round]:
        with explained(f"{name}.step"):
            result = env.step(state, t, fork(Streams.of(0).rounds, t))
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Round)):
            raise ValueError(f"{name}.step must return (state, pb.Round(...))")
        same_structure(f"{name}.step", state, result[0])
        for part, size in (("x", n_features), ("rewards", n_arms), ("means", n_arms)):
            has_shape(f"{name}.step's {part}", getattr(result[1], part), (size,))
        for part, value in result[1].info.items():
            has_shape(f"{name}.step's info {part!r}", value, ())
        return result

    def rounds() -> Round:
        with explained(f"{name}.init"):
            state = jax.tree.map(jnp.asarray, env.init(Streams.of(0).env_init))
        steps = jnp.arange(min(TRIAL_STEPS, env.max_steps or TRIAL_STEPS), dtype=jnp.int32)
        return lax.scan(step, state, steps)[1]

    sample: Round = run_now(rounds)
    for part in ("x", "rewards", "means"):
        validate.numbers(f"{name}'s {part}", getattr(sample, part), 2)
    return sample


_sample_rounds = remembered(_rounds)


@remembered
def check_policy(policy: Policy, problem: Problem) -> None:
    """Trace each method once, without running it."""
    validate.instance("a policy", policy, Policy)
    name = type(policy).__name__
    validate.whole(f"{name}.refit_every", policy.refit_every)

    def methods(key: Array, x: Array, arm: Array, reward: Array, means: Array) -> None:
        with explained(f"{name}.init"):
            state = jax.tree.map(jnp.asarray, policy.init(problem, key))
        with explained(f"{name}.choose"):
            is_choice(
                f"{name}.choose",
                policy.choose(state, means if policy.sees_means else x, key),
                problem.n_arms,
            )
        with explained(f"{name}.update"):
            observation = Observation(x=x, arm=arm, reward=reward, prob=reward)
            same_structure(f"{name}.update", state, policy.update(state, observation))
        with explained(f"{name}.refit"):
            same_structure(f"{name}.refit", state, policy.refit(state, key))
        with explained(f"{name}.health"):
            for kind, count in policy.health(state).items():
                has_shape(f"{name}.health's {kind!r}", count, ())

    def inputs() -> tuple[Array, ...]:
        x, means = jnp.zeros(problem.n_features), jnp.zeros(problem.n_arms)
        return Streams.of(0).choices, x, jnp.zeros((), jnp.int32), jnp.zeros(()), means

    jax.eval_shape(methods, *jax.eval_shape(inputs))


def _check_probabilities(policy: Policy, problem: Problem, x: Any, draws: int = 4000) -> None:
    """The probabilities that a policy states must be those with which it chooses."""
    if policy.sees_means:
        return

    def first_choices() -> Choice:
        keys = Streams.of(0)
        state = policy.refit(policy.init(problem, keys.policy_init), keys.refits)
        return jax.vmap(lambda i: policy.choose(state, jnp.asarray(x), fork(keys.choices, i)))(
            jnp.arange(draws)
        )

    choices = run_now(first_choices)
    if choices.probs is None:
        return
    stated = choices.probs.mean(0, dtype=np.float64)
    seen = np.bincount(choices.arm, minlength=problem.n_arms) / draws
    allowed = 6 * np.sqrt(np.abs(stated * (1 - stated)) / draws) + 2 / draws
    if not (abs(stated.sum() - 1) < 1e-3 and (np.abs(seen - stated) <= allowed).all()):
        raise ValueError(
            f"{type(policy).__name__} states the probabilities {stated.round(3).tolist()} for its "
            f"first choice, but chooses with {seen.round(3).tolist()}"
        )
