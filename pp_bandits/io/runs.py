"""Gather batches into one xarray Dataset."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from pp_bandits.core.arrays import Numbers
from pp_bandits.core.records import ENDINGS, REASONS

T = TypeVar("T")
Batch = dict[str, Any]
"""Arrays whose first axis is the seed, by group and name, as a loop returns them."""

AXES = {
    "policy": ("policy", "seed", "step"),
    "round": ("seed", "step"),
    "health": ("policy", "seed"),
    "outcome": ("policy", "seed"),
    "truth": ("seed",),
    "judged": ("policy", "seed", "checkpoint"),
    "scored": ("policy", "seed", "budget"),
}
_WORDS = {"ending": ENDINGS, "dropped_for": REASONS}
_COUNTED_FROM_NOTHING = ("health", "judged")
"""In these groups, a count or a truth that a policy lacks is 0 or False. Elsewhere it is NaN."""
_COORDINATES = ("policy", "seed", "step", "feature", "arm_name", "path", "settings", "lai_robbins")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """All that labels a study's runs. A cell is one policy at one point of the grid, in order."""

    grid: dict[str, list[object]]
    policies: list[str]
    seeds: Any
    steps: int
    record_every: int
    arm_names: list[str]
    feature_names: list[str]
    environments: list[str]
    paths: list[str]
    settings: list[str]
    attrs: dict[str, object]
    encoding: str = ""
    checkpoints: list[int] = field(default_factory=list)
    parameters: dict[str, str] = field(default_factory=dict)
    """Of an assessment: the name of each, and of its arm."""
    budgets: list[int] = field(default_factory=list)
    lai_robbins: list[float | None] = field(default_factory=list)
    """For each point, the constant of the lower bound on regret, where it is known."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.grid.values()))


def axes_of(group: str, name: str, rank: int) -> tuple[str, ...]:
    """Of a variable that has `rank` axes in a batch, where it has none for the policy."""
    usual = AXES[group]
    n_inner = rank - len([axis for axis in usual if axis != "policy"])
    if name == "x":
        return *usual, *["feature"] * n_inner
    if group in ("round", "truth") and name != "available":
        return *usual, *(f"{name}_dim_{axis}" for axis in range(n_inner))
    is_by_parameter = group == "judged" and not name.endswith("p_best")
    return *usual, *["parameter" if is_by_parameter else "arm_name"] * n_inner


def batch_axes(group: str, name: str, values: Numbers) -> list[str]:
    return [axis for axis in axes_of(group, name, values.ndim) if axis != "policy"]


def check_names(swept: Iterable[str], batches: Iterable[Batch]) -> None:
    """Refuse, before the run, two things that would be recorded under one name."""
    recorded = {
        (group, name) for batch in batches for group in AXES for name in batch.get(group, ())
    }
    extra = ["environment"] if swept else []
    extra += ["budget"] if any(group == "scored" for group, _ in recorded) else []
    names = Counter([*_COORDINATES, *extra, *swept, *(name for _, name in recorded)])
    for name, count in names.items():
        if not isinstance(name, str) or not name or "/" in name:
            raise ValueError(f"runs cannot record {name!r}; name that entry with text and no slash")
        if count > 1:
            raise ValueError(f"runs already record {name!r}; give that entry another name")


def joined(ours: dict[str, T], theirs: dict[str, T]) -> dict[str, T]:
    """What runs always record, with a part's own entries, which must have other names."""
    if taken := sorted(set(ours) & set(theirs)):
        raise ValueError(f"runs already record {taken[0]!r}; give that entry another name")
    return ours | theirs


