"""One fit's draws as a table of parameters, and what they say of its health."""

import json
import threading
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy import special

TAIL = 0.05
MAX_R_HAT, MAX_STRAY_R_HAT, MIN_ESS, MAX_DIVERGENT = 1.01, 1.02, 200, 0.0025
_WARNING_FILTERS = threading.Lock()
"""ArviZ swaps them in and out, and two threads doing so can leave every warning ignored."""


def latent_sites(fit: xr.DataTree) -> list[str]:
    """The sampled sites. A fit without the attribute holds no others."""
    names = [str(name) for name in fit["posterior"].data_vars]
    latent = json.loads(fit.attrs["latent_sites"]) if "latent_sites" in fit.attrs else names
    return [name for name in names if name in latent]


def entries_of(site: str, axes: dict[Any, Any]) -> dict[str, str]:
    """The name of each entry of a site, such as `w[high, age]`, and that of its arm."""
    places = (dict(zip(axes, map(str, at), strict=True)) for at in product(*axes.values()))
    return {f"{site}[{', '.join(p.values())}]" if p else site: p.get("arm", "") for p in places}


def flat_draws(fit: xr.DataTree, sites: list[str] | None = None) -> xr.DataArray:
    """Latent draws as (checkpoint, parameter, chain, draw), with names such as `w[high, age]`."""
    labels, arms, columns = list[str](), list[str](), []
    for name in sites or latent_sites(fit):
        site = fit["posterior"].dataset[name].transpose("checkpoint", ..., "chain", "draw")
        entries = entries_of(name, {dim: site[dim].values for dim in site.dims[1:-2]})
        labels, arms = [*labels, *entries], [*arms, *entries.values()]
        columns.append(site.values.reshape(len(site), len(entries), *site.shape[-2:]))
    coords: dict[str, Any] = {"parameter": labels, "parameter_arm": ("parameter", arms)}
    coords["checkpoint"] = fit["posterior"]["checkpoint"].values
    dims = ("checkpoint", "parameter", "chain", "draw")
    return xr.DataArray(np.concatenate(columns, 1).astype(np.float64), coords, dims)


@dataclass(frozen=True)
class Draws:
    """`[checkpoint, parameter, chain, draw]`, with statistics that are NaN for a constant."""

    values: NDArray[Any]
    mean_se: NDArray[Any]
    sd_se: NDArray[Any]
    tail_ess: NDArray[Any]
    ess: NDArray[Any]
    r_hat: NDArray[Any]

    @property
    def n_draws(self) -> int:
        return int(self.values.shape[-2] * self.values.shape[-1])

    @property
    def choice_ess(self) -> NDArray[Any]:
        """How many independent draws `p_best` is worth. Being best is an event in the tails."""
        known = np.ma.masked_invalid(np.minimum(self.ess, self.n_draws))
        return np.asarray(np.ma.filled(np.ma.median(known, axis=1), self.n_draws))

    def unmixed(self, at: int) -> list[str]:
        """R-hat, if it is too high. Among hundreds of healthy parameters, chance lifts a few."""
        r_hat = np.nan_to_num(self.r_hat[at], nan=1, posinf=np.inf)
        if (r_hat > MAX_R_HAT).sum() > len(r_hat) // 100 or r_hat.max() > MAX_STRAY_R_HAT:
            return [f"R-hat {r_hat.max():.3f}"]
        return []

    def too_few(self, at: int) -> list[str]:
        """The least ESS, if it is too low."""
        least = np.nan_to_num(np.fmin.reduce(self.ess[at]))
        return [f"ESS {least:.0f}"] if least < MIN_ESS else []


