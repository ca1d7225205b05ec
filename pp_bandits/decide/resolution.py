"""How many posterior draws a trial's thresholds need."""

from collections.abc import Sequence

import numpy as np

from pp_bandits.decide.protocol import ByLook
from pp_bandits.inference.belief import Belief

DRAWS = (2000, 32_000, 512_000)
"""A few sizes, so that a sweep over thresholds compiles few programs."""
DRAWS_IN_A_TAIL = 10
"""The fewest draws that must be expected beyond a threshold, for a look to resolve it."""


def draws_needed(thresholds: Sequence[ByLook]) -> int | None:
    """The fewest of `DRAWS` that resolve the most extreme threshold, if any do."""
    levels = np.hstack(thresholds)
    tails = np.minimum(levels, 1 - levels)
    # A threshold of exactly 0 or 1 is never crossed, so it needs no draws.
    thinnest = tails[tails > 0].min(initial=1)
    return next((draws for draws in DRAWS if draws * thinnest >= DRAWS_IN_A_TAIL), None)


def require_resolution(belief: Belief, draws: int | None, *, compares_pairs: bool) -> None:
    """Refuse thresholds that this posterior's chances are too coarse to be held against."""
    if draws is None:
        lacks_link = compares_pairs and not belief.target.structure.link
        if lacks_link or not belief.posterior.marginals(belief.target, belief.x):
            raise ValueError(
                "this posterior's chances come from draws, which cannot resolve a threshold "
                f"within {DRAWS_IN_A_TAIL / DRAWS[-1]:.0e} of 0 or 1"
            )
    elif 2 * belief.posterior.most_draws < draws:
        raise ValueError(
            "a trial's thresholds need more posterior draws than this method keeps; give it "
            f"{draws:,}, as NUTS does by default"
        )
