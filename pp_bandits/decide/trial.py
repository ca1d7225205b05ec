"""An adaptive trial round a Bayesian policy: its allocation, and the bookkeeping of its looks."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from pp_bandits.core import validate
from pp_bandits.core.conformance import choice_of
from pp_bandits.core.overrides import overrides
from pp_bandits.core.records import LIMIT, OPEN, SUPERIORITY, Choice, Context, Observation, Problem
from pp_bandits.core.trees import changed
from pp_bandits.decide import protocol
from pp_bandits.decide.bayes import ENOUGH_OF_THE_DRAWS, Bayes, BayesState
from pp_bandits.decide.looks import Margin, Thresholds, against_control, without_control
from pp_bandits.decide.rules import floored
from pp_bandits.decide.wrapper import Wrapper
from pp_bandits.gaussian.newton import where
from pp_bandits.inference.belief import Belief
from pp_bandits.internals.degree import degree
from pp_bandits.internals.reading import reads_argument
from pp_bandits.kernels import select
from pp_bandits.kernels.linalg import matmul
from pp_bandits.kernels.lockstep import when
from pp_bandits.kernels.random import fork, seed_key
from pp_bandits.kernels.sums import Sum
from pp_bandits.model.rows import Rows, sum_chunks
from pp_bandits.model.structure import MANY_ROWS

DRAWS, DRAWS_IN_A_TAIL = (2000, 32_000, 512_000), 10
"""A few sizes, so that a sweep over thresholds compiles few programs."""
DRAWS_FOR_AN_ESTIMATE = 64


class Standing(NamedTuple):
    """What the last look found, which stays as it is once the trial has stopped."""

    ending: Array
    leader: Array
    """The control if there is one, and otherwise the arm likeliest to be best."""
    first_control: Array
    dropped_at: Array
    dropped_for: Array
    shares: Array
    """The allocation until the next look, where it is the same for every patient."""
    n_rows: Array
    estimate: Array
    """The leader's mean reward; or draws of `theta`, where that differs from patient to patient."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class TrialState:
    inner: BayesState
    looks_made: Array
    standing: Standing
    total_x: Sum
    checksum: Array
    """Of the rows. It seeds a look's draws, so that every reader of a log decides alike."""
    blind_looks: Array | None
    """Those that had too few draws to decide anything, if the posterior can."""
    allocates_alike: bool = field(metadata={"static": True})
    """Whether every patient between two looks has the same chances."""


