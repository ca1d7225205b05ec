"""How a trial stands between its looks."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pp_bandits.core.contracts import State
from pp_bandits.core.records import OPEN, SUPERIORITY
from pp_bandits.decide.effects import Estimate
from pp_bandits.decide.looks import Verdict
from pp_bandits.inference.belief import Belief
from pp_bandits.kernels.sums import Sum


class Standing(NamedTuple):
    """What the last look found, which stays as it is once the trial has stopped."""

    ending: Array
    """A position in `ENDINGS`, which is `OPEN` while the trial goes on."""
    leader: Array
    """The best arm that has succeeded; else the control; else the arm likeliest to be best."""
    first_control: Array
    remaining: Array
    """A mask of the arms that no look has closed, with any that are yet to join."""
    succeeded_at: Array
    """For each arm, the number of outcomes at the look at which it succeeded, or 0."""
    dropped_at: Array
    """Likewise for the look that dropped it."""
    dropped_for: Array
    """For each arm, a position in `REASONS`, or 0."""
    shares: Array
    """The allocation until the next look, with a row for each stage of `Joining`."""
    estimate: Estimate

    @classmethod
    def before_any_look(cls, control: int, shares: Array, estimate: Estimate) -> "Standing":
        zero = jnp.zeros((), jnp.int32)
        never = jnp.zeros(shares.shape[1], jnp.int32)
        return cls(
            ending=zero + OPEN,
            leader=zero + control,
            first_control=zero + control,
            remaining=never == 0,
            succeeded_at=never,
            dropped_at=never,
            dropped_for=never,
            shares=shares,
            estimate=estimate,
        )

    @property
    def is_open(self) -> Array:
        return self.ending == OPEN

    @property
    def succeeded(self) -> Array:
        return self.succeeded_at > 0

    def after(self, verdict: Verdict, waiting: Array, n_outcomes: Array) -> "Standing":
        """The trial goes on while any arm is `waiting` to be judged for the first time."""
        return self._replace(
            ending=jnp.where(waiting.any(), OPEN, verdict.ending),
            leader=verdict.leader,
            remaining=verdict.remaining | waiting,
            succeeded_at=jnp.where(verdict.succeeded, n_outcomes, self.succeeded_at),
            dropped_at=jnp.where(verdict.reasons > 0, n_outcomes, self.dropped_at),
            dropped_for=self.dropped_for + verdict.reasons,
        )

    def led_by_best_success(self, belief: Belief, is_last_look: Array) -> "Standing":
        """Under a fixed control, a trial in which any arm has succeeded ends in superiority."""
        has_success = self.succeeded.any()
        best = belief.among(self.succeeded).mean.argmax().astype(jnp.int32)
        is_over = ~self.is_open | is_last_look
        return self._replace(
            leader=jnp.where(has_success, best, self.leader),
            ending=jnp.where(has_success & is_over, SUPERIORITY, self.ending),
        )


class Joining(NamedTuple):
    """When arms open. A new stage begins whenever one does."""

    opens_at: Array
    """For each arm, the number of patients before it."""
    stage_starts: Array
    has_outcomes: Array

    @property
    def waiting(self) -> Array:
        """No look judges a late arm by its prior alone."""
        return (self.opens_at > 0) & ~self.has_outcomes

    @property
    def open_by_stage(self) -> Array:
        """`[stages, n_arms]`."""
        return self.opens_at[None] <= self.stage_starts[:, None]

    def stage(self, n_patients: Array) -> Array:
        return (self.stage_starts <= n_patients).sum(dtype=jnp.int32) - 1

    def after(self, arm: Array) -> "Joining":
        is_pulled = jnp.arange(len(self.opens_at), dtype=jnp.int32) == arm
        return self._replace(has_outcomes=self.has_outcomes | is_pulled)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class TrialState:
    inner: State
    own: State
    """For a subclass that writes `init_own`."""
    n_outcomes: Array
    looks_made: Array
    standing: Standing
    joining: Joining | None
    total_x: Sum
    checksum: Array
    """Of the rows. It seeds a look's draws, so that every reader of a log decides alike."""
    blind_looks: Array | None
    """Those that had too few draws to decide anything, if the posterior can."""
    allocates_alike: bool = field(metadata={"static": True})
    """Whether every patient of a stage between two looks has the same chances."""
