"""Any policy, made to learn in batches."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.core import validate
from pp_bandits.core.contracts import Policy, State
from pp_bandits.core.records import Choice, Context, Observation, Problem, blank_rows, row_at
from pp_bandits.decide.wrapper import Wrapper, WrapperState
from pp_bandits.kernels.lockstep import when
from pp_bandits.kernels.slices import with_slot


class HeldBack(NamedTuple):
    """The rows of the batch so far, which the wrapped policy has not seen."""

    rows: Observation
    n_rows: Array


class Batched(Wrapper):
    """A policy that is given its rewards in batches, and learns nothing in between.

    It sees the rows that are held back as `context.pending`. Round a `pb.Trial`, a look waits for
    the end of its batch. Inside one, a look also ends a batch.

    Args:
        policy: The policy to wrap.
        size: The number of rows in a batch. It takes the place of the policy's `refit_every`.

    Examples:
        >>> policies = {"late": pb.policies.Batched(pb.policies.Greedy(), size=4)}
        >>> runs = pb.simulate(pb.envs.Bernoulli([0, 1]), policies, steps=6, seeds=1)
        >>> runs["arm"].values.ravel().tolist()
        [0, 1, 0, 1, 1, 1]
    """

    passes_rows_on = True

    def __init__(self, policy: Policy, size: int) -> None:
        super().__init__(policy)
        self.size = validate.whole("size", size)

    @property
    def refit_every(self) -> int:  # type: ignore[override]
        return self.size

    def init_own(self, problem: Problem, key: Array) -> HeldBack:
        rows = blank_rows(problem.n_features, min(self.size, problem.capacity))
        return HeldBack(rows=jax.tree.map(jnp.asarray, rows), n_rows=jnp.zeros((), jnp.int32))

    def choose_in(self, state: WrapperState, context: Context, key: Array) -> Choice:
        pending = state.own.n_rows + (0 if context.pending is None else context.pending)
        return super().choose_in(state, replace(context, pending=pending), key)

    def update(self, state: WrapperState, observation: Observation) -> WrapperState:
        held = state.own
        rows = with_slot(held.rows, observation, held.n_rows)
        state = replace(state, own=HeldBack(rows=rows, n_rows=held.n_rows + 1))
        return when(state.own.n_rows == self.size, self._hand_over, state)

    def refit(self, state: WrapperState, key: Array) -> WrapperState:
        return super().refit(self._hand_over(state), key)

    def _hand_over(self, state: WrapperState) -> WrapperState:
        held = state.own

        def learn(row: Array, inner: State) -> State:
            return self.policy.update(inner, row_at(held.rows, row))

        inner = lax.fori_loop(jnp.int32(0), held.n_rows, learn, state.inner)
        return replace(state, inner=inner, own=held._replace(n_rows=jnp.zeros_like(held.n_rows)))
