"""An adaptive trial round a Bayesian policy: its design, its allocation and its looks."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from pp_bandits.core import validate
from pp_bandits.core.conformance import choice_of
from pp_bandits.core.contracts import Policy, State
from pp_bandits.core.overrides import overrides
from pp_bandits.core.records import LIMIT, SUPERIORITY, Choice, Context, Observation, Problem
from pp_bandits.core.trees import changed
from pp_bandits.decide import protocol, resolution
from pp_bandits.decide.bayes import ENOUGH_OF_THE_DRAWS, Bayes, BayesState, bayes_states
from pp_bandits.decide.effects import Estimate
from pp_bandits.decide.looks import (
    Margin,
    Thresholds,
    with_fixed_control,
    with_promotion,
    without_control,
)
from pp_bandits.decide.protocol import Arm, ByLook, MarginByLook
from pp_bandits.decide.rules import floored
from pp_bandits.decide.standing import Joining, Standing, TrialState
from pp_bandits.decide.wrapper import Wrapper, layers
from pp_bandits.gaussian.newton import where
from pp_bandits.inference.belief import Belief
from pp_bandits.internals.reading import reads_argument
from pp_bandits.kernels import select
from pp_bandits.kernels.lockstep import when
from pp_bandits.kernels.random import fork, seed_key
from pp_bandits.kernels.sums import Sum

USUAL_SUPERIORITY = 0.99

# The random streams under a look's key.
_REFIT_STREAM = 0
_BELIEF_STREAM = 1
_SHARES_STREAM = 2
_ESTIMATE_STREAM = 3


class Trial(Wrapper):
    """A policy that runs an adaptive trial, with interim analyses, arm dropping and early stopping.

    Patients are allocated equally, within any floors, until the first interim analysis, or look.
    From then on `policy` allocates them, and is refitted at each look. With a control, each other
    arm succeeds, is dropped or stays open by itself. With covariates, a look compares the arms for
    a patient whose covariates are the mean of those seen so far. Each threshold and margin is one
    number, or one for each look; margins are on the scale of mean rewards. `pb.metrics.trial`
    summarises the runs, and docs/trials.md gives the rules in order.

    Args:
        policy: A `pb.Bayes`, or a wrapper of one. The looks take the place of its `refit_every`.
        looks: The numbers of known outcomes at which to look, `[n_looks]`, in increasing order.
        superiority: From 0.5 to 1, and by default 0.99. An arm succeeds when its probability of
            beating the control is over this. Without a control, an arm wins and the trial stops
            when its probability of being the best remaining arm is over this.
        inferiority: An arm is dropped when that probability is under this, from 0 to 0.5. Without
            a control, the last rivals are dropped only under `1 - superiority`, since that makes a
            winner too.
        control: The arm that the others are compared with, as a name or a position.
        futility: `(margin, probability)`. An arm is dropped when it leads the control by less than
            the margin, with more than the probability.
        equivalence: `(margin, probability)`. An arm is dropped when it lies within the margin of
            the control, with more than the probability. Without a control, the trial stops when
            all the remaining arms lie so near each other.
        success: In place of `superiority`, a list of `(margin, probability)`. An arm succeeds when
            it leads the control by every margin with more than its probability. A negative margin
            asks for non-inferiority.
        promote: Whether an arm that beats the control takes its place, so that the last arm left
            wins.
        lower_is_better: Whether the outcome is a harm or a cost. To lead is then to lie lower.
        joins: For each arm that opens late, by name or position, the number of patients before it.

    Examples:
        >>> policy = pb.Bayes(pb.models.BetaBernoulli(3), pb.Conjugate(), pb.rules.Proportional())
        >>> trial = pb.Trial(policy, looks=[100, 200], control=0)
        >>> env = pb.envs.Bernoulli([0.1, 0.9, 0.9])
        >>> first = pb.simulate(env, {"trial": trial}, steps=200, seeds=1).squeeze()
        >>> first["succeeded"].values.tolist(), int(first["size"])
        ([False, True, True], 100)
    """

    passes_rows_on = True
    _has_own_state = True
    # Set only when given, so that the descriptions in earlier agents' files still match.
    superiority: ByLook = USUAL_SUPERIORITY
    control: Arm | None = None
    futility: MarginByLook | None = None
    equivalence: MarginByLook | None = None
    success: Sequence[MarginByLook] = ()
    promote: bool = False
    joins: Mapping[Arm, int] | None = None

    def __init__(
        self,
        policy: Policy,
        *,
        looks: Iterable[int],
        superiority: ArrayLike | None = None,
        inferiority: ArrayLike = 0.01,
        control: Arm | None = None,
        futility: tuple[ArrayLike, ArrayLike] | None = None,
        equivalence: tuple[ArrayLike, ArrayLike] | None = None,
        success: Sequence[tuple[ArrayLike, ArrayLike]] | None = None,
        promote: bool = False,
        lower_is_better: bool = False,
        joins: Mapping[Arm, int] | None = None,
    ) -> None:
        *wrappers, core = layers(policy)
        validate.instance("a trial's policy", core, Bayes)
        if any(isinstance(wrapper, Trial) for wrapper in wrappers):
            raise ValueError("a trial's policy cannot be another trial")
        protocol.require_consistent(
            has_control=control is not None,
            has_superiority=superiority is not None,
            has_success=success is not None,
            has_futility=futility is not None,
            promote=promote,
        )
        self.policy = policy
        self.looks = protocol.checked_looks(looks)
        n_looks = len(self.looks)
        if success is None:
            given = USUAL_SUPERIORITY if superiority is None else superiority
            self.superiority = protocol.by_look("superiority", given, n_looks, 0.5, 1)
        self.inferiority = protocol.by_look("inferiority", inferiority, n_looks, 0, 0.5)
        if control is not None:
            self.control = control
        if futility is not None:
            self.futility = protocol.checked_margin("futility", futility, n_looks)
        if equivalence is not None:
            self.equivalence = protocol.checked_margin("equivalence", equivalence, n_looks)
        if success is not None:
            self.success = protocol.checked_success(success, n_looks)
        if validate.flag("promote", promote):
            self.promote = True
        if validate.flag("lower_is_better", lower_is_better):
            self.lower_is_better = True
        if joins is not None:
            self.joins = protocol.checked_joins(joins, self.looks[-1])

    @property
    def refit_every(self) -> int:  # type: ignore[override]
        return math.gcd(*self.looks.tolist())

    def _keeps_control(self, n_arms: int) -> bool:
        """With one rival the two rules agree, and a beaten control is recorded as dropped."""
        is_a_duel = n_arms == 2 and not self.success
        return self.control is not None and not self.promote and not is_a_duel

    # Starting.

    def init(self, problem: Problem, key: Array) -> TrialState:
        self._require_suitable(problem)
        probabilities = (probability for _, probability in self._margins)
        draws = resolution.draws_needed([self.superiority, self.inferiority, *probabilities])
        asked = replace(
            problem, draws=draws or resolution.DRAWS[0], lower_is_better=self.lower_is_better
        )
        inner = self.policy.init(asked, key)
        bayes = _bayes_state(inner)
        belief = self._bayes.belief(bayes, Context(x=jnp.zeros(problem.n_features)), key)
        compares_pairs = bool(self._margins) or self.control is not None
        resolution.require_resolution(belief, draws, compares_pairs=compares_pairs)

        joining = self._joining(problem)
        by_stage = joining.open_by_stage if joining else belief.available[None]
        control = protocol.position_of("control", self.control or 0, problem)
        shares = jax.vmap(self._equal_shares)(by_stage)
        zero = jnp.zeros((), jnp.int32)
        # A posterior whose worth in draws is a plain number always has enough of them.
        can_be_blind = not isinstance(belief.effective_draws, float)
        return TrialState(
            inner=inner,
            own=self.init_own(problem, key),
            n_outcomes=zero,
            looks_made=zero,
            standing=Standing.before_any_look(control, shares, Estimate.unknown(bayes)),
            joining=joining,
            total_x=Sum.zeros((problem.n_features,)),
            checksum=jnp.uint32(0),
            blind_looks=zero if can_be_blind else None,
            allocates_alike=self._allocates_alike(belief, key),
        )

    @property
    def _bayes(self) -> Bayes:
        *_, core = layers(self.policy)
        return cast(Bayes, core)

    @property
    def _margins(self) -> list[MarginByLook]:
        return [margin for margin in (*self.success, self.futility, self.equivalence) if margin]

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

    def _joining(self, problem: Problem) -> Joining | None:
        if not self.joins:
            return None
        times = np.array(protocol.joining_times(self.joins, self.control, problem), np.int32)
        return Joining(
            opens_at=jnp.asarray(times),
            stage_starts=jnp.asarray(np.unique(times)),
            has_outcomes=jnp.zeros(problem.n_arms, bool),
        )

    def _equal_shares(self, arms: Array) -> Array:
        return floored(self._bayes.rule, arms.astype(float) / arms.sum(dtype=float), arms)

    def _allocates_alike(self, belief: Belief, key: Array) -> bool:
        """Without covariates or a clock, a rule's chances change only when the posterior does."""
        has_own_choice = any(
            overrides(layer, Wrapper if isinstance(layer, Wrapper) else Bayes, method)
            for layer in layers(self.policy)
            for method in ("choose", "choose_in")
        )
        if belief.x.size or has_own_choice:
            return False

        def chances(t: Array) -> Array:
            return self._bayes.rule.probs(changed(belief, t=t), key)

        return not reads_argument(chances, belief.t)

    # Each patient.

    def choose_in(self, state: TrialState, context: Context, key: Array) -> Choice:
        if context.available is not None:
            raise ValueError("a trial decides which arms are open, so it cannot take `available`")
        standing = state.standing
        shares = standing.shares[0]
        open_arms = standing.remaining
        if joining := state.joining:
            n_patients = state.n_outcomes + (0 if context.pending is None else context.pending)
            shares = standing.shares[joining.stage(n_patients)]
            open_arms &= joining.opens_at <= n_patients

        fixed = select.by_chances(shares, fork(key, 0))
        if state.allocates_alike:
            return fixed
        context = replace(context, available=open_arms)
        adaptive = choice_of(self.policy, state.inner, context, fork(key, 1))
        is_adapting = (state.looks_made > 0) & standing.is_open
        if adaptive.probs is None:
            return Choice(arm=jnp.where(is_adapting, adaptive.arm, fixed.arm))
        return where(is_adapting, adaptive, fixed)

    def update(self, state: TrialState, observation: Observation) -> TrialState:
        bits = lax.bitcast_convert_type(jnp.asarray(observation.reward, jnp.float32), jnp.uint32)
        return replace(
            state,
            inner=self.policy.update(state.inner, observation),
            n_outcomes=state.n_outcomes + 1,
            joining=state.joining and state.joining.after(observation.arm),
            total_x=state.total_x.add(observation.x),
            checksum=31 * state.checksum + (bits >> 7) + observation.arm.astype(jnp.uint32),
        )

    # Each look.

    def refit(self, state: TrialState, key: Array) -> TrialState:
        passed = (jnp.asarray(self.looks) <= state.n_outcomes).sum(dtype=jnp.int32)
        due = passed > state.looks_made
        # Read out here, where they are arguments of the compiled loop rather than part of it.
        look = functools.partial(self._look, self._thresholds(passed - 1))
        return when(due, look, replace(state, looks_made=passed))

    def _thresholds(self, look: Array) -> Thresholds:
        def at_look(setting: ByLook) -> Array:
            return jnp.asarray(np.resize(setting, len(self.looks)), float)[look]

        def margin_at_look(margin: MarginByLook) -> Margin:
            size, probability = margin
            return Margin(size=at_look(size), probability=at_look(probability))

        return Thresholds(
            superiority=at_look(self.superiority),
            success=tuple(map(margin_at_look, self.success)),
            inferiority=at_look(self.inferiority),
            futility=margin_at_look(self.futility) if self.futility else None,
            equivalence=margin_at_look(self.equivalence) if self.equivalence else None,
        )

    def _look(self, limits: Thresholds, state: TrialState) -> TrialState:
        """One interim analysis: refit, judge the open arms, and set the next allocation."""
        was_open = state.standing.is_open
        key = _key_of(state)
        inner = self.policy.refit(state.inner, fork(key, _REFIT_STREAM))
        bayes = _bayes_state(inner)
        typical_patient = Context(x=state.total_x.value / state.n_outcomes.astype(float))
        belief_key = fork(key, _BELIEF_STREAM)
        belief = self._bayes.belief(bayes, typical_patient, belief_key)

        # A look decides nothing while the rewards' scale is unknown, or the draws are too few.
        limits = limits.unreachable_if(~jnp.asarray(belief.posterior.has_scale))
        if state.blind_looks is not None:
            is_blind = ~(belief.effective_draws >= ENOUGH_OF_THE_DRAWS * bayes.target.draws_asked)
            limits = limits.unreachable_if(jnp.asarray(is_blind))
            state = replace(state, blind_looks=state.blind_looks + jnp.int32(is_blind & was_open))

        after = self._judged(state, belief, limits)
        upright_state = replace(bayes, lower_is_better=False)
        upright = self._bayes.belief(upright_state, typical_patient, belief_key)
        after = after._replace(
            shares=self._next_shares(state, after, belief, fork(key, _SHARES_STREAM)),
            estimate=Estimate.of(bayes, upright, fork(key, _ESTIMATE_STREAM)),
        )
        return replace(state, inner=inner, standing=where(was_open, after, state.standing))

    def _judged(self, state: TrialState, belief: Belief, limits: Thresholds) -> Standing:
        before = state.standing
        waiting = state.joining.waiting if state.joining else jnp.zeros(belief.n_arms, bool)
        of_open_arms = belief.among(before.remaining & ~waiting)
        if self._keeps_control(belief.n_arms):
            verdict = with_fixed_control(of_open_arms, limits, before.first_control)
            after = before.after(verdict, waiting, state.n_outcomes)
            return after.led_by_best_success(belief, state.looks_made == len(self.looks))
        if self.control is None:
            verdict = without_control(of_open_arms, limits)
        else:
            verdict = with_promotion(of_open_arms, limits, before.leader)
        return before.after(verdict, waiting, state.n_outcomes)

    def _next_shares(self, state: TrialState, after: Standing, belief: Belief, key: Array) -> Array:
        """The rule's chances among the open arms; once the trial ends, only the leader."""
        shares = after.shares
        if state.allocates_alike:
            survivors = belief.among(after.remaining)
            stages = state.joining.open_by_stage if state.joining else [after.remaining]
            shares = jnp.stack([self._bayes.rule.probs(survivors.among(s), key) for s in stages])
        only_leader = select.certain(after.leader, belief.n_arms).probs
        return jnp.where(after.is_open, shares, only_leader[None])

    # Reporting.

    def recommend(self, state: TrialState, context: Context, key: Array) -> Array:
        best = self.policy.recommend(self._up_to_date(state), context, key)
        leader = state.standing.leader
        return leader if best is None else jnp.where(state.standing.is_open, best, leader)

    def health(self, state: TrialState) -> dict[str, Array]:
        blind = {} if state.blind_looks is None else {"blind_looks": state.blind_looks}
        return self.policy.health(state.inner) | blind

    def final_health(self, state: TrialState, key: Array) -> dict[str, Array]:
        return self.policy.final_health(self._up_to_date(state), key)

    def _up_to_date(self, state: TrialState) -> State:
        """The policy's state, with any rows that have come since the last look."""
        return self.policy.refit(state.inner, fork(_key_of(state), _REFIT_STREAM))

    def winner(self, state: TrialState) -> Array:
        return jnp.where(state.standing.ending == SUPERIORITY, state.standing.leader, -1)

    def outcome(self, state: TrialState) -> dict[str, Array]:
        standing = state.standing
        is_over = state.looks_made == len(self.looks)
        outcome = {
            "ending": jnp.where(is_over & standing.is_open, LIMIT, standing.ending),
            "dropped_at": standing.dropped_at,
            "dropped_for": standing.dropped_for,
            "chosen": standing.leader,
            "estimate": standing.estimate.rewards(_bayes_state(state.inner))[standing.leader],
        }
        if self.control is None:
            return outcome
        least_margin = min((np.min(size) for size, _ in self.success), default=0)
        return outcome | {
            "control": standing.first_control,
            "control_beaten": standing.succeeded.any().astype(jnp.int32),
            "succeeded": standing.succeeded,
            "succeeded_at": standing.succeeded_at,
            "null_lead": jnp.asarray(float(least_margin)),
            "winner_if_cut_short": jnp.where(
                standing.succeeded.any() & self._keeps_control(len(standing.remaining)),
                standing.leader,
                -1,
            ),
        }


def _key_of(state: TrialState) -> Array:
    return fork(seed_key(state.checksum), state.looks_made)


def _bayes_state(inner: State) -> BayesState:
    return bayes_states(inner)[0]
