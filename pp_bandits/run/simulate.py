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
    recommend: Iterable[int] | None = None,
) -> xr.Dataset:
    """Run every policy against an environment, once for each seed.

    With one seed, all the policies meet the same rounds, so comparisons between them are paired.

    Args:
        env: The environment, from `pb.envs` or `pb.tables`, or your own.
        policies: The policies to run, by name.
        steps: The number of rounds in each run.
        seeds: A count, for the seeds 0, 1 and so on, or the seeds themselves, `[n_seeds]`.
        record_every: Keep only every n-th step, and the last, to save memory. A run that will
            serve as a log needs 1.
        propensity_draws: For a policy that states no probabilities, such as Thompson sampling,
            estimate `prob` from this many repeats of each choice. With 0, it is NaN.
        batch_size: The number of seeds in one unit of work. It does not change the runs.
        checkpoint: A folder for finished batches, from which the same call resumes.
        progress: Whether to show a progress bar.
        delay: How late rewards are. Round t's reward is first known at round t + 1 + delay.
        history: An earlier log, which every policy learns from before its first round.
        recommend: Budgets, as numbers of outcomes, after which each policy names the arm that it
            would keep. With contexts it names one for each of 256 fresh rounds.

    Returns:
        The runs. Over (policy, seed, step), they have `arm`, `reward` and `prob` at that step, and
        the running totals `regret` (expected), `realised_regret`, `total_reward` and `best_pulls`.
        `best_arm` is over (seed, step), and `x` over (seed, step, feature). Diagnostic counts, such
        as `failed_fits`, are over (policy, seed). With `recommend`, `simple_regret` and
        `correct_selection` are over (policy, seed, budget).

    Examples:
        >>> env = pb.envs.Bernoulli([0.25, 0.75])
        >>> policies = {"ucb": pb.policies.UCB1(), "first": pb.policies.Fixed(0)}
        >>> runs = pb.simulate(env, policies, steps=100, seeds=8)
        >>> dict(runs["regret"].sizes)
        {'policy': 2, 'seed': 8, 'step': 100}
        >>> pb.metrics.regret(runs)["mean"].sel(policy="first").item()
        50.0
    """
    study = Study(
        {}, steps, seeds, record_every, propensity_draws, batch_size, delay, history, recommend
    )
    return study.run(lambda: study.add(env, policies), checkpoint, progress)
