"""Any metric, or all that some runs hold, as a paper's table."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pp_bandits.analyse import assessed, metrics, trials
from pp_bandits.core.numerals import with_error

_OWNERS = ("policy", "method")
"""A wide table has a row for each entry of one of these, and of each dimension before it."""


class WideTable(pd.DataFrame):
    """A table of text, whose LaTeX is escaped unless you say otherwise."""

    @property
    def _constructor(self) -> type["WideTable"]:
        return WideTable

    def to_latex(self, buf: Any = None, *, index: bool = True, **options: Any) -> str | None:
        # pandas does not escape the names of an index, so it is written as columns.
        plain = pd.DataFrame(self)
        labels = plain.index.to_frame(index=False).astype(str)
        flat = pd.concat([labels] * index + [plain.reset_index(drop=True)], axis=1)
        alignment = "l" * labels.shape[1] * index + "r" * plain.shape[1]
        usual = {"escape": True, "column_format": alignment}
        return flat.to_latex(buf, index=False, **usual | options)


def table(
    runs: xr.Dataset | Mapping[str, xr.Dataset], *, baseline: str | None = None, wide: bool = False
) -> pd.DataFrame:
    """A paper's table: of all that some runs hold, or of the metrics that you give.

    Args:
        runs: The result of `pb.simulate`, `pb.sweep` or `pb.assess`, `(policy, seed, step)`; any
            result of `pb.metrics`, or a scorecard; or a dict from names to such metrics.
        baseline: A policy to subtract, seed by seed, for the quantity `extra regret`.
        wide: Whether to give a row for each policy and point of a sweep, and a column for each
            quantity, with cells such as "30.6 ± 0.1". Its `to_latex` keeps names as text.

    Returns:
        Unless `wide`, the columns `policy`, `checkpoint`, `quantity`, `mean` and `se`, after those
        of a sweep. The quantities of runs are `regret`; those of `errors`, `90% coverage`, and the
        share `judged` of the runs that were still playing; `simple regret` and `correct selection`;
        and the main ones of `trial`.

    Examples:
        >>> policies = {"first": pb.policies.Fixed(0), "any": pb.policies.Uniform()}
        >>> runs = pb.simulate(pb.envs.Bernoulli([0.25, 0.75]), policies, steps=100, seeds=400)
        >>> pb.metrics.table(runs, wide=True)["regret"].tolist()
        ['50.0', '2... ± 0.1']
    """
    if isinstance(runs, xr.Dataset) and "seed" in runs.coords and "regret" in runs:
        quantities = _of_runs(metrics.with_dims(runs, "policy"), baseline, wide)
    elif baseline is not None:
        raise ValueError("baseline= subtracts seed by seed, so it needs the runs themselves")
    else:
        quantities = _of_metrics({"": runs} if isinstance(runs, xr.Dataset) else runs)
    return _wide(quantities) if wide else _tidy(quantities)


def _of_runs(runs: xr.Dataset, baseline: str | None, wide: bool) -> dict[str, xr.Dataset]:
    final = _by_quantity(trials.for_a_protocol(runs)) if "right_winner" in runs else {}
    # A protocol's table has no use for regret.
    if not (final and wide and not baseline):
        regrets = {"regret": metrics.regret(runs)}
        if baseline:
            regrets["extra regret"] = metrics.paired_regret(runs, baseline=baseline)
        final = regrets | final
    last_step = runs["step"].values[-1:]
    found = {name: _last(each.expand_dims(checkpoint=last_step)) for name, each in final.items()}
    if "mean_shift" in runs:
        found |= _by_quantity(assessed.errors(runs))
        is_playing = runs["p_best"].notnull().any("arm_name")
        found["judged"] = metrics.over_seeds(runs["judged"].where(is_playing))
    if "rank" in runs:
        found["90% coverage"] = assessed.coverage(runs)
    if "simple_regret" in runs:
        found["simple regret"] = metrics.simple_regret(runs).rename(budget="checkpoint")
        found["correct selection"] = metrics.correct_selection(runs).rename(budget="checkpoint")
    return {name: _last(metrics.with_dims(each, "checkpoint")) for name, each in found.items()}


def _last(metric: xr.Dataset) -> xr.Dataset:
    return metric.transpose(..., "checkpoint")


def _of_metrics(named: object) -> dict[str, xr.Dataset]:
    given = named.values() if isinstance(named, Mapping) else [named]
    are_metrics = (isinstance(each, xr.Dataset) and {"mean", "se"} <= set(each) for each in given)
    if not isinstance(named, Mapping) or not named or not all(are_metrics):
        raise ValueError("table takes runs, a result of pb.metrics, or a dict of such results")
    found: dict[str, xr.Dataset] = {}
    for name, metric in named.items():
        if not set(_OWNERS) & set(metric.dims):
            metric = metric if "policy" in metric.coords else metric.assign_coords(policy="all")
            metric = metrics.with_dims(metric, "policy")
        parts = _by_quantity(metric) if "quantity" in metric.dims else {"": metric}
        found |= {f"{name} {part}".strip() or "mean": each for part, each in parts.items()}
    return found


def _by_quantity(summary: xr.Dataset) -> dict[str, xr.Dataset]:
    return {str(name): summary.sel(quantity=name, drop=True) for name in summary["quantity"].values}


def _tidy(quantities: dict[str, xr.Dataset]) -> pd.DataFrame:
    frames = []
    keys: dict[str, None] = {}
    for name, metric in quantities.items():
        dims = list(map(str, metric["mean"].dims))
        keys |= dict.fromkeys(dims)
        frame = metric[["mean", "se"]].to_dataframe(dims)[["mean", "se"]]
        frames.append(frame.reset_index().assign(quantity=name))
    tidy = pd.concat(frames).dropna(subset="mean").reset_index(drop=True)
    return tidy[[*keys, "quantity", "mean", "se"]]


def _wide(quantities: dict[str, xr.Dataset]) -> WideTable:
    columns = {}
    for name, metric in quantities.items():
        if metric["mean"].isnull().all() and "status" not in metric:
            continue
        cells = metric["mean"].copy(
            data=np.vectorize(_cell, [object])(metric["mean"], metric["se"])
        )
        if "status" in metric:
            cells = cells.where(metric["status"] == "ok", metric["status"])
        dims = list(map(str, cells.dims))
        across = dims[1 + next(at for at, dim in enumerate(dims) if dim in _OWNERS) :]
        for values in itertools.product(*(metric[dim].values for dim in across)):
            point = dict(zip(across, values, strict=True))
            labels = [_label(dim, at) for dim, at in point.items() if metric.sizes[dim] > 1]
            words = labels if labels and name == "mean" else [name, *labels]
            columns[" ".join(words)] = cells.sel(point).to_series()
    return WideTable(pd.concat(columns, axis=1, sort=False).fillna(""))


def _label(dim: str, value: object) -> str:
    return f"at {value}" if dim in ("checkpoint", "budget") else str(value)


def _cell(mean: float, se: float) -> str:
    return "" if math.isnan(mean) else with_error(mean, se)