class Trial(Wrapper):
    """A policy that runs an adaptive trial, with interim analyses, arm dropping and early stopping.

    Patients are allocated equally, within any floors, until the first interim analysis, or look.
    From then on `policy` allocates them, and is refitted at each look. With covariates, a look
    compares the arms for a patient whose covariates are the mean of those seen so far. Each
    threshold and margin is one number, or one for each look; margins are on the scale of mean
    rewards. `pb.metrics.trial` summarises the runs, and docs/trials.md gives the rules in order.

    Args:
        policy: A `pb.Bayes`. The looks take the place of its `refit_every`.
        looks: The numbers of known outcomes at which to look, `[n_looks]`, in increasing order.
        superiority: An arm wins, and the trial stops, when its probability of being the best
            remaining arm is over this, from 0.5 to 1. With a control, an arm takes the control's
            place when its probability of beating it is over this, and the last arm left wins.
        inferiority: An arm is dropped when that probability is under this, from 0 to 0.5. Without
            a control, the last rivals are dropped only under `1 - superiority`, since that makes a
            winner too.
        control: The arm that the others are compared with, as a name or a position.
        futility: `(margin, probability)`. An arm is dropped when it leads the control by less than
            the margin, with more than the probability.
        equivalence: `(margin, probability)`. An arm is dropped when it lies within the margin of
            the control, with more than the probability. Without a control, the trial stops when
            all the remaining arms lie so near each other.

    Examples:
        >>> policy = pb.Bayes(pb.models.BetaBernoulli(2), pb.Conjugate(), pb.rules.Thompson())
        >>> trial = pb.Trial(policy, looks=[50, 100])
        >>> runs = pb.simulate(pb.envs.Bernoulli([0.1, 0.9]), {"trial": trial}, steps=100, seeds=8)
        >>> first = runs.sel(policy="trial", seed=0)
        >>> int(first["winner"]), int(first["size"])
        (1, 50)
    """

    policy: Bayes
    passes_rows_on = True
    # Set only when given, so that the descriptions in earlier agents' files still match.
    control: int | str | None = None
    futility: tuple[Any, Any] | None = None
    equivalence: tuple[Any, Any] | None = None

    def __init__(
        self,
        policy: Bayes,
        *,
        looks: Iterable[int],
        superiority: ArrayLike = 0.99,
        inferiority: ArrayLike = 0.01,
        control: int | str | None = None,
        futility: tuple[ArrayLike, ArrayLike] | None = None,
        equivalence: tuple[ArrayLike, ArrayLike] | None = None,
    ) -> None:
        validate.instance("a trial's policy", policy, Bayes)
        self.policy, self.looks = policy, protocol.checked_looks(looks)
        self.superiority = protocol.by_look("superiority", superiority, len(self.looks), 0.5, 1)
        self.inferiority = protocol.by_look("inferiority", inferiority, len(self.looks), 0, 0.5)
        if control is not None:
            self.control = control
        elif futility is not None:
            raise ValueError("futility is a lead too small over a control, so it needs control=")
        for name, given in (("futility", futility), ("equivalence", equivalence)):
            if given is not None:
                setattr(self, name, protocol.checked_margin(name, given, len(self.looks)))

    @property
    def refit_every(self) -> int:  # type: ignore[override]
        return math.gcd(*self.looks.tolist())

    def init(self, problem: Problem, key: Array) -> TrialState:
        if problem.n_arms < 2:
            raise ValueError("a trial compares arms, so it needs at least two")
        if problem.n_arm_features:
            raise ValueError("a trial compares fixed arms, so it cannot take arm_x")
        margins = [each for each in (self.futility, self.equivalence) if each]
        # With one set of thresholds, a shorter run is the same design cut short.
        varies = any(map(np.ndim, chain([self.superiority, self.inferiority], *margins)))
        which, needed = ("last", self.looks[-1]) if varies else ("first", self.looks[0])
        if needed > problem.capacity and not problem.is_open_ended:
            look = f"the trial's {which} look is at {needed:,} outcomes"
            raise ValueError(f"{look}, but a run has {problem.capacity:,}")
        highs = np.hstack([self.superiority, *(probability for _, probability in margins)])
        tail = min(each or 1 for each in np.append(1 - highs, self.inferiority))
        draws, n_arms = next((n for n in DRAWS if n * tail >= DRAWS_IN_A_TAIL), 0), problem.n_arms
        inner = self.policy.init(replace(problem, draws=draws or DRAWS[0]), key)
        belief = self.policy.belief(inner, Context(x=jnp.zeros(problem.n_features)), key)
        lacks_link = (margins or self.control is not None) and not belief.target.structure.link
        if not draws and (lacks_link or not belief.posterior.marginals(belief.target, belief.x)):
            raise ValueError(
                "this posterior's chances come from draws, which cannot resolve a threshold "
                f"within {DRAWS_IN_A_TAIL / DRAWS[-1]:.0e} of 0 or 1"
            )
        if 2 * belief.posterior.most_draws < draws:
            raise ValueError(
                "a trial's thresholds need more posterior draws than this method keeps; give it "
                f"{draws:,}, as NUTS does by default"
            )
        none, by_arm = jnp.zeros((), jnp.int32), jnp.zeros(n_arms, jnp.int32)
        control = 0 if self.control is None else protocol.control_position(self.control, problem)
        shares = floored(self.policy.rule, jnp.full(n_arms, 1 / n_arms, float), by_arm == 0)
        kept = (DRAWS_FOR_AN_ESTIMATE, inner.target.size) if _varies_by_patient(inner) else ()
        unknown = jnp.full(kept, jnp.nan, float)
        first = none + control
        standing = Standing(none + OPEN, first, first, by_arm, by_arm, shares, none, unknown)
        blind = None if isinstance(belief.effective_draws, float) else none
        total_x = Sum.zeros((problem.n_features,))
        return TrialState(
            inner=inner,
            looks_made=none,
            standing=standing,
            total_x=total_x,
            checksum=jnp.uint32(0),
            blind_looks=blind,
            allocates_alike=self._allocates_alike(belief, key),
        )

    def choose_in(self, state: TrialState, context: Context, key: Array) -> Choice:
        if context.available is not None:
            raise ValueError("a trial decides which arms are open, so it cannot take `available`")
        standing = state.standing
        fixed = select.by_chances(standing.shares, fork(key, 0))
        if state.allocates_alike:
            return fixed
        context = replace(context, available=standing.dropped_for == 0)
        own = choice_of(self.policy, state.inner, context, fork(key, 1))
        adapting = (state.looks_made > 0) & (standing.ending == OPEN)
        arm = jnp.where(adapting, own.arm, fixed.arm)
        return Choice(arm=arm) if own.probs is None else where(adapting, own, fixed)

    def update(self, state: TrialState, observation: Observation) -> TrialState:
        inner = self.policy.update(state.inner, observation)
        bits = lax.bitcast_convert_type(jnp.asarray(observation.reward, jnp.float32), jnp.uint32)
        checksum = 31 * state.checksum + (bits >> 7) + observation.arm.astype(jnp.uint32)
        total_x = state.total_x.add(observation.x)
        return replace(state, inner=inner, total_x=total_x, checksum=checksum)

    def refit(self, state: TrialState, key: Array) -> TrialState:
        passed = (jnp.asarray(self.looks) <= state.inner.rows.count).sum(dtype=jnp.int32)
        due = passed > state.looks_made
        # Read out here, where they are arguments of the compiled loop rather than part of it.
        look = functools.partial(self._look, self._thresholds(passed - 1))
        return when(due, look, replace(state, looks_made=passed))

    def _thresholds(self, look: Array) -> Thresholds:
        def at_look(given: Any) -> Array:
            return jnp.asarray(np.resize(given, len(self.looks)), float)[look]

        margins = (m and Margin(*map(at_look, m)) for m in (self.futility, self.equivalence))
        return Thresholds(at_look(self.superiority), at_look(self.inferiority), *margins)

    def _look(self, limits: Thresholds, state: TrialState) -> TrialState:
        key, before = fork(seed_key(state.checksum), state.looks_made), state.standing
        inner = self.policy.refit(state.inner, fork(key, 0))
        count, is_open = inner.rows.count, before.ending == OPEN
        typical = Context(x=state.total_x.value / count.astype(float))
        belief = self.policy.belief(inner, typical, fork(key, 1)).among(before.dropped_for == 0)
        limits = limits.unreachable_if(~jnp.asarray(belief.posterior.has_scale))
        if state.blind_looks is not None:
            blind = ~(belief.effective_draws >= ENOUGH_OF_THE_DRAWS * inner.target.draws_asked)
            limits = limits.unreachable_if(jnp.asarray(blind))
            state = replace(state, blind_looks=state.blind_looks + jnp.int32(blind & is_open))
        if self.control is None:
            reasons, leader, ending = without_control(belief, limits)
        else:
            reasons, leader, ending = against_control(belief, limits, before.leader)

        shares = before.shares
        if state.allocates_alike:
            shares = self.policy.rule.probs(belief.among(reasons == 0), fork(key, 2))
        shares = jnp.where(ending == OPEN, shares, select.certain(leader, len(shares)).probs)
        if _varies_by_patient(inner):
            estimate = belief.posterior.draws(fork(key, 3), DRAWS_FOR_AN_ESTIMATE)
        else:
            estimate = belief.rewards[leader]
        dropped = jnp.where(reasons > 0, count, before.dropped_at), before.dropped_for + reasons
        after = Standing(ending, leader, before.first_control, *dropped, shares, count, estimate)
        return replace(state, inner=inner, standing=where(is_open, after, before))

    def _allocates_alike(self, belief: Belief, key: Array) -> bool:
        """Without covariates or a clock, a rule's chances change only when the posterior does."""
        has_own_choice = any(overrides(self.policy, Bayes, n) for n in ("choose", "choose_in"))
        if belief.x.size or has_own_choice:
            return False

        def chances(t: Array) -> Array:
            return self.policy.rule.probs(changed(belief, t=t), key)

        return not reads_argument(chances, belief.t)

    def accepts(self, state: TrialState, reward: Array) -> Array:
        return self.policy.accepts(state.inner, reward)

    def health(self, state: TrialState) -> dict[str, Array]:
        blind = {} if state.blind_looks is None else {"blind_looks": state.blind_looks}
        return self.policy.health(state.inner) | blind

    def quantities(self, state: TrialState) -> dict[str, Array]:
        return self.policy.quantities(state.inner)

    def final_health(self, state: TrialState, key: Array) -> dict[str, Array]:
        # Rows may have come since the last look.
        return self.policy.final_health(self.policy.refit(state.inner, fork(key, 0)), fork(key, 1))

    def winner(self, state: TrialState) -> Array:
        return jnp.where(state.standing.ending == SUPERIORITY, state.standing.leader, -1)

    def outcome(self, state: TrialState) -> dict[str, Array]:
        standing, is_over = state.standing, state.looks_made == len(self.looks)
        estimate = standing.estimate
        if _varies_by_patient(state.inner):
            estimate = _average_rewards(state.inner, estimate, standing.n_rows)[standing.leader]
        found = {
            "ending": jnp.where(is_over & (standing.ending == OPEN), LIMIT, standing.ending),
            "dropped_at": standing.dropped_at,
            "dropped_for": standing.dropped_for,
            "chosen": standing.leader,
            "estimate": estimate,
        }
        if self.control is not None:
            found["control_beaten"] = (standing.leader != standing.first_control).astype(jnp.int32)
        return found


def _varies_by_patient(inner: BayesState) -> bool:
    """Whether an arm's mean reward over patients may differ from a typical patient's."""
    theta, x, _, _ = inner.target.density.probe
    return bool(inner.rows.x.size) and degree(lambda x: inner.target.rewards(theta, x), x[0]) > 1


def _average_rewards(inner: BayesState, thetas: Array, n_rows: Array) -> Array:
    def total(chunk: Rows, weight: Array) -> Array:
        of_draws = jax.vmap(inner.target.rewards, (0, None))
        return matmul(weight, jax.vmap(of_draws, (None, 0))(thetas, chunk.x).mean(1))

    rows = replace(inner.rows, count=n_rows)
    return sum_chunks(total, rows, 0, MANY_ROWS) / n_rows.astype(float)
