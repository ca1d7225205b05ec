"""The bandit loop: a round, a choice, an observation, and now and then a refit.

    for each leg:                      Loop.run: a leg ends where results are taken
        for each block:                drive: a block ends in a refit
            for each turn:             Loop._turn
                play a round           Loop._play: a context, a choice and its reward
                observe a reward       that of `delay` rounds ago
            refit

To observe is cheap: it stores a row, or updates a conjugate posterior. Any other posterior changes
only at a refit, so `refit_every=1` and `delay=0` give the textbook's loop. `drive` also takes the
turns of a history, a replay and an agent, so that all keep one schedule of refits.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.core.contracts import State
from pp_bandits.core.records import Context, Observation, blank_rows, row_at
from pp_bandits.core.trees import pytree
from pp_bandits.kernels.lockstep import repeat, when
from pp_bandits.kernels.slices import with_slot
from pp_bandits.run.learner import Learner, Learning
from pp_bandits.run.recording import AtStop, Recorder, Recording, Run, Step
from pp_bandits.run.streams import Streams
from pp_bandits.run.timetable import Blocks, Leg, Legs, timetable
from pp_bandits.run.tracing import FittedRows, TracedEnvironment

Source = TypeVar("Source")


class Progress(NamedTuple, Generic[Source]):
    """The state of the learner, and that of wherever its rows come from."""

    learning: Learning
    source: Source


class World(NamedTuple):
    """The source of a simulation's rows."""

    t: Array
    env: State
    rows: Observation
    """The last `delay + 1`, in a ring. The oldest is due to be observed."""
    recording: Recording


@pytree("env", "learner", "legs", static=("recorder", "propensity_draws", "delay"))
@dataclass(eq=False)
class Loop:
    """One policy in one environment. The settings are those of `pb.simulate`."""

    env: TracedEnvironment
    learner: Learner
    recorder: Recorder
    propensity_draws: int = 0
    delay: int = 0
    legs: list[Legs] = field(init=False)

    def __post_init__(self) -> None:
        self.delay = min(self.delay, self.steps)
        self.legs = timetable(
            steps=self.steps,
            delay=self.delay,
            refit_every=int(self.learner.refit_every),
            earlier_rows=int(self.learner.earlier_rows),
            stops=self.recorder.stops,
        )

    @property
    def steps(self) -> int:
        return self.recorder.steps

    def __call__(self, seeds: Array) -> tuple[Run, list[FittedRows]]:
        """The runs of these seeds, and the rows for an audit of the first."""
        if len(seeds) == 1:
            run, fitted = self.run(seeds[0])
            return jax.tree.map(lambda array: array[None], run), fitted
        runs, fitted = jax.vmap(self.run)(seeds)
        return runs, jax.tree.map(lambda array: array[0], fitted)

    def run(self, seed: Array) -> tuple[Run, list[FittedRows]]:
        learner = self.learner
        keys = Streams.of(seed)
        first_env = self.env.init(keys.env_init)
        world = World(
            t=jnp.zeros((), jnp.int32),
            env=first_env,
            rows=blank_rows(learner.problem.n_features, self.delay + 1),
            recording=self.recorder.start(self.env, learner),
        )

        progress = Progress(start(learner, keys), world)
        seen = []
        for legs in self.legs:
            progress, at_ends = lax.scan(
                functools.partial(self._leg, keys, legs.leg), progress, legs.ends
            )
            seen.append(at_ends)

        learning, world = progress
        truth = self.env.truth(first_env)
        run = self.recorder.finish(world.recording, learner, learning, keys, truth, seen)
        return run, learner.policy.fitted_rows(learning.policy)

    def _leg(
        self, keys: Streams, leg: Leg, progress: Progress[World], end: Array
    ) -> tuple[Progress[World], AtStop | None]:
        """Take turns up to `end`. The second result is what is found there, if it is a stop."""
        progress = drive(
            self.learner,
            keys,
            progress,
            turn=functools.partial(self._turn, keys, leg),
            has_more=lambda world: world.t < end,
            finishes=(end == self.steps + self.delay) if leg.is_inspected else True,
            known=leg.blocks,
        )
        if not leg.is_inspected:
            return progress, None
        seen = self.learner.inspect(progress.learning, keys.inspection(end - self.delay))
        return progress, AtStop(seen=seen, scores=self._scores(keys, progress))

    def _scores(self, keys: Streams, progress: Progress[World]) -> dict[str, Array]:
        learning, world = progress
        if not (scorer := self.recorder.scorer):
            return {}
        assert world.recording.pulls is not None
        return scorer(
            self.learner,
            learning,
            keys,
            env=self.env,
            env_state=world.env,
            n_played=jnp.minimum(world.t, self.steps),
            pulls=world.recording.pulls,
        )

    def _turn(self, keys: Streams, leg: Leg, progress: Progress[World]) -> Progress[World]:
        """Play round `t`, and observe the reward of round `t - delay`, if there are such rounds."""
        learning, world = progress
        t = world.t
        # A leg's None means that it is known only as the loop runs.
        plays = (t < self.steps) if leg.plays is None else leg.plays
        world = when(plays, functools.partial(self._play, keys, learning), world)

        due = row_at(world.rows, self._slot(t - self.delay))
        observes = (t >= self.delay) if leg.observes is None else leg.observes
        learning = when(observes, lambda before: self.learner.observe(before, due), learning)
        return Progress(learning, world._replace(t=t + 1))

    def _play(self, keys: Streams, learning: Learning, world: World) -> World:
        """The environment makes a round, the policy chooses an arm, and that arm pays."""
        learner = self.learner
        # After a history, a seed goes on where it left off, and does not bring the same luck again.
        number = world.t + learner.earlier_rows
        env, round_ = self.env.step(world.env, world.t, keys.round(number))

        shown = learner.shown(round_)
        if self.delay:
            shown = replace(shown, pending=number - learning.n_rows)
        n_observed = learning.n_rows if self.delay else number
        key = keys.choice(number, n_observed)
        choice = learner.act(learning, shown, key, self.propensity_draws)

        context = Context(x=round_.x, available=round_.available, arm_x=round_.arm_x)
        row = Observation(
            x=context.row(choice.arm),
            arm=choice.arm,
            reward=round_.rewards[choice.arm],
            prob=choice.prob.astype(float),
        )
        rows = with_slot(world.rows, row, self._slot(world.t))
        step = Step(world.t, round_, row)
        recording = self.recorder.after(world.recording, step, learner, learning)
        return World(world.t, env, rows, recording)

    def _slot(self, t: Array) -> Array | int:
        return t % (self.delay + 1) if self.delay else 0


