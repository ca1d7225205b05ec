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
) -> xr.Dataset:
    """`pb.simulate` for every combination of the values in `grid`, on the same seeds.

    Points that differ only in their numbers share one compiled loop, and a seed meets the same
    luck at every point, so differences between points are paired.

    Args:
        study: takes one value of each name in `grid`, and returns `env, policies`.
        grid: for each name, its values: numbers, text, or None.

    Returns:
        The runs of `pb.simulate`, whose other options these are, with a leading dimension for
        each name in `grid`.
    """
    if not callable(study):
        raise ValueError("study must be a function that returns (environment, policies)")
    values = _checked_grid(grid)
    whole = Study(
        {name: _labels(name, each) for name, each in values.items()},
        steps=steps,
        seeds=seeds,
        record_every=record_every,
        propensity_draws=propensity_draws,
        batch_size=batch_size,
        delay=delay,
        history=history,
    )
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
    return whole.run(checkpoint, progress)


def _checked_grid(grid: Any) -> dict[str, list[Any]]:
    if not (isinstance(grid, Mapping) and grid and all(isinstance(name, str) for name in grid)):
        raise ValueError("grid must be a dict from names to values, such as {'c': [0.5, 1, 2]}")
    values, n_points = {}, 1
    for name, given in grid.items():
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise ValueError(f"grid[{name!r}] must be a list of values, not {given!r}")
        listed = itertools.islice(given, MOST_POINTS + 1)
        values[name] = [
            each.item() if getattr(each, "shape", None) == () else each for each in listed
        ]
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
