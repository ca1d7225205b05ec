"""An adaptive trial round a Bayesian policy: its allocation, and the bookkeeping of its looks."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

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
from pp_bandits.decide.looks import Margin, Thresholds, Verdict, against_control, without_control
from pp_bandits.decide.protocol import ByLook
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

DRAWS = (2000, 32_000, 512_000)
"""A few sizes, so that a sweep over thresholds compiles few programs."""
DRAWS_IN_A_TAIL = 10
"""The fewest draws that must be expected beyond a threshold, for a look to resolve it."""
DRAWS_FOR_AN_ESTIMATE = 64

# The random streams under a look's key.
_REFIT_STREAM = 0
_BELIEF_STREAM = 1
_SHARES_STREAM = 2
_ESTIMATE_STREAM = 3


class Standing(NamedTuple):
    """What the last look found, which stays as it is once the trial has stopped."""

    ending: Array
    """A position in `ENDINGS`, which is `OPEN` while the trial goes on."""
    leader: Array
    """The control if there is one, and otherwise the arm likeliest to be best."""
    first_control: Array
    dropped_at: Array
    """For each arm, the number of outcomes at the look that dropped it, or 0."""
    dropped_for: Array
    """For each arm, a position in `REASONS`, or 0 while it remains."""
    shares: Array
    """The allocation until the next look, where it is the same for every patient."""
    n_rows: Array
    """The number of outcomes that the look saw."""
    estimate: Array
    """The leader's mean reward; or draws of `theta`, where that differs from patient to patient."""

    @property
    def is_open(self) -> Array:
        return self.ending == OPEN

    @property
    def remaining(self) -> Array:
        """A mask of the arms that no look has dropped."""
        return self.dropped_for == 0

    def after(self, verdict: Verdict, shares: Array, n_rows: Array, estimate: Array) -> "Standing":
        return Standing(
            ending=verdict.ending,
            leader=verdict.leader,
            first_control=self.first_control,
            dropped_at=jnp.where(verdict.reasons > 0, n_rows, self.dropped_at),
            dropped_for=self.dropped_for + verdict.reasons,
            shares=shares,
            n_rows=n_rows,
            estimate=estimate,
        )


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
    futility: tuple[ByLook, ByLook] | None = None
    equivalence: tuple[ByLook, ByLook] | None = None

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
        self.policy = policy
        self.looks = protocol.checked_looks(looks)
        self.superiority = protocol.by_look("superiority", superiority, len(self.looks), 0.5, 1)
        self.inferiority = protocol.by_look("inferiority", inferiority, len(self.looks), 0, 0.5)
        if control is not None:
            self.control = control
        elif futility is not None:
            raise ValueError("futility is a lead too small over a control, so it needs control=")
        if futility is not None:
            self.futility = protocol.checked_margin("futility", futility, len(self.looks))
        if equivalence is not None:
            self.equivalence = protocol.checked_margin("equivalence", equivalence, len(self.looks))

    @property
    def refit_every(self) -> int:  # type: ignore[override]
        return math.gcd(*self.looks.tolist())

    def init(self, problem: Problem, key: Array) -> TrialState:
        self._require_suitable(problem)
        draws = self._draws_needed()
        inner = self.policy.init(replace(problem, draws=draws or DRAWS[0]), key)
        belief = self.policy.belief(inner, Context(x=jnp.zeros(problem.n_features)), key)
        self._require_resolution(belief, draws)

        zero = jnp.zeros((), jnp.int32)
        standing = self._first_standing(problem, inner, zero)
        # A posterior whose worth in draws is a plain number always has enough of them.
        can_be_blind = not isinstance(belief.effective_draws, float)
        return TrialState(
            inner=inner,
            looks_made=zero,
            standing=standing,
            total_x=Sum.zeros((problem.n_features,)),
            checksum=jnp.uint32(0),
            blind_looks=zero if can_be_blind else None,
            allocates_alike=self._allocates_alike(belief, key),
        )

    @property
    def _margins(self) -> list[tuple[ByLook, ByLook]]:
        return [margin for margin in (self.futility, self.equivalence) if margin]

    def _require_suitable(self, problem: Problem) -> None:
        if problem.n_arms < 2:
            raise ValueError("a trial compares arms, so it needs at least two")
        if problem.n_arm_features:
            raise ValueError("a trial compares fixed arms, so it cannot take arm_x")
        # With one set of thresholds, a shorter run is the same design cut short.
        settings = chain([self.superiority, self.inferiority], *self._margins)
        varies_by_look = any(np.ndim(setting) for setting in settings)
        needed = self.looks[-1] if varies_by_look else self.looks[0]
        if needed > problem.capacity and not problem.is_open_ended:
            which = "last" if varies_by_look else "first"
            raise ValueError(
                f"the trial's {which} look is at {needed:,} outcomes, but a run has "
                f"{problem.capacity:,}"
            )

    def _draws_needed(self) -> int | None:
        """The fewest of `DRAWS` that resolve the most extreme threshold, if any do."""
        highs = np.hstack([self.superiority, *(probability for _, probability in self._margins)])
        tails = np.append(1 - highs, self.inferiority)
        # A threshold of exactly 0 or 1 is never crossed, so it needs no draws.
        thinnest = tails[tails > 0].min(initial=1)
        return next((draws for draws in DRAWS if draws * thinnest >= DRAWS_IN_A_TAIL), None)

    def _require_resolution(self, belief: Belief, draws: int | None) -> None:
        """Refuse thresholds that this posterior's chances are too coarse to be held against."""
        if draws is None:
            compares_pairs = bool(self._margins) or self.control is not None
            lacks_link = compares_pairs and not belief.target.structure.link
            if lacks_link or not belief.posterior.marginals(belief.target, belief.x):
                raise ValueError(
                    "this posterior's chances come from draws, which cannot resolve a threshold "
                    f"within {DRAWS_IN_A_TAIL / DRAWS[-1]:.0e} of 0 or 1"
                )
        elif 2 * belief.posterior.most_draws < draws:
            raise ValueError(
                "a trial's thresholds need more posterior draws than this method keeps; give it "
                f"{draws:,}, as NUTS does by default"
            )

    def _first_standing(self, problem: Problem, inner: BayesState, zero: Array) -> Standing:
        """Before any look, every arm remains, with equal shares within any floors."""
        n_arms = problem.n_arms
        undropped = jnp.zeros(n_arms, jnp.int32)
        position = 0 if self.control is None else protocol.control_position(self.control, problem)
        shares = floored(self.policy.rule, jnp.full(n_arms, 1 / n_arms, float), undropped == 0)
        shape = (DRAWS_FOR_AN_ESTIMATE, inner.target.size) if _varies_by_patient(inner) else ()
        no_estimate = jnp.full(shape, jnp.nan, float)
        control = zero + position
        return Standing(
            ending=zero + OPEN,
            leader=control,
            first_control=control,
            dropped_at=undropped,
            dropped_for=undropped,
            shares=shares,
            n_rows=zero,
            estimate=no_estimate,
        )

    def choose_in(self, state: TrialState, context: Context, key: Array) -> Choice:
        if context.available is not None:
            raise ValueError("a trial decides which arms are open, so it cannot take `available`")
        standing = state.standing
        fixed = select.by_chances(standing.shares, fork(key, 0))
        if state.allocates_alike:
            return fixed
        context = replace(context, available=standing.remaining)
        adaptive = choice_of(self.policy, state.inner, context, fork(key, 1))
        is_adapting = (state.looks_made > 0) & standing.is_open
        arm = jnp.where(is_adapting, adaptive.arm, fixed.arm)
        if adaptive.probs is None:
            return Choice(arm=arm)
        return where(is_adapting, adaptive, fixed)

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
        def at_look(setting: ByLook) -> Array:
            return jnp.asarray(np.resize(setting, len(self.looks)), float)[look]

        def margin_at_look(margin: tuple[ByLook, ByLook] | None) -> Margin | None:
            if margin is None:
                return None
            size, probability = margin
            return Margin(size=at_look(size), probability=at_look(probability))

        return Thresholds(
            superiority=at_look(self.superiority),
            inferiority=at_look(self.inferiority),
            futility=margin_at_look(self.futility),
            equivalence=margin_at_look(self.equivalence),
        )

    def _look(self, limits: Thresholds, state: TrialState) -> TrialState:
        """One interim analysis: refit, judge the remaining arms, and set the next allocation."""
        before = state.standing
        key = fork(seed_key(state.checksum), state.looks_made)
        inner = self.policy.refit(state.inner, fork(key, _REFIT_STREAM))
        n_rows = inner.rows.count
        was_open = before.is_open

        typical_patient = Context(x=state.total_x.value / n_rows.astype(float))
        belief = self.policy.belief(inner, typical_patient, fork(key, _BELIEF_STREAM))
        belief = belief.among(before.remaining)

        # A look decides nothing while the rewards' scale is unknown, or the draws are too few.
        limits = limits.unreachable_if(~jnp.asarray(belief.posterior.has_scale))
        if state.blind_looks is not None:
            is_blind = ~(belief.effective_draws >= ENOUGH_OF_THE_DRAWS * inner.target.draws_asked)
            limits = limits.unreachable_if(jnp.asarray(is_blind))
            state = replace(state, blind_looks=state.blind_looks + jnp.int32(is_blind & was_open))

        if self.control is None:
            verdict = without_control(belief, limits)
        else:
            verdict = against_control(belief, limits, before.leader)

        shares = self._next_shares(state, belief, verdict, key)
        if _varies_by_patient(inner):
            estimate = belief.posterior.draws(fork(key, _ESTIMATE_STREAM), DRAWS_FOR_AN_ESTIMATE)
        else:
            estimate = belief.rewards[verdict.leader]
        after = before.after(verdict, shares, n_rows, estimate)
        return replace(state, inner=inner, standing=where(was_open, after, before))

    def _next_shares(
        self, state: TrialState, belief: Belief, verdict: Verdict, key: Array
    ) -> Array:
        """The rule's chances among the arms that remain; once the trial ends, only the leader."""
        shares = state.standing.shares
        if state.allocates_alike:
            survivors = belief.among(verdict.reasons == 0)
            shares = self.policy.rule.probs(survivors, fork(key, _SHARES_STREAM))
        goes_on = verdict.ending == OPEN
        return jnp.where(goes_on, shares, select.certain(verdict.leader, len(shares)).probs)

    def _allocates_alike(self, belief: Belief, key: Array) -> bool:
        """Without covariates or a clock, a rule's chances change only when the posterior does."""
        choosers = ("choose", "choose_in")
        has_own_choice = any(overrides(self.policy, Bayes, method) for method in choosers)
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
        standing = state.standing
        is_over = state.looks_made == len(self.looks)
        estimate = standing.estimate
        if _varies_by_patient(state.inner):
            estimate = _average_rewards(state.inner, estimate, standing.n_rows)[standing.leader]
        outcome = {
            "ending": jnp.where(is_over & standing.is_open, LIMIT, standing.ending),
            "dropped_at": standing.dropped_at,
            "dropped_for": standing.dropped_for,
            "chosen": standing.leader,
            "estimate": estimate,
        }
        if self.control is not None:
            is_beaten = standing.leader != standing.first_control
            outcome["control_beaten"] = is_beaten.astype(jnp.int32)
        return outcome


def _varies_by_patient(inner: BayesState) -> bool:
    """Whether an arm's mean reward over patients may differ from a typical patient's."""
    if not inner.rows.x.size:
        return False
    probe = inner.target.density.probe
    return degree(lambda x: inner.target.rewards(probe.theta, x), probe.x[0]) > 1


def _average_rewards(inner: BayesState, thetas: Array, n_rows: Array) -> Array:
    """Each arm's mean reward, over these draws and the first `n_rows` patients."""

    def total(chunk: Rows, weight: Array) -> Array:
        of_draws = jax.vmap(inner.target.rewards, (0, None))
        return matmul(weight, jax.vmap(of_draws, (None, 0))(thetas, chunk.x).mean(1))

    rows = replace(inner.rows, count=n_rows)
    return sum_chunks(total, rows, 0, MANY_ROWS) / n_rows.astype(float)
