"""The lower bound of Lai and Robbins (1985), for the environments that it is known for."""

import numpy as np
from scipy import special

from pp_bandits.core.contracts import Environment
from pp_bandits.core.overrides import overrides
from pp_bandits.envs.synthetic import Bernoulli, Gaussian


def lai_robbins(env: Environment) -> float | None:
    """The sum over the worse arms of gap / KL(arm, best arm).

    In the long run, regret is at least this times log t. A subclass with a `step` of its own may
    have other means, so nothing is known of it.
    """
    if isinstance(env, Bernoulli) and not overrides(env, Bernoulli, "step"):
        means = np.asarray(env.means, float)
        worse = means[means < means.max()]
        best = means.max()
        divergence = special.rel_entr(worse, best) + special.rel_entr(1 - worse, 1 - best)
        return float(((best - worse) / divergence).sum())
    if isinstance(env, Gaussian) and not overrides(env, Gaussian, "step") and not env.n_features:
        gaps = np.max(env.means) - np.asarray(env.means, float)
        variances = np.broadcast_to(env.noise, gaps.shape) ** 2
        return float((2 * variances[gaps > 0] / gaps[gaps > 0]).sum())
    return None
