"""Check an environment or a policy against its contract, and explain any breach."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pp_bandits.core import validate
from pp_bandits.core.contracts import Environment, Policy
from pp_bandits.core.health import warn_of_health
from pp_bandits.core.records import Choice, Context, Round
from pp_bandits.internals.programs import run_now
from pp_bandits.io.runs import check_names
from pp_bandits.kernels.random import fork
from pp_bandits.run.learner import Learner, Prepared, accepted, prepare
from pp_bandits.run.loop import Loop
from pp_bandits.run.recording import Recorder, Run
from pp_bandits.run.streams import Streams
from pp_bandits.run.tracing import FittedRows, TracedEnvironment, prepare_environment

TRIAL_STEPS = 64
TRIAL_DRAWS = 4000


def check(policy: Policy, env: Environment) -> None:
    """Test a policy and an environment against their contracts, and return None if both hold.

    It checks types, shapes and state, and then runs a few steps to check values and purity. Call it
    after writing your own model, rule, inference method, policy or environment.

    Args:
        policy: The policy to test. For a model, a rule or a method, put it in a `pb.Bayes`.
        env: The environment to run it in.

    Raises:
        ValueError: If a contract is broken. The message says what is wrong, and where.

    Examples:
        >>> pb.check(pb.policies.Fixed(2), pb.envs.Bernoulli([0.25, 0.75]))
        Traceback (most recent call last):
        ValueError: the fixed arm must be ...
    """
    name = type(policy).__name__
    # Two separate traces: Python's or NumPy's randomness is frozen into each.
    first = _attempt(policy, env)
    second = _attempt(policy, env)
    run = second.run
    check_names((), [first.run.records, run.records])
    if (step := int(run.first_fault)) < second.loop.steps:
        raise fault(name, second.loop, 0, step, int(run.records["policy"]["arm"][step]))
    _require_same(f"{type(env).__name__}.step", first.rounds, second.rounds)
    _require_same(name, first.run, second.run)
    second.prepared.audit_after(second.fitted)
    if not policy.sees_means:
        round_ = jax.tree.map(lambda column: column[0], first.rounds)
        context = Context(x=round_.x, available=round_.available, arm_x=round_.arm_x)
        _check_probabilities(name, _first_choices(second.loop.learner, context))
    warn_of_health(name, run.records["health"])


class _Attempt(NamedTuple):
    """A short run of seed 0, from a trace of its own."""

    prepared: Prepared
    loop: Loop
    rounds: Round
    run: Run
    fitted: list[FittedRows]


def _attempt(policy: Policy, env: Environment) -> _Attempt:
    steps = min(TRIAL_STEPS, getattr(env, "max_steps", None) or TRIAL_STEPS)
    traced_env, problem = prepare_environment(env, steps)
    prepared = prepare(policy, problem, masked=traced_env.round.available is not None)
    loop = Loop(traced_env, prepared.learner, Recorder(steps))
    rounds = check_rounds(loop, type(env).__name__)
    run, fitted = _run(loop)
    return _Attempt(prepared, loop, rounds, run, fitted)


def _require_same(owner: str, first: object, second: object) -> None:
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    if not all(np.array_equal(one, other, equal_nan=True) for one, other in pairs):
        raise ValueError(
            f"{owner} gave two results for one seed; draw all randomness from `key`, and keep "
            "whatever changes in the state"
        )


def check_rounds(loop: Loop, name: str) -> Round:
    """The first few rounds, which must be finite and have rewards that the policy accepts."""
    sample: Round = _rounds(loop.env, np.arange(min(TRIAL_STEPS, loop.steps), dtype=np.int32))
    for part in ("x", "rewards", "means"):
        validate.numbers(f"{name}'s {part}", getattr(sample, part), 2)
    rewards = np.ravel(sample.rewards)
    if sample.available is not None:
        if not (some := sample.available.any(1)).all():
            raise ValueError(f"{name} has no arm available at step {some.argmin() + 1}")
        rewards = np.resize(sample.rewards[sample.available], len(rewards))
    if not (taken := accepted(loop.learner, rewards)).all():
        raise ValueError(
            f"{name} gives the reward {rewards[~taken].min():g}, which is outside the support "
            "of the policy's model"
        )
    return sample


def fault(name: str, loop: Loop, seed: int, step: int, arm: int | None = None) -> ValueError:
    last = loop.learner.problem.n_arms - 1
    cause = "met a feature or mean that is not finite, a reward outside its model's support, or "
    cause += f"chose an arm outside 0 to {last}"
    if arm is not None and not 0 <= arm <= last:
        cause = f"chose arm {arm}, but the arms are numbered 0 to {last}"
    if loop.env.round.available is not None:
        cause += "; or no arm was available, or it chose one that was not"
    return ValueError(f"at step {step + 1} of seed {seed}, {name} {cause}")


@run_now
def _run(loop: Loop) -> tuple[Run, list[FittedRows]]:
    return loop.run(jnp.uint32(0))


@run_now
def _rounds(env: TracedEnvironment, steps: Array) -> Round:
    keys = Streams.of(0)
    state = env.init(keys.env_init)
    return lax.scan(lambda now, t: env.step(now, t, keys.round(t)), state, steps)[1]


@run_now
def _first_choices(learner: Learner, context: Context) -> Choice:
    keys = Streams.of(0)
    state = learner.refit(learner.init(keys), keys)
    choose = jax.vmap(lambda i: learner.act(state, context, fork(keys.choices, i)))
    return choose(jnp.arange(TRIAL_DRAWS))


def _check_probabilities(name: str, choices: Choice) -> None:
    """The probabilities that a policy states must be those with which it chooses."""
    if choices.probs is None:
        return
    stated = choices.probs.mean(0, dtype=np.float64)
    seen = np.bincount(choices.arm, minlength=len(stated)) / TRIAL_DRAWS
    allowed = 6 * np.sqrt(np.abs(stated * (1 - stated)) / TRIAL_DRAWS) + 2 / TRIAL_DRAWS
    if not (abs(stated.sum() - 1) < 1e-3 and (np.abs(seen - stated) <= allowed).all()):
        raise ValueError(
            f"{name} states the probabilities {stated.round(3).tolist()} for its first choice, "
            f"but chooses with {seen.round(3).tolist()}"
        )
