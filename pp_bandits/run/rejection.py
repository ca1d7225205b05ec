"""Drive a policy along a log: its probabilities, and its replays by rejection sampling."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array, lax
from numpy.typing import NDArray

from pp_bandits.analyse.order import interleaved, share_rows, sorted_groups
from pp_bandits.core.contracts import Policy
from pp_bandits.core.digits import require_resolved
from pp_bandits.core.health import warn_of_health
from pp_bandits.core.records import COLUMNS, Context, Observation, Problem, padded_rows, row_at
from pp_bandits.core.trees import changed, pytree
from pp_bandits.execute.compiled import executable
from pp_bandits.execute.threads import map_in_parallel
from pp_bandits.kernels.lockstep import when
from pp_bandits.kernels.random import fork
from pp_bandits.run.agent import Agent
from pp_bandits.run.learner import Learner, prepare
from pp_bandits.run.loop import Progress, drive, start
from pp_bandits.run.stepwise import Stepwise
from pp_bandits.run.streams import Streams

WEIGHT_DRAWS = 64
RESAMPLED_LOGS, REPLAYS_A_RESAMPLE = 20, 4
# A log is often made with default_rng(seed), whose luck a replay must not repeat.
_OWN_STREAM = 0x7265706C


def probabilities(policy: Policy | Agent, problem: Problem, log: xr.Dataset) -> Any:
    """Check the policy; then each arm's chance in each row, or None if the policy learns."""
    if isinstance(policy, Agent):
        return _of_agent(policy, log)
    learner = prepare(policy, replace(problem, is_open_ended=True), late=True).learner
    if learner.policy.is_trial:
        raise ValueError("a trial that stops has no mean reward a step to replay; simulate it")
    steps = Stepwise(learner, 0)
    steps.require_support(log["reward"].values)
    if policy.learns:
        return None
    steps.feed({name: log[name].values[:0] for name in COLUMNS})
    return steps.choose(Context(x=log["x"].values), WEIGHT_DRAWS).probs


def _of_agent(agent: Agent, log: xr.Dataset) -> NDArray[Any]:
    terms, known = agent._terms, agent.log
    columns = terms.columns(log, "the log")
    if share_rows({name: known[name].values for name in COLUMNS}, columns):
        raise ValueError(
            "the agent was trained on rows of this log, and would be flattered by them; value it "
            "on later rows, or replay its policy, which learns as it goes"
        )
    arms = terms.positions(log["arm_name"].values.tolist(), "the log")
    return agent._probabilities_on(columns["x"], WEIGHT_DRAWS)[:, arms]


def replays(
    name: str, policy: Policy, problem: Problem, log: xr.Dataset, seeds: Any, shuffle: bool | None
) -> tuple[list[NDArray[Any]], list[list[NDArray[Any]]]]:
    """The rows that each seed accepted; and for a learner, those of replays of resampled logs."""
    prepared, prob = prepare(policy, problem), log["prob"].values
    prepared.audit_before(len(prob))
    rows = padded_rows(log, problem.capacity)
    arm, reward = log["arm"].values, log["reward"].values
    groups = sorted_groups(arm, reward, prob) if shuffle is None else None
    run = executable(_Replay(prepared.learner, rows), rows.arm, np.int32(0), np.uint32(0))

    def once(source: NDArray[Any], seed: np.uint32) -> tuple[NDArray[Any], Any, Any]:
        generator = np.random.default_rng([int(seed), _OWN_STREAM])
        # Thinning gives every arm, in every context, the same chance of being on offer.
        offered = source[generator.random(len(source)) * prob[source] <= prob.min()]
        if shuffle:
            generator.shuffle(offered)
        elif groups is not None:
            offered = interleaved(offered, groups, generator)
        order = np.resize(offered, problem.capacity).astype(np.int32)
        matched, health, found = run(order, np.int32(len(offered)), seed)
        return offered[matched[: len(offered)]], health, found if seed == seeds[0] else None

    def job(number: int) -> Any:
        if number < len(seeds):
            return once(np.arange(len(prob)), seeds[number])
        generator = np.random.default_rng([seeds[0], _OWN_STREAM, number - len(seeds) + 1])
        # Each row is redrawn from those near it, which keeps the order, and its copies apart.
        n_rows, reach = len(prob), len(prob) if shuffle else int(np.sqrt(len(prob))) + 1
        places = np.arange(n_rows)
        source = generator.integers((places - reach).clip(0), (places + reach).clip(max=n_rows))
        others = generator.integers(2**32, size=REPLAYS_A_RESAMPLE, dtype=np.uint32)
        return [once(source, seed)[0] for seed in others]

    found = map_in_parallel(job, range(len(seeds) + RESAMPLED_LOGS * policy.learns))
    taken, health, fitted = zip(*found[: len(seeds)], strict=True)
    counts = jax.tree.map(lambda *each: np.array(each), *health)
    require_resolved(counts)
    prepared.audit_after(fitted[0])
    warn_of_health(name, counts)
    return list(taken), found[len(seeds) :]


class _Place(NamedTuple):
    """How many of the log's rows have been offered, and which of them the policy matched."""

    offered: Array
    matched: Array


@pytree("learner", "rows")
@dataclass(frozen=True, eq=False)
class _Replay:
    """One replay. Seeds accept different rows, so they run on threads rather than under vmap."""

    learner: Learner
    rows: Observation

    def __call__(self, order: Array, n: Array, seed: Array) -> tuple[Array, Any, Any]:
        learner, keys = self.learner, Streams.of(seed, replaying=True)

        def turn(now: Progress[_Place]) -> Progress[_Place]:
            state, place = now

            def offer(last: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                at = last[0]
                row = row_at(self.rows, order[at])
                choice = learner.act(state, Context(x=row.x), fork(keys.choices, at))
                return at + 1, choice.arm == row.arm, choice.prob.astype(float)

            unmatched = place.offered, jnp.array(False), jnp.zeros(())
            after, match, prob = lax.while_loop(lambda c: (c[0] < n) & ~c[1], offer, unmatched)
            row = changed(row_at(self.rows, order[after - 1]), prob=prob)
            state = when(match, lambda now: learner.observe(now, row), state)
            return Progress(state, _Place(after, place.matched.at[after - 1].set(match)))

        first = Progress(start(learner, keys), _Place(jnp.int32(0), jnp.zeros(len(order), bool)))
        end, place = drive(
            learner, keys, first, turn=turn, has_more=lambda at: at.offered < n, finishes=True
        )
        return (
            place.matched,
            learner.closing_health(end, keys),
            learner.policy.fitted_rows(end.policy),
        )