class Results:
    """A study's arrays. Each has a row for each cell, or for each point if policies share it."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.n_points = math.prod(layout.shape)
        self.done = np.zeros((self.n_points * len(layout.policies), len(layout.seeds)), bool)
        self._arrays: dict[str, dict[str, Numbers]] = {group: {} for group in AXES}
        self._rows_given: dict[tuple[str, str], set[int]] = defaultdict(set)

    def add(self, cell: int, start: int, batch: Mapping[str, Any]) -> None:
        """One cell's runs, for the seeds from position `start` on."""
        seeds = slice(start, start + len(batch["policy"]["regret"]))
        for group in AXES:
            row = self._row(group, cell)
            for name, values in batch.get(group, {}).items():
                whole = self._with_room_for(group, name, values)
                inner = (slice(length) for length in values.shape[1:])
                whole[row][(seeds, *inner)] = values
                self._arrays[group][name] = whole
                self._rows_given[group, name].add(row)
        self.done[cell, seeds] = True

    def health_of(self, cell: int) -> dict[str, Numbers]:
        return {kind: counts[cell] for kind, counts in self._arrays["health"].items()}

    def dataset(self) -> xr.Dataset:
        """Seeds that no cell has finished are left out, and other unfinished runs are NaN."""
        layout = self.layout
        variables = {
            name: self._variable(group, name) for group in AXES for name in self._arrays[group]
        }
        attrs: dict[str, object] = {"steps": layout.steps, "record_every": layout.record_every}
        if not layout.grid:
            attrs = {"environment": layout.environments[0], **attrs}
        runs = xr.Dataset(variables, self._coordinates(), attrs | layout.attrs)
        if layout.encoding:
            runs["x"].attrs["columns"] = layout.encoding
        runs = runs if self.done.all() else self._only_finished(runs)
        if any(constant is not None for constant in layout.lai_robbins):
            runs["lai_robbins"] = self._by_cell(np.array(layout.lai_robbins, float))
        return runs

    def _row(self, group: str, cell: int) -> int:
        return cell if "policy" in AXES[group] else cell // len(self.layout.policies)

    def _with_room_for(self, group: str, name: str, values: Numbers) -> Numbers:
        """A count in one cell may be a fraction in another, and an array longer."""
        gap = np.nan if values.dtype.kind == "f" and group != "health" else 0
        whole = self._arrays[group].get(name)
        if whole is None:
            whole = np.full(self._shape(group, name, values), gap, values.dtype)
        whole = whole.astype(np.result_type(whole, values), copy=False)
        shortfall = np.subtract(values.shape[1:], whole.shape[2:]).clip(0)
        if shortfall.any():
            whole = np.pad(whole, [(0, more) for more in (0, 0, *shortfall)], constant_values=gap)
        return whole

    def _shape(self, group: str, name: str, values: Numbers) -> list[int]:
        sizes = {
            "seed": len(self.layout.seeds),
            "feature": len(self.layout.feature_names),
            "arm_name": len(self.layout.arm_names),
        }
        n_rows = len(self.done) if "policy" in AXES[group] else self.n_points
        lengths = zip(batch_axes(group, name, values), values.shape, strict=False)
        return [n_rows, *(sizes.get(axis, length) for axis, length in lengths)]

    def _variable(self, group: str, name: str) -> xr.Variable:
        values = self._arrays[group][name]
        if group == "outcome" and name in _WORDS:
            values = np.array(_WORDS[name])[values.astype(int)]
        elif group not in _COUNTED_FROM_NOTHING and (lacking := self._lacking(group, name)):
            values = values if values.dtype.kind == "f" else values.astype(float)
            values[lacking] = np.nan
        return self._by_cell(values, *axes_of(group, name, values.ndim - 1))

    def _lacking(self, group: str, name: str) -> list[int]:
        """The rows that have runs, but no such variable in them."""
        begun = {self._row(group, int(cell)) for cell in np.flatnonzero(self.done.any(1))}
        return sorted(begun - self._rows_given[group, name])

    def _by_cell(self, rows: ArrayLike, *axes: str) -> xr.Variable:
        """With the first axis unfolded into the grid's, and the policy if that is among `axes`."""
        layout = self.layout
        cells = (*layout.shape, len(layout.policies)) if "policy" in axes else layout.shape
        values = np.asarray(rows)
        values = values.reshape((*cells, *values.shape[1:]))
        return xr.Variable((*layout.grid, *axes)[: values.ndim], values)

    def _coordinates(self) -> dict[str, object]:
        layout = self.layout
        every = layout.record_every
        coords: dict[str, object] = {
            **layout.grid,
            "policy": layout.policies,
            "seed": np.asarray(layout.seeds, np.int64),
            "step": np.append(np.arange(every, layout.steps, every), layout.steps),
            "feature": np.array(layout.feature_names, str),
            "arm_name": layout.arm_names,
            "path": self._by_cell(layout.paths, "policy"),
            "settings": self._by_cell(layout.settings, "policy"),
        }
        if layout.checkpoints:
            coords |= {"checkpoint": layout.checkpoints, "parameter": list(layout.parameters)}
            coords["parameter_arm"] = "parameter", list(layout.parameters.values())
        if layout.budgets:
            coords["budget"] = layout.budgets
        if layout.grid:
            coords["environment"] = self._by_cell(layout.environments)
        return coords

    def _only_finished(self, runs: xr.Dataset) -> xr.Dataset:
        started = self.done.any(0)
        finished = xr.DataArray(self._by_cell(self.done[:, started], "policy", "seed"))
        runs = runs.isel(seed=started)
        for name, values in runs.data_vars.items():
            known = finished if "policy" in values.dims else finished.any("policy")
            missing = "" if values.dtype.kind == "U" else np.nan
            runs[name] = values if known.all() else values.where(known, missing)
        is_plain = finished.all() or "finished" in runs
        return runs if is_plain else runs.assign_coords(finished=finished)
