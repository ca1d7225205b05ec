"""Simulate at every point of a grid of settings."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import xarray as xr

from pp_bandits.core import validate
from pp_bandits.core.contracts import Environment, Policy
from pp_bandits.core.errors import explained
from pp_bandits.io.files import PathLike
from pp_bandits.run.study import Study

MOST_POINTS = 100_000


def sweep(
    study: Callable[..., tuple[Environment, Mapping[str, Policy]]],
    grid: Mapping[str, Iterable[Any]],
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
    """Run `pb.simulate` at every combination of the values in a grid, on the same seeds.

    Points that differ only in their numbers share one compiled program. They also use common random
    numbers, so differences between points are paired.

    Args:
        study: A function that takes one value for each name in `grid`, as keyword arguments, and
            returns `env, policies`. Every point must have the same policy names.
        grid: For each name, a list of its values: numbers, text or None.
        steps: The number of rounds in each run.
        seeds: A count, for the seeds 0, 1 and so on, or the seeds themselves, `[n_seeds]`.
        record_every: Keep only every n-th step, and the last, to save memory.
        propensity_draws: The repeats of each choice that estimate `prob`, as in `pb.simulate`.
        batch_size: The number of seeds in one unit of work. It does not change the runs.
        checkpoint: A folder for finished batches, from which the same call resumes.
        progress: Whether to show a progress bar.
        delay: How late rewards are. Round t's reward is first known at round t + 1 + delay.
        history: An earlier log, which every policy learns from before its first round.
        recommend: Budgets after which each policy names an arm, as in `pb.simulate`.

    Returns:
        The runs of `pb.simulate`, with a leading dimension for each name in `grid`.

    Examples:
        >>> def study(best):
        ...     return pb.envs.Bernoulli([0.25, best]), {"first": pb.policies.Fixed(0)}
        >>> runs = pb.sweep(study, {"best": [0.5, 0.75]}, steps=100, seeds=8)
        >>> pb.metrics.regret(runs)["mean"].sel(policy="first").values.tolist()
        [25.0, 50.0]
    """
    if not callable(study):
        raise ValueError("study must be a function that returns (environment, policies)")
    values = _checked_grid(grid)
    labels = {name: _labels(name, each) for name, each in values.items()}
    whole = Study(
        labels, steps, seeds, record_every, propensity_draws, batch_size, delay, history, recommend
    )

    def add_points() -> None:
        for combination in itertools.product(*values.values()):
            point = dict(zip(values, combination, strict=True))
            where = " at " + ", ".join(f"{name}={value!r}" for name, value in point.items())
            try:
                with explained("the study"):
                    made = study(**point)
                if not (isinstance(made, tuple | list) and len(made) == 2):
                    raise ValueError("the study must return (environment, policies)")
                whole.add(made[0], made[1], where)
            except ValueError as error:
                raise ValueError(f"{where.strip()}: {error}") from error

    return whole.run(add_points, checkpoint, progress)


def _checked_grid(grid: Any) -> dict[str, list[Any]]:
    if not (isinstance(grid, Mapping) and grid and all(isinstance(name, str) for name in grid)):
        raise ValueError("grid must be a dict from names to values, such as {'c': [0.5, 1, 2]}")
    values, n_points = {}, 1
    for name, given in grid.items():
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise ValueError(f"grid[{name!r}] must be a list of values, not {given!r}")
        listed = validate.listed(f"grid[{name!r}]", given, MOST_POINTS)
        values[name] = [v.item() if getattr(v, "shape", None) == () else v for v in listed]
        n_points *= validate.whole(f"the number of values of {name!r}", len(values[name]))
    validate.whole("the number of points", n_points, high=MOST_POINTS)
    return values


def _labels(name: str, values: list[Any]) -> list[Any]:
    """A coordinate that can be stored: numbers if all are, else text."""
    if not all(isinstance(each, Real | str | None) for each in values):
        raise ValueError(
            f"the values of {name!r} must be numbers, text or None; to sweep other things, sweep "
            "their names and look each one up in the study"
        )
    numeric = all(isinstance(each, Real) for each in values)
    labels = np.array(values).tolist() if numeric else [str(each) for each in values]
    if len(set(labels)) < len(labels):
        raise ValueError(f"the values of {name!r} must all differ, not {validate.listing(values)}")
    return list(labels)
