"""A scorecard: each method's errors on each problem, from its runs and the exact posterior's."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy import special

from pp_bandits.analyse.metrics import over_seeds
from pp_bandits.analyse.verdict import MAX_DISAGREEMENT, MAX_SHIFT

EXACT = "exact"
LIMITS = {
    "regret ratio": 1.1,
    "worst shift": MAX_SHIFT,
    "width error": 0.25,
    "choices changed": MAX_DISAGREEMENT,
}
"""Past these, an error is large enough to matter."""
QUANTITIES = [*LIMITS, "seconds"]
DRAWS_JUDGED = 4000
"""Those that `assess` takes from any posterior."""
CLEAR_GAP = 4
"""In standard errors."""


class Played(NamedTuple):
    """One method on one problem."""

    runs: xr.Dataset
    assessed: xr.Dataset
    seconds: Sequence[float]


class Setback(NamedTuple):
    """Why a method has no figures on a problem."""

    status: str
    reason: str


def card_of(played: Mapping[str, Mapping[str, Played | Setback]]) -> xr.Dataset:
    """`played` is by problem and then by method, among which is the exact one."""
    by_problem = [
        xr.concat([_entry(each, methods[EXACT]) for each in methods.values()], "method")
        for methods in played.values()
    ]
    names = {"problem": list(played), "method": list(next(iter(played.values())))}
    card = xr.concat(by_problem, "problem").assign_coords(names)
    exact = card.sel({"method": EXACT}, drop=True)
    # A ratio's error already has the exact runs' share in it.
    noise = np.hypot(card["se"], exact["se"].fillna(0))
    floor = np.fmax(exact["mean"], card["of_few_draws"])
    is_an_error = card["quantity"] != "seconds"
    return card.assign(caught=(card["mean"] - floor > CLEAR_GAP * noise) & is_an_error)


def _entry(played: Played | Setback, exact: Played | Setback) -> xr.Dataset:
    unknown = _Figure(np.nan, np.nan)
    figures = dict.fromkeys(QUANTITIES, unknown)
    of_few_draws = dict.fromkeys(QUANTITIES, np.nan)
    regret = unknown
    health = ""
    setback = played if isinstance(played, Setback) else _setback_in(played)
    if isinstance(played, Played):
        health = _health(played)
    if isinstance(played, Played) and not setback:
        regret = _Figure.of(_final_regret(played))
        figures |= _errors(played.assessed)
        of_few_draws |= _errors_of_few_draws(played.assessed)
        figures["seconds"] = _Figure.of(xr.DataArray(list(played.seconds), dims="seed"))
        if isinstance(exact, Played):
            figures["regret ratio"] = _ratio(_final_regret(played), _final_regret(exact))
    variables = {
        "mean": ("quantity", [figure.mean for figure in figures.values()]),
        "se": ("quantity", [figure.se for figure in figures.values()]),
        "of_few_draws": ("quantity", list(of_few_draws.values())),
        "regret": regret.mean,
        "regret_se": regret.se,
        "status": setback.status if setback else "ok",
        "reason": setback.reason if setback else "",
        "health": health,
    }
    return xr.Dataset(variables, {"quantity": QUANTITIES})


class _Figure(NamedTuple):
    mean: float
    se: float

    @classmethod
    def of(cls, by_seed: xr.DataArray) -> "_Figure":
        summary = over_seeds(by_seed)
        return cls(summary["mean"].item(), summary["se"].item())


def _final_regret(played: Played) -> xr.DataArray:
    return played.runs["regret"].isel(policy=0, step=-1).astype(float)


def _ratio(regret: xr.DataArray, exact: xr.DataArray) -> _Figure:
    """Of two means over paired runs, with its error by the delta method."""
    if not exact.any():
        return _Figure(np.nan, np.nan)
    ratio = float(regret.mean() / exact.mean())
    return _Figure(ratio, _Figure.of((regret - ratio * exact) / exact.mean()).se)


def _errors(assessed: xr.Dataset) -> dict[str, _Figure]:
    last = assessed.isel(policy=0, checkpoint=-1)
    return {
        "worst shift": _Figure.of(abs(last["mean_shift"]).max("parameter")),
        "width error": _Figure.of(abs(last["sd_ratio"] - 1).max("parameter")),
        "choices changed": _Figure.of(last["disagreement"]),
    }


def _errors_of_few_draws(assessed: xr.Dataset) -> dict[str, float]:
    """What an exact sampler would show, if it kept as few draws as this one."""
    error_of_a_mean = float((assessed["effective_draws"].clip(1, DRAWS_JUDGED) ** -0.5).mean())
    # About the mean of the largest size among so many standard normals.
    worst = -special.ndtri(0.25 / assessed.sizes["parameter"])
    return {
        "worst shift": worst * error_of_a_mean,
        # An sd's error is less by sqrt(2), but a chain's squares are worth half as many draws.
        "width error": worst * error_of_a_mean,
        "choices changed": error_of_a_mean / 2,
    }


def _setback_in(played: Played) -> Setback | None:
    spoilt = played.runs["nan_values"] > 0
    if not spoilt.any():
        return None
    return Setback(
        "NaN", f"an arm's value was NaN in {int(spoilt.sum()):,} of {spoilt.size:,} runs"
    )


def _health(played: Played) -> str:
    counts = {
        str(name): values
        for name, values in played.runs.data_vars.items()
        if values.dims == ("policy", "seed")
    }
    counts["unhealthy_references"] = played.assessed["unhealthy_references"]
    return "; ".join(
        f"{name} in {np.count_nonzero(values):,} of {values.size:,} runs"
        for name, values in counts.items()
        if values.any()
    )
