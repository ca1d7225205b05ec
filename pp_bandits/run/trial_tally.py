"""What a trial's summary needs of a run, however sparsely its steps are recorded."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pp_bandits.core.records import LIMIT, OPEN
from pp_bandits.io.runs import joined
from pp_bandits.kernels.sums import Sum
from pp_bandits.run.learner import Learner, Learning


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
        means = self.means.value
        winner = learner.winner(learning)
        is_right = (winner >= 0) & ((means >= means[winner]).sum() == 1)
        judged = {
            "size": self.pulls.sum(dtype=jnp.int32),
            "winner": winner,
            "right_winner": is_right.astype(jnp.int32),
            "pulls": self.pulls,
        }

        reported = {"chosen": winner} | learner.policy.outcome(learning.policy)
        ending = learner.ending(learning)
        reported["ending"] = jnp.where(ending == OPEN, LIMIT, ending)
        if "estimate" in reported:
            error = reported["estimate"] - means[reported["chosen"]] / steps
            reported["estimate_error"] = error.astype(float)
        return joined(judged, reported)
