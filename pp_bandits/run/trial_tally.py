"""What a trial's summary needs of a run, however sparsely its steps are recorded."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pp_bandits.core.records import LIMIT, OPEN, SUPERIORITY
from pp_bandits.io.runs import joined
from pp_bandits.kernels.sums import Sum
from pp_bandits.run.learner import Learner, Learning

ROUNDING = 1e-6
"""Relative to their size, means this near count as equal."""


def is_still_open(learner: Learner, learning: Learning) -> Array:
    """Whether the trial takes another patient, as it does after a last look that ended nothing."""
    ending = learner.ending(learning)
    return (ending == OPEN) | (ending == LIMIT)


class TrialTally(NamedTuple):
    pulls: Array
    means: Sum
    """Each arm's true mean, summed over every round."""

    @classmethod
    def zeros(cls, n_arms: int) -> "TrialTally":
        return cls(jnp.zeros(n_arms, jnp.int32), Sum.zeros((n_arms,)))

    def after(self, arm: Array, means: Array, counts: Array | bool) -> "TrialTally":
        is_pulled = counts & (jnp.arange(len(means), dtype=jnp.int32) == arm)
        return TrialTally(self.pulls + is_pulled.astype(jnp.int32), self.means.add(means))

    def outcome(self, learner: Learner, learning: Learning, steps: int) -> dict[str, Array]:
        """The policy's own account of the trial, and how that compares with the truth."""
        means = self.means.value / steps
        merits = -means if learner.lower_is_better else means
        reported = learner.policy.outcome(learning.policy)
        ending = learner.ending(learning)
        winner = learner.winner(learning)
        if "winner_if_cut_short" in reported:
            winner = jnp.where(ending == OPEN, reported.pop("winner_if_cut_short"), winner)

        is_right = (winner >= 0) & ((merits >= merits[winner]).sum() == 1)
        judged = {
            "size": self.pulls.sum(dtype=jnp.int32),
            "winner": winner,
            "right_winner": is_right.astype(jnp.int32),
            "pulls": self.pulls,
        }
        if "null_lead" in reported:
            null = merits[reported["control"]] + reported.pop("null_lead")
            is_null = merits <= null + ROUNDING * abs(merits).max()
            judged["false_success"] = (reported["succeeded"] & is_null).any().astype(jnp.int32)

        reported = {"chosen": winner} | reported
        ending = jnp.where(winner >= 0, SUPERIORITY, ending)
        reported["ending"] = jnp.where(ending == OPEN, LIMIT, ending)
        if "estimate" in reported:
            error = reported["estimate"] - means[reported["chosen"]]
            reported["estimate_error"] = error.astype(float)
        return joined(judged, reported)
