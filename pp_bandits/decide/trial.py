"""An adaptive trial round a Bayesian policy: looks, dropped arms, and stopping for superiority."""

import functools
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pp_bandits.core import validate
from pp_bandits.core.conformance import choice_of
from pp_bandits.core.overrides import overrides
from pp_bandits.core.records import Choice, Context, Observation, Problem
from pp_bandits.decide.bayes import ENOUGH_OF_THE_DRAWS, Bayes, BayesState
from pp_bandits.decide.rule import reads_of
from pp_bandits.decide.wrapper import Wrapper
from pp_bandits.gaussian.newton import where
from pp_bandits.kernels import select
from pp_bandits.kernels.lockstep import when
from pp_bandits.kernels.random import fork, seed_key
from pp_bandits.kernels.sums import Sum

DRAWS, DRAWS_IN_A_TAIL = (2000, 32_000, 512_000), 10
"""A few sizes, so that a sweep over thresholds compiles few programs."""


class TrialState(NamedTuple):
    inner: BayesState
    looks_made: Array
    active: Array
    winner: Array
    shares: Array
    """The allocation until the next look, where it is the same for every patient."""
    total_x: Sum
    checksum: Array
    """Of the rows. It seeds a look's draws, so that every reader of a log decides alike."""
    blind_looks: Array | None
    """Those that had too few draws to decide anything, if the posterior can."""


