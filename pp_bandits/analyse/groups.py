"""Lay a fit's arrays out as ArviZ's groups."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from jax import Array

from pp_bandits.analyse.draws import flat_draws
from pp_bandits.analyse.marginals import LINKS
from pp_bandits.core.arrays import Floats, Numbers, Variable
from pp_bandits.model.sites import stored_name
from pp_bandits.model.target import Target

Groups = dict[str, dict[str, Any]]
"""By group and name: bare arrays, or anything else that xarray takes as a variable."""


def by_draw(values: Numbers | Array, dims: tuple[str, ...] = ()) -> Variable:
    """From `[checkpoint, chain, draw, ...]`."""
    return ("chain", "draw", "checkpoint", *dims), np.moveaxis(np.asarray(values), 0, 2)


def posterior(target: Target, sites: Mapping[str, Numbers]) -> dict[str, Variable]:
    """The latent sites in the model's order, then the deterministic ones."""
    dims = {site.name: site.dims for site in target.sites}
    dims |= {name: _axes(name, values) for name, values in sites.items() if name not in dims}
    return {
        stored_name(name): by_draw(sites[name], tuple(map(stored_name, axes)))
        for name, axes in dims.items()
    }


def density(
    fit: xr.DataTree,
    target: Target,
    formula: Mapping[str, Floats],
    thetas: Floats,
    sites: Mapping[str, Floats],
) -> xr.Dataset:
    """The formula of each parameter that has one. Arrays are `[checkpoint, ...]`."""
    if not formula:
        return xr.Dataset()
    places: list[int] = []
    labels = []
    families = []
    one_draw = fit.isel(chain=[0], draw=[0], missing_dims="ignore")
    for site in target.sites:
        values = sites[site.name].reshape(*thetas.shape[:2], -1)
        family = "beta" if "alpha" in formula else _family(thetas[..., site.span], values)
        if family:
            labels += flat_draws(one_draw, [stored_name(site.name)])["parameter"].values.tolist()
            families += [family] * values.shape[-1]
            places += range(target.size)[site.span]
    if not places:
        return xr.Dataset()
    numbers = {name: values[:, places].astype(np.float64) for name, values in formula.items()}
    variables: dict[str, Variable] = {"family": ("parameter", families)}
    if (root := numbers.pop("root", None)) is not None:
        variables["covariance"] = ("checkpoint", "parameter", "other_parameter"), root @ root.mT
    variables |= {name: (("checkpoint", "parameter"), values) for name, values in numbers.items()}
    coords = {"checkpoint": fit["posterior"]["checkpoint"].values}
    return _group(variables, coords | {"parameter": labels, "other_parameter": labels})


def _family(free: Floats, values: Floats) -> str | None:
    """The family of a site's entries, if each is a known function of its own Gaussian entry."""
    if free.shape != values.shape:
        return None
    with np.errstate(all="ignore"):
        for family, link in LINKS.items():
            if np.allclose(link.value(free), values, rtol=1e-5, atol=0):
                return family
    return None


def by_row(groups: Groups, n_rows: int, checkpoints: list[int]) -> Groups:
    """The groups with a `step` dimension, from arrays `[checkpoint, chain, draw, ...]`."""
    if likelihood := groups.get("log_likelihood"):
        # A row that the posterior has not seen must not pass for one that `loo` can leave out.
        seen = np.arange(n_rows) < np.array(checkpoints)[:, None, None, None]
        likelihood["reward"] = np.where(seen, likelihood["reward"], np.nan)

    def laid_out(name: str, values: Numbers) -> Variable:
        dims = list(_axes(stored_name(name), values))
        dims[values.shape[3:].index(n_rows)] = "step"
        return by_draw(values, tuple(dims))

    return {
        group: {stored_name(name): laid_out(name, values) for name, values in arrays.items()}
        for group, arrays in groups.items()
    }


def _axes(name: str, values: Numbers) -> tuple[str, ...]:
    return tuple(f"{name}_dim_{axis}" for axis in range(values.ndim - 3))


def as_tree(groups: Groups, coords: dict[str, Any]) -> xr.DataTree:
    filled = {name: _group(variables, coords) for name, variables in groups.items() if variables}
    return xr.DataTree.from_dict(filled)


def _group(variables: Mapping[str, Variable], coords: dict[str, Any]) -> xr.Dataset:
    group = xr.Dataset(variables)
    for dim, size in group.sizes.items():
        names = coords.get(str(dim), ())
        group.coords[dim] = names if len(names) == size else np.arange(size)
    return group
