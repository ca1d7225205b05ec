"""Run policies against an environment, for many seeds."""

from collections.abc import Iterable, Mapping

import xarray as xr

from pp_bandits.core.contracts import Environment, Policy
from pp_bandits.io.files import PathLike
from pp_bandits.run.study import Study


def simulate(
    env: Environment,
    policies: Mapping[str, Policy],
    *,
    steps: int,
    seeds: int | Iterable[int],
    record_every: int = 1,
    propensity_draws: int = 0,
    batch_size: int | None = None,
    checkpoint: PathLike | None = None,
    progress: bool = False,
    delay: int = 0,
    history: xr.Dataset | None = None,
) -> xr.Dataset:
    """Run every policy on the same rounds, once for each seed.

    Args:
        seeds: a count, for seeds 0, 1, ..., or the seeds themselves.
        record_every: keep every n-th step, and the last.
        propensity_draws: for a policy that states no probabilities, as Thompson does not, find
            `prob` from this many repeats of each choice. With 0 it is NaN.
        batch_size: the seeds in one unit of work. It does not change the runs.
        checkpoint: a folder for finished batches. The same call then resumes from it.
        delay: round t's reward is first known at round t + 1 + delay.
        history: an earlier log, which every policy learns from before its first round.

    Returns:
        Over (policy, seed, step): `arm`, `reward` and `prob` at that step, and the running totals
        `regret` (expected), `realised_regret`, `total_reward` and `best_pulls`. Over (seed, step):
        `x` and `best_arm`. Over (policy, seed): each count of trouble, such as `failed_fits`.
    """
    study = Study(
        {},
        steps=steps,
        seeds=seeds,
        record_every=record_every,
        propensity_draws=propensity_draws,
        batch_size=batch_size,
        delay=delay,
        history=history,
    )
    study.add(env, policies)
    return study.run(checkpoint, progress)
