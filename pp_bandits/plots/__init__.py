"""Figures. Each plot returns a matplotlib Figure and changes no global style.

With `ax=` a plot draws on your axes, in your style; `title=None` leaves out the heading, and
`bands=False` the intervals.
"""

from pp_bandits.plots.assessments import p_best, ranks
from pp_bandits.plots.bars import arm_shares
from pp_bandits.plots.cards import scorecard
from pp_bandits.plots.curves import best_arm_share, paired_regret, regret, reward
from pp_bandits.plots.palette import looks
from pp_bandits.plots.posteriors import evolution, forest, pair
from pp_bandits.plots.reports import errors
from pp_bandits.plots.style import house_style, save
from pp_bandits.plots.sweeps import correct_selection, simple_regret, sweep
from pp_bandits.plots.trials import trial

__all__ = ["arm_shares", "best_arm_share", "paired_regret", "regret", "reward", "sweep", "trial"]
__all__ += ["correct_selection", "scorecard", "simple_regret"]
__all__ += ["errors", "evolution", "forest", "p_best", "pair", "ranks"]
__all__ += ["house_style", "looks", "save"]
