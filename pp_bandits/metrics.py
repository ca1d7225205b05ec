"""Numbers with intervals over seeds, from `pb.simulate`, `pb.sweep` or `pb.assess`."""

from pp_bandits.analyse.assessed import coverage, errors, table
from pp_bandits.analyse.metrics import (
    arm_shares,
    best_arm_share,
    over_seeds,
    paired_regret,
    regret,
    reward,
    stuck,
    trial,
)

__all__ = ["over_seeds", "paired_regret", "regret", "reward", "table", "trial"]
__all__ += ["arm_shares", "best_arm_share", "coverage", "errors", "stuck"]
