"""One fit's draws as a table of parameters, and what they say of its health."""

import json
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import SupportsInt

import numpy as np
import xarray as xr
from scipy import special

from pp_bandits.core.arrays import Floats, Variable

TAIL = 0.05
MAX_R_HAT = 1.01
MAX_STRAY_R_HAT = 1.02
MIN_ESS = 200
MAX_DIVERGENT = 0.0025
_WARNING_FILTERS = threading.Lock()
"""ArviZ swaps them in and out, and two threads doing so can leave every warning ignored."""


def latent_sites(fit: xr.DataTree) -> list[str]:
    """The sampled sites. A fit without the attribute holds no others."""
    names = [str(name) for name in fit["posterior"].data_vars]
    latent = json.loads(fit.attrs["latent_sites"]) if "latent_sites" in fit.attrs else names
    return [name for name in names if name in latent]


def entries_of(site: str, axes: Mapping[str, Iterable[object]]) -> dict[str, str]:
    """The name of each entry of a site, such as `w[high, age]`, and that of its arm."""
    if not axes:
        return {site: ""}
    entries = {}
    for labels in product(*axes.values()):
        place = dict(zip(axes, map(str, labels), strict=True))
        entries[f"{site}[{', '.join(place.values())}]"] = place.get("arm", "")
    return entries


def flat_draws(fit: xr.DataTree, sites: list[str] | None = None) -> xr.DataArray:
    """Latent draws as (checkpoint, parameter, chain, draw), with names such as `w[high, age]`."""
    labels: list[str] = []
    arms: list[str] = []
    columns = []
    for name in sites or latent_sites(fit):
        site = fit["posterior"].dataset[name].transpose("checkpoint", ..., "chain", "draw")
        entries = entries_of(name, {str(dim): site[dim].values for dim in site.dims[1:-2]})
        labels += entries.keys()
        arms += entries.values()
        columns.append(site.values.reshape(len(site), len(entries), *site.shape[-2:]))
    coords = {
        "parameter": labels,
        "parameter_arm": ("parameter", arms),
        "checkpoint": fit["posterior"]["checkpoint"].values,
    }
    dims = ("checkpoint", "parameter", "chain", "draw")
    return xr.DataArray(np.concatenate(columns, 1).astype(np.float64), coords, dims)


@dataclass(frozen=True)
class Draws:
    """`[checkpoint, parameter, chain, draw]`, with statistics that are NaN for a constant."""

    values: Floats
    mean_se: Floats
    sd_se: Floats
    tail_ess: Floats
    ess: Floats
    r_hat: Floats

    @property
    def n_draws(self) -> int:
        return int(self.values.shape[-2] * self.values.shape[-1])

    @property
    def choice_ess(self) -> Floats:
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
        faults = []
        broken = ~np.isfinite(self.draws.values[at]).all((1, 2))
        if broken.any():
            name = self.draws["parameter"].values[broken.argmax()]
            faults.append(f"draws of {name} are NaN or infinite")
        elif not np.isfinite(self.fit["decisions"].dataset["p_best"].values[at]).all():
            faults.append("its p_best is NaN")
        return faults + counted_troubles(self._counts(at), self.n_draws)

    def is_markov(self, at: int) -> bool:
        """Whether the fit says that it ran chains, or its R-hat rules out independent draws."""
        stats = self.fit.children.get("sample_stats", ())
        halves = 2 * max(2, self.draws.sizes["chain"])
        ratio = special.chdtri(halves - 1, 1e-4 / self.r_hat.shape[1]) / (halves - 1)
        by_chance = np.sqrt(1 + (ratio - 1) * halves / self.n_draws)
        return "acceptance_rate" in stats or bool((self.r_hat[at] > by_chance).any())

    def _counts(self, at: int) -> dict[str, int]:
        """Methods name their own kinds of trouble, so any whole number in `diagnostics` is one."""
        diagnostics = self.fit["diagnostics"].dataset.isel(checkpoint=at)
        measures = "seconds", "pareto_k", "estimated_shift", "r_hat", "ess"
        counts = {}
        for name, value in diagnostics.data_vars.items():
            is_number = not value.ndim and value.dtype.kind in "biuf"
            if is_number and name not in measures and float(value).is_integer():
                counts[str(name)] = int(float(value))
        return counts