def drive(
    learner: Learner,
    keys: Streams,
    progress: Progress[Source],
    *,
    turn: Callable[[Progress[Source]], Progress[Source]],
    has_more: Callable[[Source], Array],
    finishes: bool | Array,
    known: Sequence[Blocks] = (Blocks(),),
) -> Progress[Source]:
    """Take turns, each observing at most one row, while the source has more; and refit when due.

    A learner that `finishes` here digests its last rows too, and one that will go on keeps to its
    schedule. What is `known` of the blocks only gives the loops fixed lengths.
    """

    def is_due(now: Progress[Source]) -> Array:
        return now.learning.until_refit <= 0

    def block(blocks: Blocks, now: Progress[Source]) -> Progress[Source]:
        now = repeat(turn, now, lambda now: has_more(now.source) & ~is_due(now), blocks.turns)
        refits: bool | Array | None = blocks.end_in_a_refit
        if refits is None:
            # A plain True is kept plain, so that no branch is traced.
            refits = finishes is True or finishes | is_due(now)
        learning = when(refits, lambda learning: learner.refit(learning, keys), now.learning)
        return Progress(learning, now.source)

    def has_a_block(now: Progress[Source]) -> Array:
        return has_more(now.source) | is_due(now)

    for blocks in known:
        progress = repeat(functools.partial(block, blocks), progress, has_a_block, blocks.n_blocks)
    return progress


def start(learner: Learner, keys: Streams) -> Learning:
    """The learner after any history. A refit is due, so `drive` makes it before any choice."""
    learning = learner.init(keys)
    if learner.history is None:
        return learning
    rows, count = jax.tree.map(jnp.asarray, learner.history)
    # The last row is observed apart, since feeding it could make the refit that is forced below.
    learning = feed(learner, keys, learning, rows, count - 1, to_come=1)
    learning = learner.observe(learning, row_at(rows, count - 1))
    return learning._replace(until_refit=jnp.zeros((), jnp.int32))


def feed(
    learner: Learner,
    keys: Streams,
    learning: Learning,
    rows: Observation,
    count: Array,
    *,
    to_come: Array | int,
) -> Learning:
    """Observe the first `count` rows on schedule. No choice is made until `to_come` more."""

    def turn(now: Progress[Array]) -> Progress[Array]:
        index = now.source
        return Progress(learner.observe(now.learning, row_at(rows, index)), index + 1)

    first = Progress(learner.without_needless_refits(learning, count + to_come), jnp.int32(0))
    last = drive(learner, keys, first, turn=turn, has_more=lambda at: at < count, finishes=False)
    return last.learning
