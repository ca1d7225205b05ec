"""An adaptive trial round a Bayesian policy: looks, dropped arms, and stopping for superiority."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pp_bandits.core import validate
from pp_bandits.core.conformance import choice_of
from pp_bandits.core.contracts import Policy
from pp_bandits.core.records import Choice, Context, Observation, Problem
from pp_bandits.core.settings import changed, is_builtin, is_data, pytree
from pp_bandits.decide.bayes import Bayes, BayesState
from pp_bandits.decide.rules import allocation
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


@pytree("policy", "looks", "superiority", "inferiority", static=("_draws",))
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
    _draws: int | None = None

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
        draws, n_arms = self._draws_needed, problem.n_arms
        inner = self.policy.init(replace(problem, draws=min(draws, DRAWS[-1])), key)
        if 2 * self.policy._method(inner)._distinct_draws(inner.posterior) < draws <= DRAWS[-1]:
            raise ValueError(
                "a trial's thresholds need more posterior draws than this method keeps; leave "
                f"draws_per_refit out, or give it {draws:,}"
            )
        none, everyone = jnp.zeros((), jnp.int32), jnp.ones(n_arms, bool)
        shares, total_x = jnp.full(n_arms, 1 / n_arms, float), Sum.zeros((problem.n_features,))
        return TrialState(inner, none, everyone, none - 1, shares, total_x, jnp.uint32(0))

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
        return when(due, self._look, state._replace(looks_made=passed))

    def _look(self, state: TrialState) -> TrialState:
        key = fork(seed_key(state.checksum), state.looks_made)
        inner = self.policy.refit(state.inner, fork(key, 0))
        typical = Context(x=state.total_x.value / inner.rows.count.astype(float))
        belief = self.policy._belief(inner, typical, fork(key, 1), self._draws_needed)
        if self._draws_needed > DRAWS[-1] and not belief._marginals:
            raise ValueError(
                "this posterior's chances come from draws, which cannot resolve a threshold "
                f"within {DRAWS_IN_A_TAIL / DRAWS[-1]:.0e} of 0 or 1"
            )

        def losers(active: Array, p_best: Array) -> Array:
            low = active & (p_best < jnp.minimum(self.inferiority, p_best.max()))
            leaves_rivals = (active & ~low).sum() > 1
            return low & (leaves_rivals | (p_best < 1 - self.superiority))

        def drop(found: tuple[Array, Array]) -> tuple[Array, Array]:
            rest = found[0] & ~losers(*found)
            return rest, belief.p_best_among(rest)

        start = state.active, belief.p_best_among(state.active)
        active, p_best = lax.while_loop(lambda found: losers(*found).any(), drop, start)
        winner = jnp.where(p_best.max() > self.superiority, p_best.argmax().astype(jnp.int32), -1)
        shares = state.shares
        if self._allocates_alike(state):
            shares = allocation(self.policy.rule, belief.restricted(active, p_best), fork(key, 2))
        shares = jnp.where(winner < 0, shares, select.certain(winner, len(active)).probs)
        decided = state.active, state.winner, state.shares
        active, winner, shares = where(state.winner < 0, (active, winner, shares), decided)
        return state._replace(inner=inner, active=active, winner=winner, shares=shares)

    @property
    def _draws_needed(self) -> int:
        if self._draws:
            return self._draws
        tail = min(each or 1 for each in (1 - self.superiority, self.inferiority))
        return next((n for n in DRAWS if n * tail >= DRAWS_IN_A_TAIL), DRAWS[-1] + 1)

    def _allocates_alike(self, state: TrialState) -> bool:
        """Without covariates, a built-in rule's chances change only when the posterior does."""
        plain = is_builtin(self.policy) and is_data(self.policy.rule)
        return plain and not state.inner.target.n_features

    def accepts(self, state: TrialState, reward: Array) -> Array:
        return self.policy.accepts(state.inner, reward)

    def health(self, state: TrialState) -> dict[str, Array]:
        return self.policy.health(state.inner)

    def quantities(self, state: TrialState) -> dict[str, Array]:
        return self.policy.quantities(state.inner)

    def _closing_health(self, state: TrialState, key: Array) -> dict[str, Array]:
        # Rows may have come since the last look.
        return self.policy._closing_health(
            self.policy.refit(state.inner, fork(key, 0)), fork(key, 1)
        )

    def _winner(self, state: TrialState) -> Array:
        return state.winner

    def _for_problem(self, problem: Problem) -> Policy:
        inner: Any = self.policy._for_problem(problem) if is_builtin(self.policy) else self.policy
        return changed(self, policy=inner, _draws=self._draws_needed)


def require_a_look(policy: Policy, n_rows: int) -> None:
    if isinstance(policy, Trial) and policy.looks[0] > n_rows:
        raise ValueError(
            f"the trial's first look is at {policy.looks[0]:,} outcomes, but a run has {n_rows:,}"
        )
