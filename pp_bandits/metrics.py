"""Numbers with intervals over seeds, from `pb.simulate`, `pb.sweep` or `pb.assess`."""

from pp_bandits.analyse.assessed import coverage, errors
from pp_bandits.analyse.metrics import (
    arm_shares,
    best_arm_share,
    correct_selection,
    over_seeds,
    paired_regret,
    regret,
    reward,
    simple_regret,
    stuck,
)
from pp_bandits.analyse.tabling import table
from pp_bandits.analyse.trials import trial

__all__ = ["over_seeds", "paired_regret", "regret", "reward", "table", "trial"]
__all__ += ["arm_shares", "best_arm_share", "coverage", "errors", "stuck"]
__all__ += ["correct_selection", "simple_regret"]
