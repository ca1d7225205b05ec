"""Figures. Each function returns a matplotlib Figure and changes no global style."""

from pp_bandits.plots.curves import arm_shares, best_arm_share, regret, reward
from pp_bandits.plots.posteriors import errors, evolution, forest, pair
from pp_bandits.plots.style import save
from pp_bandits.plots.sweeps import sweep
from pp_bandits.plots.trials import trial

__all__ = [
    "arm_shares",
    "best_arm_share",
    "errors",
    "evolution",
    "forest",
    "pair",
    "regret",
    "reward",
    "save",
    "sweep",
    "trial",
]