def counted_troubles(counts: Mapping[str, SupportsInt], n_draws: int) -> list[str]:
    troubles = []
    for kind, count in counts.items():
        allowed = MAX_DIVERGENT * n_draws if kind == "divergences" else 0
        if int(count) > allowed:
            in_words = f"{count} {kind.replace('_', ' ')}"
            troubles.append("it did not converge" if kind == "failed_fits" else in_words)
    return troubles


def effective_draws(draws: Floats) -> float:
    """The most that draws `[n, size]` can be worth, given how often they repeat."""
    counts = np.unique(draws, axis=0, return_counts=True)[1]
    return np.inf if counts.max() == 1 else len(draws) ** 2 / float((counts**2).sum())


def mixing(fit: xr.DataTree) -> dict[str, Variable]:
    """At each checkpoint, the worst R-hat and the worst ESS of any parameter."""
    summary = summarise(fit, latent_sites(fit))
    return {
        "r_hat": ("checkpoint", np.fmax.reduce(summary.r_hat, 1)),
        "ess": ("checkpoint", np.fmin.reduce(summary.ess, 1)),
    }


def summarise(fit: xr.DataTree, sites: list[str]) -> Summary:
    """`sites` gives the order, so that two fits line up."""
    draws = flat_draws(fit, sites)
    return Summary(**vars(of_chains(draws.values)), fit=fit, draws=draws)


def of_independent(values: Floats, worth: Floats) -> Draws:
    """Draws taken independently from posteriors that are each worth so many, `[checkpoint]`."""
    sd = values.std((2, 3))
    ess = np.where(sd > 0, 1 / (1 / worth[:, None] + 1 / values[0, 0].size), np.nan)
    return Draws(
        values=values,
        mean_se=sd / np.sqrt(ess),
        sd_se=_sd_error(values, ess),
        tail_ess=ess,
        ess=ess,
        r_hat=np.ones_like(ess),
    )


def _sd_error(chains: Floats, ess_of_squares: Floats) -> Floats:
    """ArviZ 0.8's `mcse` takes the mean's ESS for this, which halves the error of NUTS's sd."""
    with np.errstate(all="ignore"):
        squares = (chains - chains.mean((-2, -1), keepdims=True)) ** 2
        return np.asarray(
            squares.std((-2, -1)) / np.sqrt(4 * squares.mean((-2, -1)) * ess_of_squares)
        )


def of_chains(values: Floats) -> Draws:
    usable = np.isfinite(values).all((2, 3)) & (values != values[..., :1, :1]).any((2, 3))
    mean_se, sd_se, tail_ess, ess, r_hat = np.full((5, *usable.shape), np.nan)
    if usable.any():
        chains = values[usable]
        if chains.shape[1] == 1:  # R-hat needs two.
            half = values.shape[-1] // 2
            chains = chains[..., : 2 * half].reshape(-1, 2, half)
        with _WARNING_FILTERS, np.errstate(all="ignore"):
            from arviz_stats.base import array_stats as stats

            mean_se[usable] = stats.mcse(chains, method="mean")
            sd_se[usable] = _sd_error(chains, stats.ess(chains, method="sd"))
            tail_ess[usable] = stats.ess(chains, method="tail", prob=(TAIL, 1 - TAIL))
            ess[usable] = np.minimum(stats.ess(chains, method="bulk"), tail_ess[usable])
            r_hat[usable] = stats.rhat(chains)
        # Resampling a few draws into many hides their number from every statistic of a chain.
        worth = np.array([[effective_draws(draws.reshape(len(draws), -1).T)] for draws in values])
        surplus = np.fmax(1, ess / worth)
        mean_se *= np.sqrt(surplus)
        sd_se *= np.sqrt(surplus)
        ess /= surplus
        tail_ess /= np.fmax(1, tail_ess / worth)
    return Draws(values, mean_se=mean_se, sd_se=sd_se, tail_ess=tail_ess, ess=ess, r_hat=r_hat)