@dataclass(frozen=True)
class Summary(Draws):
    """Of a fit, whose `draws` have their names."""

    fit: xr.DataTree
    draws: xr.DataArray

    def troubles(self, at: int) -> list[str]:
        """What went wrong at the checkpoint in position `at`."""
        found = []
        broken = ~np.isfinite(self.draws.values[at]).all((1, 2))
        if broken.any():
            name = self.draws["parameter"].values[broken.argmax()]
            found.append(f"draws of {name} are NaN or infinite")
        elif not np.isfinite(self.fit["decisions"].dataset["p_best"].values[at]).all():
            found.append("its p_best is NaN")
        return found + counted_troubles(self._counts(at), self.n_draws)

    def is_markov(self, at: int) -> bool:
        """Whether the fit says that it ran chains, or its R-hat rules out independent draws."""
        stats = self.fit.children.get("sample_stats", ())
        halves = 2 * max(2, self.draws.sizes["chain"])
        ratio = special.chdtri(halves - 1, 1e-4 / self.r_hat.shape[1]) / (halves - 1)
        by_chance = np.sqrt(1 + (ratio - 1) * halves / self.n_draws)
        return "acceptance_rate" in stats or bool((self.r_hat[at] > by_chance).any())

    def _counts(self, at: int) -> dict[str, int]:
        """Methods name their own kinds of trouble, so any whole number in `diagnostics` is one."""
        own = self.fit["diagnostics"].dataset.isel(checkpoint=at).data_vars.items()
        numbers = {str(k): float(v) for k, v in own if not v.ndim and v.dtype.kind in "biuf"}
        measures = "seconds", "pareto_k", "estimated_shift", "r_hat", "ess"
        return {k: int(n) for k, n in numbers.items() if k not in measures and n.is_integer()}


def counted_troubles(counts: dict[str, Any], n_draws: int) -> list[str]:
    return [
        "it did not converge" if kind == "failed_fits" else f"{count} {kind.replace('_', ' ')}"
        for kind, count in counts.items()
        if count > (kind == "divergences") * MAX_DIVERGENT * n_draws
    ]


def effective_draws(draws: NDArray[Any]) -> float:
    """The most that draws `[n, size]` can be worth, given how often they repeat."""
    counts = np.unique(draws, axis=0, return_counts=True)[1]
    return np.inf if counts.max() == 1 else len(draws) ** 2 / float((counts**2).sum())


def mixing(fit: xr.DataTree) -> dict[str, Any]:
    """At each checkpoint, the worst R-hat and the worst ESS of any parameter."""
    found = summarise(fit, latent_sites(fit))
    worst = {"r_hat": np.fmax.reduce(found.r_hat, 1), "ess": np.fmin.reduce(found.ess, 1)}
    return {name: ("checkpoint", values) for name, values in worst.items()}


def summarise(fit: xr.DataTree, sites: list[str]) -> Summary:
    """`sites` gives the order, so that two fits line up."""
    draws = flat_draws(fit, sites)
    return Summary(**vars(of_chains(draws.values)), fit=fit, draws=draws)


def of_independent(values: NDArray[Any], worth: NDArray[Any]) -> Draws:
    """Draws taken independently from posteriors that are each worth so many, `[checkpoint]`."""
    sd = values.std((2, 3))
    ess = np.where(sd > 0, 1 / (1 / worth[:, None] + 1 / values[0, 0].size), np.nan)
    return Draws(values, sd / np.sqrt(ess), _sd_error(values, ess), ess, ess, np.ones_like(ess))


def _sd_error(chains: NDArray[Any], ess_of_squares: NDArray[Any]) -> NDArray[Any]:
    """ArviZ 0.8's `mcse` takes the mean's ESS for this, which halves the error of NUTS's sd."""
    with np.errstate(all="ignore"):
        squares = (chains - chains.mean((-2, -1), keepdims=True)) ** 2
        return np.asarray(
            squares.std((-2, -1)) / np.sqrt(4 * squares.mean((-2, -1)) * ess_of_squares)
        )


def of_chains(values: NDArray[Any]) -> Draws:
    usable = np.isfinite(values).all((2, 3)) & (values != values[..., :1, :1]).any((2, 3))
    found = np.full((5, *usable.shape), np.nan)
    if usable.any():
        chains, half = values[usable], values.shape[-1] // 2
        if chains.shape[1] == 1:  # R-hat needs two.
            chains = chains[..., : 2 * half].reshape(-1, 2, half)
        with _WARNING_FILTERS, np.errstate(all="ignore"):
            from arviz_stats.base import array_stats as stats

            tail_ess = stats.ess(chains, method="tail", prob=(TAIL, 1 - TAIL))
            found[:, usable] = (
                stats.mcse(chains, method="mean"),
                _sd_error(chains, stats.ess(chains, method="sd")),
                tail_ess,
                np.minimum(stats.ess(chains, method="bulk"), tail_ess),
                stats.rhat(chains),
            )
        # Resampling a few draws into many hides their number from every statistic of a chain.
        worth = np.array([[effective_draws(each.reshape(len(each), -1).T)] for each in values])
        surplus = np.fmax(1, found[2:4] / worth)
        found[:2], found[2:4] = found[:2] * np.sqrt(surplus[1]), found[2:4] / surplus
    return Draws(values, *found)
