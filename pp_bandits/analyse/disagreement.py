"""How often two Thompson samplers would choose differently, less what Monte Carlo noise adds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

CLEAR = 3.0


def disagreement(
    p_best: NDArray[Any], ess: NDArray[Any], rows: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The total variation and its error, each `[checkpoint, group]`.

    Total variation is the least often that two samplers sharing their luck must differ.

    Args:
        p_best: `[2, checkpoint, row, arm]`, from two independent sets of draws.
        ess: `[2, checkpoint]`, the effective number of draws in each.
        rows: `[row, group]`, each row's share of its group.
    """
    gain = p_best[0] - p_best[1]
    gap = abs(gain)
    noise = np.sqrt(((p_best * (1 - p_best)).clip(0) / ess[..., None, None]).sum(0))

    def total(by_arm: NDArray[Any]) -> Any:
        return by_arm.sum(-1) @ rows / 2

    # Noise adds nothing on average to a gap far above it. To the others it adds in quadrature,
    # exactly so if the true gaps are normally spread.
    faint = gap <= CLEAR * noise
    floor = total(noise * faint) * np.sqrt(2 / np.pi)
    value = total(gap * ~faint) + np.sqrt((total(gap * faint) ** 2 - floor**2).clip(0))
    # Gains and losses balance, so a clear gain proves as much loss, however thinly it is spread.
    value = np.maximum(value, total(gap * ~faint) + abs((gain * ~faint).sum(-1)) @ rows / 2)

    # That balance also doubles the variance when two arms compete. Rows share their draws, so
    # their errors are taken not to average out.
    variance = (noise**2).sum(-1) + (noise**2).max(-1) * 2
    return value, np.sqrt(variance) @ rows / 2