class Trial(Wrapper):
    """A policy that runs an adaptive trial, with interim analyses, arm dropping and early stopping.

    Patients are allocated equally until the first interim analysis, or look, and from then on by
    `policy`, which is refitted at each look. With covariates, a look compares the arms for a
    patient whose covariates are the mean of those seen so far. Runs gain `size`, `winner` and
    `right_winner` over (policy, seed), which `pb.metrics.trial` summarises.

    Args:
        policy: A `pb.Bayes`. The looks take the place of its `refit_every`.
        looks: The numbers of known outcomes at which to look, `[n_looks]`, in increasing order.
        superiority: An arm wins, and the trial stops, when its probability of being the best
            remaining arm is over this. It is from 0.5 to 1.
        inferiority: An arm is dropped when that probability is under this, which is from 0 to 0.5.
            Dropping is repeated among the remaining arms before a winner is sought. The
            last rivals are dropped only under `1 - superiority`, since that makes a winner too.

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

    def __init__(
        self,
        policy: Bayes,
        *,
        looks: Iterable[int],
        superiority: float = 0.99,
        inferiority: float = 0.01,
    ) -> None:
        validate.instance("a trial's policy", policy, Bayes)
        listed = list(looks) if isinstance(looks, Iterable) else []
        counts = [validate.whole("a look", look) for look in listed]
        if not counts or (np.diff(counts) <= 0).any():
            raise ValueError(f"looks must be increasing numbers of outcomes, not {looks!r}")
        validate.between("superiority", superiority, 0.5, 1)
        validate.between("inferiority", inferiority, 0, 0.5)
        self.policy, self.looks = policy, np.array(counts, np.int32)
        self.superiority, self.inferiority = superiority, inferiority

    @property
    def refit_every(self) -> int:  # type: ignore[override]
        return math.gcd(*self.looks.tolist())

    def init(self, problem: Problem, key: Array) -> TrialState:
        if problem.n_arm_features:
            raise ValueError("a trial compares fixed arms, so it cannot take arm_x")
        if self.looks[0] > problem.capacity and not problem.is_open_ended:
            first = f"the trial's first look is at {self.looks[0]:,} outcomes"
            raise ValueError(f"{first}, but a run has {problem.capacity:,}")
        tail = min(each or 1 for each in (1 - self.superiority, self.inferiority))
        draws, n_arms = next((n for n in DRAWS if n * tail >= DRAWS_IN_A_TAIL), 0), problem.n_arms
        inner = self.policy.init(replace(problem, draws=draws or DRAWS[0]), key)
        belief = self.policy.belief(inner, Context(x=jnp.zeros(problem.n_features)), key)
        if not draws and not belief.posterior.marginals(belief.target, belief.x):
            raise ValueError(
                "this posterior's chances come from draws, which cannot resolve a threshold "
                f"within {DRAWS_IN_A_TAIL / DRAWS[-1]:.0e} of 0 or 1"
            )
        if 2 * belief.posterior.most_draws < draws:
            raise ValueError(
                "a trial's thresholds need more posterior draws than this method keeps; give it "
                f"{draws:,}, as NUTS does by default"
            )
        none, everyone = jnp.zeros((), jnp.int32), jnp.ones(n_arms, bool)
        shares, total_x = jnp.full(n_arms, 1 / n_arms, float), Sum.zeros((problem.n_features,))
        blind = None if isinstance(belief.effective_draws, float) else none
        return TrialState(inner, none, everyone, none - 1, shares, total_x, jnp.uint32(0), blind)

    def choose_in(self, state: TrialState, context: Context, key: Array) -> Choice:
        if context.available is not None:
            raise ValueError("a trial decides which arms are open, so it cannot take `available`")
        fixed = select.by_chances(state.shares, fork(key, 0))
        if self._allocates_alike(state):
            return fixed
        inner = self.policy, state.inner, replace(context, available=state.active), fork(key, 1)
        own, adapting = choice_of(*inner), (state.looks_made > 0) & (state.winner < 0)
        arm = jnp.where(adapting, own.arm, fixed.arm)
        return Choice(arm=arm) if own.probs is None else where(adapting, own, fixed)

    def update(self, state: TrialState, observation: Observation) -> TrialState:
        inner = self.policy.update(state.inner, observation)
        bits = lax.bitcast_convert_type(jnp.asarray(observation.reward, jnp.float32), jnp.uint32)
        checksum = 31 * state.checksum + (bits >> 7) + observation.arm.astype(jnp.uint32)
        total_x = state.total_x.add(observation.x)
        return state._replace(inner=inner, total_x=total_x, checksum=checksum)

    def refit(self, state: TrialState, key: Array) -> TrialState:
        passed = (jnp.asarray(self.looks) <= state.inner.rows.count).sum(dtype=jnp.int32)
        due = passed > state.looks_made
        # Read out here, where they are arguments of the compiled loop rather than part of it.
        look = functools.partial(self._look, jnp.array([self.superiority, self.inferiority], float))
        return when(due, look, state._replace(looks_made=passed))

    def _look(self, thresholds: Array, state: TrialState) -> TrialState:
        key = fork(seed_key(state.checksum), state.looks_made)
        inner = self.policy.refit(state.inner, fork(key, 0))
        typical = Context(x=state.total_x.value / inner.rows.count.astype(float))
        belief = self.policy.belief(inner, typical, fork(key, 1)).among(state.active)
        start, (superiority, inferiority) = (state.active, belief.p_best), thresholds
        if state.blind_looks is not None:
            blind = ~(belief.effective_draws >= ENOUGH_OF_THE_DRAWS * inner.target.draws_asked)
            superiority, inferiority = jnp.where(blind, jnp.array([2.0, 0]), thresholds)
            state = state._replace(blind_looks=state.blind_looks + jnp.int32(blind))

        def losers(active: Array, p_best: Array) -> Array:
            low = active & (p_best < jnp.minimum(inferiority, p_best.max()))
            leaves_rivals = (active & ~low).sum() > 1
            return low & (leaves_rivals | (p_best < 1 - superiority))

        def drop(found: tuple[Array, Array]) -> tuple[Array, Array]:
            rest = found[0] & ~losers(*found)
            return rest, belief.among(rest).p_best

        active, p_best = lax.while_loop(lambda found: losers(*found).any(), drop, start)
        winner = jnp.where(p_best.max() > superiority, p_best.argmax().astype(jnp.int32), -1)
        shares = state.shares
        if self._allocates_alike(state):
            shares = self.policy.rule.probs(belief.among(active), fork(key, 2))
        shares = jnp.where(winner < 0, shares, select.certain(winner, len(active)).probs)
        decided = state.active, state.winner, state.shares
        active, winner, shares = where(state.winner < 0, (active, winner, shares), decided)
        return state._replace(inner=inner, active=active, winner=winner, shares=shares)

    def _allocates_alike(self, state: TrialState) -> bool:
        """Without covariates or a clock, a rule's chances change only when the posterior does."""
        has_own_choice = any(overrides(self.policy, Bayes, n) for n in ("choose", "choose_in"))
        if state.total_x.value.size or has_own_choice:
            return False
        return "t" not in reads_of(self.policy.rule, len(state.active))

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
        return state.winner
