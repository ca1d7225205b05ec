"""Numbers with intervals over seeds, from the result of `pb.simulate` or `pb.sweep`."""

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

__all__ = [
    "arm_shares",
    "best_arm_share",
    "over_seeds",
    "paired_regret",
    "regret",
    "reward",
    "stuck",
    "trial",
]
