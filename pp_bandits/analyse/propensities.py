"""Hold a log's propensities against its arms.

Each check is a bet on terms whose mean is at most 1 if the propensities are true, whatever the
logger did: it may learn, read a context, shut arms or choose with certainty.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy import special

from pp_bandits.core.arrays import Floats, Integers

FALSE_ALARMS = 1e-4
STAKES = 0.99 / 2.0 ** np.arange(9)
ROUNDING = 0.03
"""The share by which a propensity that was written with two digits may be off."""


def contradiction(arm: Integers, prob: Floats, names: list[str]) -> str:
    """How the arms plainly contradict the propensities, if they do."""
    first = next(_contradictions(arm, prob, names), None)
    if first is None:
        return ""
    return (
        f"the log's arms contradict its propensities: {first}. Each must be the chance that its "
        "row's arm had, and no rows may be left out for their arm or reward"
    )


def _contradictions(arm: Integers, prob: Floats, names: list[str]) -> Iterator[str]:
    for each in np.unique(arm):
        weights = (arm == each) / prob
        if _is_above(weights, 1 + ROUNDING, FALSE_ALARMS / len(names)):
            often = f"{weights.mean():.2f} times as often"
            yield f"arm {names[each]!r} was chosen {often} as they allow"
    # Beside an arm with over half of the chance, the others must turn up with the rest of it.
    balance = np.where(prob > 0.5, 1 / prob, prob == 0.5)
    if _is_above(balance, 1 + ROUNDING, FALSE_ALARMS) or _leaves_a_gap(prob):
        yield "they leave a chance to other arms that too few rows show"
    if len(names) == 2:
        second = np.where(arm == 1, prob, 1 - prob).clip(0, 1)
        surprise = arm - second
        tilt = 2 * second - 1
        for bet in (1, -1, -tilt, -np.sign(tilt), tilt):
            if _is_above(1 + bet * surprise, 1 + ROUNDING / 3, FALSE_ALARMS):
                yield "the two arms were not chosen at the rates that they give"


def _leaves_a_gap(prob: Floats) -> bool:
    """Whether one number serves all rows, though no count of such chances adds up to 1."""
    if np.ptp(prob) > 1e-6 or abs(round(1 / prob[0]) * prob[0] - 1) < 2 * ROUNDING:
        return False
    covered = np.floor(1 / prob[0]) * prob[0]
    return bool(covered ** len(prob) < FALSE_ALARMS)


def require_of_chosen_arm(arm: Integers, prob: Floats, names: list[str]) -> None:
    """Refuse contradicted propensities that fit as the chances of one fixed arm."""
    if np.allclose(prob, 1 / len(names), rtol=ROUNDING):
        return
    misfits = [_misfit(arm == each, prob) for each in range(len(names))]
    if min(misfits) < 4:
        name = names[np.argmin(misfits)]
        remedy = "in the other arm's rows, give 1 minus it"
        if len(names) > 2:
            remedy = "give each row the chance of its own arm"
        raise ValueError(
            f"the propensities seem to be the chance of arm {name!r} in every row, and not of the "
            f"arm that was chosen; {remedy}"
        )


def _misfit(chosen: NDArray[np.bool_], prob: Floats) -> float:
    """In standard errors, of `prob` as the chance of `chosen`: in its level or in its slope."""
    variance = (prob * (1 - prob)).clip(1e-6)
    errors = [
        abs(bet @ (chosen - prob)) / np.sqrt(bet**2 @ variance + 1e-9)
        for bet in (np.ones(len(prob)), prob - prob.mean())
    ]
    return float(max(errors))


def adding_to_one(arm: Integers, prob: Floats) -> Floats:
    """Fixed propensities, rescaled if they were rounded or the rows of other arms were removed."""
    _, first, codes, pulls = np.unique(
        arm, return_index=True, return_inverse=True, return_counts=True
    )
    total = prob[first].sum()
    if not np.allclose(prob, prob[first][codes], rtol=1e-6, atol=0) or total > 1 + ROUNDING:
        return prob
    expected = len(arm) * prob[first] / total
    fits = special.chdtrc(len(pulls), ((pulls - expected) ** 2 / expected).sum()) > FALSE_ALARMS
    return prob / total if fits else prob


def are_bunched(arm: Integers, prob: Floats) -> bool:
    """Whether an arm follows itself more often than its propensities allow, as after a sort."""
    return _is_above((arm[1:] == arm[:-1]) / prob[1:], 1, 0.01)


def _is_above(terms: Floats, mean: float, false_alarms: float) -> bool:
    """Whether terms of at least 0 plainly have a greater mean than this."""
    if terms.sum() <= mean * len(terms):
        return False
    log_wealths = [np.log1p(stake * (terms / mean - 1)).sum() for stake in STAKES]
    return bool(special.logsumexp(log_wealths) > np.log(len(STAKES) / false_alarms))
