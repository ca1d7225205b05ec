"""What is recorded of a simulated run. None of it reaches the policy."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pp_bandits.core.digits import Extents
from pp_bandits.core.records import Observation, Round, blank_rows
from pp_bandits.io.runs import Batch, joined
from pp_bandits.kernels.slices import with_slot
from pp_bandits.kernels.sums import Sum
from pp_bandits.run.learner import Learner, Learning
from pp_bandits.run.recommending import Scorer
from pp_bandits.run.streams import Streams
from pp_bandits.run.tracing import TracedEnvironment
from pp_bandits.run.trial_tally import TrialTally, is_still_open


class Step(NamedTuple):
    """A round, and the row that the policy's choice made of it."""

    t: Array
    round: Round
    row: Observation


class Best(NamedTuple):
    """The best arm on offer in a round, and how far the chosen arm fell short of it."""

    arm: Array
    mean: Array
    regret: Array
    realised_regret: Array

    @classmethod
    def of(cls, step: Step, lower_is_better: bool) -> "Best":
        round_ = step.round
        sign = -1 if lower_is_better else 1
        merits = sign * round_.means
        if round_.available is not None:
            merits = jnp.where(round_.available, merits, -jnp.inf)
        arm = merits.argmax().astype(jnp.int32)
        return cls(
            arm=arm,
            mean=sign * merits[arm],
            regret=merits[arm] - merits[step.row.arm],
            realised_regret=sign * (round_.rewards[arm] - step.row.reward),
        )


class Totals(NamedTuple):
    regret: Sum
    realised_regret: Sum
    total_reward: Sum
    best_pulls: Array

    @classmethod
    def zeros(cls) -> "Totals":
        return cls(Sum.zeros(), Sum.zeros(), Sum.zeros(), jnp.zeros((), jnp.int32))

    def after(self, row: Observation, best: Best, counts: Array | bool) -> "Totals":
        return Totals(
            regret=self.regret.add(jnp.where(counts, best.regret, 0)),
            realised_regret=self.realised_regret.add(jnp.where(counts, best.realised_regret, 0)),
            total_reward=self.total_reward.add(jnp.where(counts, row.reward, 0)),
            best_pulls=self.best_pulls + (counts & (best.regret == 0)).astype(jnp.int32),
        )


class Entry(NamedTuple):
    """One step's variables, by their names in the results."""

    of_policy: dict[str, Array]
    of_round: dict[str, Array]
    """Those that are the same for every policy."""


class Recording(NamedTuple):
    """A run so far."""

    series: Entry
    """With a first axis for the recorded steps."""
    totals: Totals
    first_fault: Array
    extents: Extents
    trial: TrialTally | None
    rows: Observation | None
    """Every one, if the run is inspected."""
    pulls: Array | None
    """If the policy is to recommend an arm."""


class AtStop(NamedTuple):
    seen: Any
    """What the runner's own function found, if it has one."""
    scores: dict[str, Array]
    """Of the policy's recommendation, if one was asked for."""


class Inspected(NamedTuple):
    seen: Any
    """What the runner's own function found, with a first axis for the stops."""
    rows: Observation


class Run(NamedTuple):
    """A finished run; or several, with a first axis for the seed."""

    records: Batch
    first_fault: Array
    """The first step that broke a contract, or `steps` if none did."""
    extents: Extents
    inspected: Inspected | None


