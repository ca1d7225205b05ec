"""Gather batches into one xarray Dataset."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from pp_bandits.core.records import ENDINGS, REASONS

Batch = dict[str, Any]
"""Arrays whose first axis is the seed, by group and name, as a loop returns them."""

AXES = {
    "policy": ("policy", "seed", "step"),
    "round": ("seed", "step"),
    "health": ("policy", "seed"),
    "outcome": ("policy", "seed"),
    "truth": ("seed",),
    "judged": ("policy", "seed", "checkpoint"),
}
_WORDS = {"ending": ENDINGS, "dropped_for": REASONS}
_COORDINATES = ("policy", "seed", "step", "feature", "arm_name", "path", "settings")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """All that labels a study's runs. A cell is one policy at one point of the grid, in order."""

    grid: dict[str, list[Any]]
    policies: list[str]
    seeds: Any
    steps: int
    record_every: int
    arm_names: list[str]
    feature_names: list[str]
    environments: list[str]
    paths: list[str]
    settings: list[str]
    attrs: dict[str, Any]
    encoding: str = ""
    checkpoints: list[int] = field(default_factory=list)
    parameters: dict[str, str] = field(default_factory=dict)
    """Of an assessment: the name of each, and of its arm."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.grid.values()))


def axes_of(group: str, name: str, rank: int) -> tuple[str, ...]:
    """Of a variable that has `rank` axes in a batch, where it has none for the policy."""
    inner = rank - len(AXES[group]) + ("policy" in AXES[group])
    if name != "x" and name != "available" and group in ("round", "truth"):
        return *AXES[group], *(f"{name}_dim_{axis}" for axis in range(inner))
    is_by_parameter = group == "judged" and not name.endswith("p_best")
    last = "feature" if name == "x" else "parameter" if is_by_parameter else "arm_name"
    return *AXES[group], *[last] * inner


def batch_axes(group: str, name: str, values: Any) -> list[str]:
    return [axis for axis in axes_of(group, name, values.ndim) if axis != "policy"]


def check_names(swept: Iterable[str], batches: Iterable[Batch]) -> None:
    """Refuse, before the run, two things that would be recorded under one name."""
    recorded = {
        (group, name) for batch in batches for group in AXES for name in batch.get(group, ())
    }
    extra = ["environment"] if swept else []
    names = Counter([*_COORDINATES, *extra, *swept, *(name for _, name in recorded)])
    for name, count in names.items():
        if not isinstance(name, str) or not name or "/" in name:
            raise ValueError(f"runs cannot record {name!r}; name that entry with text and no slash")
        if count > 1:
            raise ValueError(f"runs already record {name!r}; give that entry another name")


class Results:
    def __init__(self, layout: Layout) -> None:
        self.layout, self.n_points = layout, math.prod(layout.shape)
        self.done = np.zeros((self.n_points * len(layout.policies), len(layout.seeds)), bool)
        self.arrays: dict[str, dict[str, Any]] = {group: {} for group in AXES}

    def add(self, cell: int, start: int, batch: Mapping[str, Any]) -> None:
        span = slice(start, start + len(batch["policy"]["regret"]))
        layout = self.layout
        sizes = {"feature": len(layout.feature_names), "arm_name": len(layout.arm_names)}
        sizes["seed"] = len(layout.seeds)
        for group, arrays in self.arrays.items():
            shared = "policy" not in AXES[group]
            for name, values in batch.get(group, {}).items():
                gap = np.nan if values.dtype.kind == "f" and group != "health" else 0
                if name not in arrays:
                    axes = batch_axes(group, name, values)
                    shape = list(map(sizes.get, axes, values.shape))
                    shape.insert(0, self.n_points if shared else len(self.done))
                    arrays[name] = np.full(shape, gap, values.dtype)
                # A count in one cell may be a fraction in another, and an array longer.
                whole = arrays[name].astype(np.result_type(arrays[name], values), copy=False)
                if (short := np.subtract(values.shape[1:], whole.shape[2:]).clip(0)).any():
                    whole = np.pad(whole, [(0, n) for n in (0, 0, *short)], constant_values=gap)
                at = cell // len(layout.policies) if shared else cell
                arrays[name], whole[at, span, *map(slice, values.shape[1:])] = whole, values
        self.done[cell, span] = True

    def dataset(self) -> xr.Dataset:
        """Seeds that no cell has finished are left out, and other unfinished runs are NaN."""
        layout, swept = self.layout, tuple(self.layout.grid)
        steps, every = layout.steps, layout.record_every

        def by_cell(values: Any, *axes: str) -> tuple[tuple[str, ...], Any]:
            policies = [len(layout.policies)] * ("policy" in axes)
            values = np.asarray(values)
            values = values.reshape((*layout.shape, *policies, *values.shape[1:]))
            return (*swept, *axes)[: values.ndim], values

        variables = {
            name: by_cell(values, *axes_of(group, name, values.ndim - 1))
            for group, arrays in self.arrays.items()
            for name, values in arrays.items()
        }
        for coded in self.arrays["outcome"].keys() & _WORDS.keys():
            variables[coded] = variables[coded][0], np.array(_WORDS[coded])[variables[coded][1]]
        coords: dict[str, Any] = {
            **layout.grid,
            "policy": layout.policies,
            "seed": np.asarray(layout.seeds, np.int64),
            "step": np.append(np.arange(every, steps, every), steps),
            "feature": np.array(layout.feature_names, str),
            "arm_name": layout.arm_names,
            "path": by_cell(layout.paths, "policy"),
            "settings": by_cell(layout.settings, "policy"),
        }
        if layout.checkpoints:
            coords |= {"checkpoint": layout.checkpoints, "parameter": list(layout.parameters)}
            coords["parameter_arm"] = "parameter", list(layout.parameters.values())
        attrs: dict[str, Any] = {"steps": steps, "record_every": every}
        if swept:
            coords["environment"] = by_cell(layout.environments)
        else:
            attrs = {"environment": layout.environments[0], **attrs}
        runs = xr.Dataset(variables, coords, attrs | layout.attrs)
        if layout.encoding:
            runs["x"].attrs["columns"] = layout.encoding
        if self.done.all():
            return runs
        started = self.done.any(0)
        finished = xr.DataArray(xr.Variable(*by_cell(self.done[:, started], "policy", "seed")))
        runs = runs.isel(seed=started)
        for name, values in runs.data_vars.items():
            known = finished if "policy" in values.dims else finished.any("policy")
            missing: Any = "" if values.dtype.kind == "U" else np.nan
            runs[name] = values if known.all() else values.where(known, missing)
        is_plain = finished.all() or "finished" in runs
        return runs if is_plain else runs.assign_coords(finished=finished)
