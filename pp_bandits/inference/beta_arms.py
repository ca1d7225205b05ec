"""The exact posterior of Bernoulli arms: add the wins and the losses to a Beta prior's shapes."""

from typing import NamedTuple, cast

import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.core.records import Observation
from pp_bandits.inference.base import Inference
from pp_bandits.inference.posteriors import Betas
from pp_bandits.kernels.sums import Sum
from pp_bandits.model.rows import LARGEST_CHUNK, Rows, normalised, sum_chunks
from pp_bandits.model.structure import FEW_ROWS, BetaArms
from pp_bandits.model.target import Target


class Tally(NamedTuple):
    """What `update` has seen. Counts are integers unless they fade, as float32 stops at 2**24."""

    wins: Array
    losses: Array
    latest: Array
    """Under a window, `2 * arm + won` of its rows, in a ring."""
    oldest: Array
    """The place in that ring of the row that leaves next."""

    def counted(self, arm: Array, won: Array, times: int) -> "Tally":
        pulled = jnp.arange(len(self.wins), dtype=jnp.int32) == arm
        wins = times * (pulled & won).astype(self.wins.dtype)
        losses = times * (pulled & ~won).astype(self.wins.dtype)
        return self._replace(wins=self.wins + wins, losses=self.losses + losses)


class BetaState(NamedTuple):
    alpha: Array
    beta: Array
    tally: Tally
    """It serves a policy that keeps no rows."""
    fitted: Sum
    """The wins and the losses, `[2, n_arms]`, in the rows that the last refit was given."""


class BetaCounts(Inference):
    """Rows decide where there are any, so it is right whether or not `update` is called."""

    def init(self, target: Target, key: Array) -> BetaState:
        none = jnp.zeros(target.n_arms, float if target.discount else jnp.int32)
        latest = jnp.full(target.window or 0, -1, jnp.int32)
        tally = Tally(wins=none, losses=none, latest=latest, oldest=jnp.int32(0))
        alpha, beta = jnp.asarray(_arms(target).shapes)
        return BetaState(alpha=alpha, beta=beta, tally=tally, fitted=Sum.zeros((2, target.n_arms)))

    def update(self, target: Target, state: BetaState, observation: Observation) -> BetaState:
        tally = state.tally
        arm = observation.arm.astype(jnp.int32)
        won = observation.reward > 0
        if discount := target.discount:
            tally = tally._replace(wins=discount * tally.wins, losses=discount * tally.losses)
        if target.window:
            leaving = tally.latest[tally.oldest]
            arriving = 2 * arm + jnp.int32(won)
            tally = tally.counted(leaving // 2, leaving % 2 == 1, -1)._replace(
                latest=lax.dynamic_update_index_in_dim(tally.latest, arriving, tally.oldest, 0),
                oldest=(tally.oldest + 1) % target.window,
            )
        return state._replace(tally=tally.counted(arm, won, 1))

    def refit(self, target: Target, state: BetaState, rows: Rows, key: Array) -> BetaState:
        if not len(rows.arm):
            return _with_shapes(target, state, state.tally.wins, state.tally.losses)
        counts = _outcomes(target, rows, first=0, chunk=LARGEST_CHUNK)
        state = state._replace(fitted=Sum.zeros(counts.shape).add(counts))
        return _with_shapes(target, state, *counts)

    def extend(
        self, target: Target, state: BetaState, rows: Rows, first: Array, key: Array
    ) -> BetaState:
        if not len(rows.arm) or target.memory:
            return self.refit(target, state, target.remembered(rows), key)
        earlier = Sum(*(jnp.where(first > 0, each, 0) for each in state.fitted))
        fitted = earlier.add(_outcomes(target, rows, first, chunk=FEW_ROWS))
        return _with_shapes(target, state._replace(fitted=fitted), *fitted.value)

    def draw(self, target: Target, state: BetaState, key: Array) -> Array:
        return self.posterior(target, state).draw(key)

    def posterior(self, target: Target, state: BetaState) -> Betas:
        return Betas(state.alpha, state.beta, least=0 if _arms(target).has_small_shapes else 1)

    def needs_rows(self, target: Target) -> bool:
        return False

    def lanes(self, target: Target) -> int:
        return 1024


def _outcomes(target: Target, rows: Rows, first: Array | int, chunk: int) -> Array:
    """Each arm's weighted wins and losses from the row `first` on, `[2, n_arms]`."""

    def count(some: Rows, weight: Array) -> Array:
        outcome = some.arm + target.n_arms * (some.reward <= 0).astype(jnp.int32)
        matches = outcome[None] == jnp.arange(2 * target.n_arms, dtype=jnp.int32)[:, None]
        return jnp.where(matches, weight[None], 0).sum(1).reshape(2, -1)

    return sum_chunks(count, normalised(rows), first, chunk)


def _with_shapes(target: Target, state: BetaState, wins: Array, losses: Array) -> BetaState:
    alpha, beta = jnp.asarray(_arms(target).shapes)
    return state._replace(alpha=wins.astype(float) + alpha, beta=losses.astype(float) + beta)


def _arms(target: Target) -> BetaArms:
    return cast(BetaArms, target.structure)