@dataclass(frozen=True)
class Recorder:
    """Says what to record, and records it."""

    steps: int
    record_every: int = 1
    as_trial: bool = False
    stops: tuple[int, ...] = field(default=(), compare=False, repr=False)
    """Numbers of outcomes, ending with `steps`, after which the policy is inspected.

    Only `Loop`'s timetable reads their values, so that on a CPU others need no compiling.
    """
    scorer: Scorer | None = None
    """For recommendations, which are made at the first of the stops."""
    lowest_is_best: bool = False
    """For `best_arm`, which all the policies share. Each has its regret by its own direction."""

    @property
    def n_entries(self) -> int:
        return -(-self.steps // self.record_every)

    def start(self, env: TracedEnvironment, learner: Learner) -> Recording:
        problem = learner.problem
        return Recording(
            series=_blank_series(env, learner, self.n_entries),
            totals=Totals.zeros(),
            first_fault=jnp.full((), self.steps, jnp.int32),
            extents=Extents.before_any(problem.n_features),
            trial=TrialTally.zeros(problem.n_arms) if self.as_trial else None,
            rows=blank_rows(problem.n_features, self.steps) if learner.policy.inspect else None,
            pulls=jnp.zeros(problem.n_arms, jnp.int32) if self.scorer else None,
        )

    def after(
        self, before: Recording, step: Step, learner: Learner, learning: Learning
    ) -> Recording:
        """`learning` is the state in which the policy chose."""
        best = Best.of(step, learner.lower_is_better)
        # Runs in lockstep all go on, so a trial that has stopped is only left out of the record.
        counts = is_still_open(learner, learning) if self.as_trial else True
        totals = before.totals.after(step.row, best, counts)
        entry = _entry(step, best, totals, counts, learner.policy.quantities(learning.policy))
        if self.lowest_is_best != learner.lower_is_better:
            entry.of_round["best_arm"] = Best.of(step, self.lowest_is_best).arm
        is_sound = _is_sound(step, best) & learner.accepts(learning, step.row.reward)
        return Recording(
            # Each slot is overwritten until its last step, so any spacing needs no branch.
            series=with_slot(before.series, entry, step.t // self.record_every),
            totals=totals,
            first_fault=jnp.minimum(before.first_fault, jnp.where(is_sound, self.steps, step.t)),
            extents=before.extents.after(step.row, step.round.means, best.mean),
            trial=before.trial and before.trial.after(step.row.arm, step.round.means, counts),
            rows=before.rows and with_slot(before.rows, step.row, step.t),
            pulls=None if before.pulls is None else _with_pull(before.pulls, step.row.arm),
        )

    def finish(
        self,
        recording: Recording,
        learner: Learner,
        learning: Learning,
        keys: Streams,
        truth: dict[str, Array],
        seen: list[AtStop | None],
    ) -> Run:
        """`seen` has what was found at the ends of each stretch of legs, or None."""
        trial = recording.trial
        records = {
            "policy": recording.series.of_policy,
            "round": recording.series.of_round,
            "health": learner.closing_health(learning, keys),
            "outcome": trial.outcome(learner, learning, self.steps) if trial else {},
            "truth": truth,
        }
        inspected = None
        if stretches := [each for each in seen if each is not None]:
            at_stops = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *stretches)
            if recording.rows:
                inspected = Inspected(at_stops.seen, recording.rows)
            if self.scorer:
                n_budgets = self.scorer.n_budgets
                records["scored"] = jax.tree.map(lambda each: each[:n_budgets], at_stops.scores)
        return Run(records, recording.first_fault, recording.extents, inspected)


def _with_pull(pulls: Array, arm: Array) -> Array:
    return pulls + (jnp.arange(len(pulls), dtype=jnp.int32) == arm).astype(jnp.int32)


def _entry(
    step: Step, best: Best, totals: Totals, counts: Array | bool, quantities: dict[str, Array]
) -> Entry:
    of_policy = {
        "arm": jnp.where(counts, step.row.arm, -1),
        "reward": jnp.where(counts, step.row.reward, jnp.nan),
        "prob": jnp.where(counts, step.row.prob, jnp.nan),
        "regret": totals.regret.value,
        "realised_regret": totals.realised_regret.value,
        "total_reward": totals.total_reward.value,
        "best_pulls": totals.best_pulls,
    }
    of_round = {"best_arm": best.arm}
    if step.round.arm_x is None:
        of_round["x"] = step.row.x
    else:  # The row holds the chosen arm's features.
        of_policy["x"] = step.row.x
    if step.round.available is not None:
        of_round["available"] = step.round.available
    return Entry(joined(of_policy, quantities), joined(of_round, step.round.info))


def _blank_series(env: TracedEnvironment, learner: Learner, n_entries: int) -> Entry:
    def any_entry(round_: Round, row: Observation, quantities: dict[str, Array]) -> Entry:
        step = Step(jnp.int32(0), round_, row)
        return _entry(step, Best.of(step, False), Totals.zeros(), True, quantities)

    row = blank_rows(learner.problem.n_features)
    shapes = jax.eval_shape(any_entry, env.round, row, learner.policy.quantities.results)
    return jax.tree.map(lambda each: jnp.zeros((n_entries, *each.shape), each.dtype), shapes)


def _is_sound(step: Step, best: Best) -> Array:
    arm = step.row.arm
    is_an_arm = (arm >= 0) & (arm < len(step.round.means))
    # An arm that is not on offer leaves a regret that is not finite.
    return is_an_arm & jnp.isfinite(step.row.x).all() & jnp.isfinite(best.regret)
