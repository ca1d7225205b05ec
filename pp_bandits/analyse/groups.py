"""Lay a fit's arrays out as ArviZ's groups."""

from typing import Any

import numpy as np
import xarray as xr

from pp_bandits.analyse.draws import flat_draws
from pp_bandits.analyse.marginals import LINKS
from pp_bandits.model.sites import stored_name
from pp_bandits.model.target import Target

Groups = dict[str, dict[str, Any]]


def by_draw(values: Any, dims: tuple[str, ...] = ()) -> Any:
    """From `[checkpoint, chain, draw, ...]`."""
    return ("chain", "draw", "checkpoint", *dims), np.moveaxis(values, 0, 2)


def posterior(target: Target, sites: dict[str, Any]) -> dict[str, Any]:
    """The latent sites in the model's order, then the deterministic ones."""
    dims = {site.name: site.dims for site in target.sites}
    dims |= {name: _axes(name, values) for name, values in sites.items() if name not in dims}
    stored = {name: tuple(map(stored_name, own)) for name, own in dims.items()}
    return {stored_name(name): by_draw(sites[name], own) for name, own in stored.items()}


def density(
    fit: xr.DataTree, target: Target, formula: dict[str, Any], thetas: Any, sites: dict[str, Any]
) -> xr.Dataset:
    """The formula of each parameter that has one. Arrays are `[checkpoint, ...]`."""
    places: list[int] = []
    labels, families = [], []
    one_draw = fit.isel(chain=[0], draw=[0], missing_dims="ignore")
    for site in target.sites if formula else ():
        values = sites[site.name].reshape(*thetas.shape[:2], -1)
        if family := "beta" if "alpha" in formula else _family(thetas[..., site.span], values):
            labels += flat_draws(one_draw, [stored_name(site.name)])["parameter"].values.tolist()
            families += [family] * values.shape[-1]
            places += range(target.size)[site.span]
    if not places:
        return xr.Dataset()
    numbers = {name: values[:, places].astype(np.float64) for name, values in formula.items()}
    found: dict[str, Any] = {"family": ("parameter", families)}
    if (root := numbers.pop("root", None)) is not None:
        found["covariance"] = ("checkpoint", "parameter", "other_parameter"), root @ root.mT
    found |= {name: (("checkpoint", "parameter"), values) for name, values in numbers.items()}
    coords = {"checkpoint": fit["posterior"]["checkpoint"].values}
    return _group(found, coords | {"parameter": labels, "other_parameter": labels})


def _family(free: Any, values: Any) -> str | None:
    """The family of a site's entries, if each is a known function of its own Gaussian entry."""
    if free.shape != values.shape:
        return None
    with np.errstate(all="ignore"):
        fitting = (n for n, link in LINKS.items() if np.allclose(link.value(free), values, 1e-5, 0))
        return next(fitting, None)


def by_row(found: Groups, n_rows: int, checkpoints: list[int]) -> Groups:
    """The groups with a `step` dimension, from arrays `[checkpoint, chain, draw, ...]`."""
    if own := found.get("log_likelihood"):
        # A row that the posterior has not seen must not pass for one that `loo` can leave out.
        seen = np.arange(n_rows) < np.array(checkpoints)[:, None, None, None]
        own["reward"] = np.where(seen, own["reward"], np.nan)

    def laid_out(name: str, values: Any) -> Any:
        dims = list(_axes(stored_name(name), values))
        dims[values.shape[3:].index(n_rows)] = "step"
        return stored_name(name), by_draw(values, (*dims,))

    return {group: dict(map(laid_out, own, own.values())) for group, own in found.items()}


def _axes(name: str, values: Any) -> tuple[str, ...]:
    return tuple(f"{name}_dim_{axis}" for axis in range(values.ndim - 3))


def as_tree(groups: Groups, coords: dict[str, Any]) -> xr.DataTree:
    return xr.DataTree.from_dict({name: _group(own, coords) for name, own in groups.items() if own})


def _group(variables: dict[str, Any], coords: dict[str, Any]) -> xr.Dataset:
    group = xr.Dataset(variables)
    for dim, size in group.sizes.items():
        names = coords.get(str(dim), ())
        group.coords[dim] = names if len(names) == size else np.arange(size)
    return group
