"""Counts of trouble, as warnings that say what to do."""

import warnings
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from pp_bandits.core.errors import HealthWarning

_ADVICE = {
    "nan_values": "the model or the method gave NaN for an arm's value, and such an arm is not "
    "chosen",
    "prior_conflicts": "the data lie far outside the prior; widen it, or rescale the rewards or "
    "the features",
    "pareto_k": "the approximation is far from the posterior; try pb.Auto() or NUTS()",
    "r_hat": "the chains disagree; give them more warm-up and draws, or look for a second mode",
    "poor_fits": "the last posterior is far from the true one; check a log with pb.fit and "
    "pb.Auto(), or run NUTS()",
    "failed_checks": "the last posterior has a mean or sd far off, or misses a mode; check a log "
    "with pb.fit and pb.Auto(), or run NUTS()",
    "unmixed_fits": "the particles could not be moved far enough, and may be too narrow; give the "
    "model better coordinates, such as non-centred ones, or run NUTS()",
    "unhealthy_references": "those checkpoints are left out of the errors; if they are many, give "
    "the reference more warm-up and draws",
    "too_few_draws": "the posterior has too few independent draws for what is read of it; "
    "keep more",
    "slow_chains": "each draw is much like the last, so together they understate the posterior's "
    "width; tune the sampler's step, or raise thin or draws_per_refit",
    "biased_chains": "the draws do not follow the posterior's density; use a smaller step, a "
    "kernel with an accept step, or NUTS()",
    "blind_looks": "the posterior had too few independent draws for the trial's thresholds, so "
    "those looks decided nothing",
    "point_fits": "some parameter has one value in every draw, so no rule explores it; use "
    "another guide",
    "saturated_fits": "the chance of some reward rounds to 0, so the fit ignores its row; give the "
    "reward's distribution logits= in place of probs=",
    "rounded_fits": "rounding hides this posterior's width; centre the rewards and the features",
}


def warn(subject: str, troubles: Iterable[str], kinds: Iterable[str]) -> None:
    if symptoms := list(troubles):
        advice = [_ADVICE[kind] for kind in dict.fromkeys(kinds) if kind in _ADVICE]
        warnings.warn(f"{subject}: {'; '.join(symptoms + advice)}", HealthWarning, stacklevel=4)


def warn_of_health(name: str, health: Mapping[str, ArrayLike]) -> None:
    """`health` has each kind's count in each run."""
    troubles = {}
    for kind, given in health.items():
        counts = np.asarray(given)
        if counts.any():
            total = f"{int(counts.sum()):,} {kind.replace('_', ' ')}"
            troubles[kind] = f"{total} in {np.count_nonzero(counts):,} of {counts.size:,} runs"
    warn(name, troubles.values(), troubles.keys())
