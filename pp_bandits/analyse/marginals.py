"""A fit's distribution of one or two parameters: by its formula if it has one, else from draws."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy import ndimage, special

from pp_bandits.analyse.draws import flat_draws
from pp_bandits.core.arrays import Floats

POINTS = 200
CELLS = 128
UNDRAWN_TAIL = 2e-4
# With ArviZ's default, draws of one mode can seem to have two.
BANDWIDTH = "scott"


class Link(NamedTuple):
    """A parameter's value as a function of a Gaussian's, and that function's slope."""

    value: Callable[[Floats], Floats]
    slope: Callable[[Floats], Floats]


LINKS = {
    "normal": Link(np.asarray, np.ones_like),
    "log-normal": Link(np.exp, np.exp),
    "logit-normal": Link(special.expit, lambda u: special.expit(u) * special.expit(-u)),
}


@dataclass(frozen=True)
class Beta:
    alpha: float
    beta: float

    def quantiles(self, levels: Floats) -> Floats:
        return special.betaincinv(self.alpha, self.beta, levels)

    def curve(self) -> Floats:
        low, high = self.quantiles(np.array([UNDRAWN_TAIL, 1 - UNDRAWN_TAIL]))
        # A shape under 1 has a pole at its end, so the curve stops half a step short of it.
        gap = (high - low) / POINTS / 2
        low = max(low, gap) if self.alpha < 1 else low
        high = min(high, 1 - gap) if self.beta < 1 else high
        x = np.linspace(low, high, POINTS)
        log_density = special.xlogy(self.alpha - 1, x) + special.xlog1py(self.beta - 1, -x)
        return np.stack([x, np.exp(log_density - special.betaln(self.alpha, self.beta))])


@dataclass(frozen=True)
class Linked:
    """A Gaussian seen through a link."""

    link: Link
    mean: float
    sd: float

    def at(self, z: Floats) -> Floats:
        return self.link.value(self.mean + self.sd * z)

    def quantiles(self, levels: Floats) -> Floats:
        return self.at(special.ndtri(levels))

    def curve(self) -> Floats:
        z = special.ndtri(UNDRAWN_TAIL) * np.linspace(1, -1, POINTS)
        stretch = self.sd * self.link.slope(self.mean + self.sd * z)
        return np.stack([self.at(z), np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi) / stretch])


@dataclass(frozen=True)
class Drawn:
    draws: Floats

    @property
    def varies(self) -> bool:
        return bool(np.isfinite(self.draws).all() and np.ptp(self.draws))

    def quantiles(self, levels: Floats) -> Floats:
        return np.quantile(self.draws, levels)

    def curve(self) -> Floats:
        from arviz_stats.base import array_stats

        if not self.varies:
            return np.full((2, POINTS), np.nan)
        return np.stack(array_stats.kde(self.draws, grid_len=POINTS, bw=BANDWIDTH)[:2])


class Joint(NamedTuple):
    """Two parameters on a mesh. The contour of `mass` at 0.5 holds half of the posterior."""

    x: Floats
    y: Floats
    mass: Floats
    draws: Floats | None
    """`[2, draws]`, unless the contours are ellipses, which say it all."""


class Marginals:
    """Each one has `quantiles(levels)`, and a `curve()` of values and densities, `[2, POINTS]`."""

    def __init__(self, fit: xr.DataTree) -> None:
        if "checkpoint" not in fit["posterior"].dims:
            fit = fit.map_over_datasets(
                lambda group: group.expand_dims("checkpoint") if group else group
            )
        self._fit = fit
        self._draws = flat_draws(fit)
        self.parameters: list[str] = self._draws["parameter"].values.tolist()
        self.arms: list[str] = self._draws["parameter_arm"].values.tolist()
        self.checkpoints: list[int] = self._draws["checkpoint"].values.tolist()

    @functools.cached_property
    def _formulas(self) -> xr.Dataset:
        if "density" not in self._fit.children:
            return xr.Dataset(coords={"parameter": []})
        return self._fit["density"].to_dataset()

    def of(self, parameter: str, checkpoint: int) -> Beta | Linked | Drawn:
        if parameter not in self._formulas.indexes["parameter"]:
            return self._drawn(parameter, checkpoint)
        formula = self._formulas.sel(parameter=parameter, checkpoint=checkpoint)
        family = formula["family"].item()
        if family == "beta":
            return Beta(alpha=formula["alpha"].item(), beta=formula["beta"].item())
        return Linked(link=LINKS[family], mean=formula["mean"].item(), sd=formula["sd"].item())

    def joint(self, pair: Sequence[str], checkpoint: int) -> Joint:
        x, y = (self.of(parameter, checkpoint) for parameter in pair)
        if isinstance(x, Linked) and isinstance(y, Linked) and "covariance" in self._formulas:
            matrix = self._formulas["covariance"].sel(checkpoint=checkpoint)
            covariance = matrix.sel(parameter=pair[0], other_parameter=pair[1]).item()
            return _ellipses(x, y, correlation=covariance / (x.sd * y.sd))
        drawn = [self._drawn(parameter, checkpoint) for parameter in pair]
        draws = np.stack([each.draws for each in drawn])
        if isinstance(x, Beta) and isinstance(y, Beta):
            (xs, across) = x.curve()
            (ys, up) = y.curve()
            xs, ys = np.meshgrid(xs, ys)
            return Joint(x=xs, y=ys, mass=_enclosed(np.outer(up, across)), draws=draws)
        if all(each.varies for each in drawn):
            return _smoothed(draws)
        nowhere = np.zeros((2, 2))
        return Joint(x=nowhere, y=nowhere, mass=nowhere, draws=draws)

    def _drawn(self, parameter: str, checkpoint: int) -> Drawn:
        place = self.checkpoints.index(checkpoint), self.parameters.index(parameter)
        return Drawn(self._draws.values[place].ravel())


def _ellipses(x: Linked, y: Linked, correlation: float) -> Joint:
    """On a polar mesh, each ring of which is a contour of the two Gaussians."""
    radius, angle = np.meshgrid(np.linspace(0, 4, CELLS), np.linspace(0, 2 * np.pi, POINTS))
    lag = np.arccos(np.clip(correlation, -1, 1))
    return Joint(
        x=x.at(radius * np.cos(angle)),
        y=y.at(radius * np.cos(angle + lag)),
        mass=-np.expm1(-(radius**2) / 2),
        draws=None,
    )


def _smoothed(draws: Floats) -> Joint:
    """A kernel estimate on a grid. The draws are whitened, and shrunk by what the kernel adds."""
    centre = draws.mean(1, keepdims=True)
    width = 1.2 * draws.shape[1] ** (-1 / 6)
    variances, axes = np.linalg.eigh(np.corrcoef(draws))
    root = draws.std(1, keepdims=True) * axes * np.sqrt(variances.clip(1e-12))
    white = np.linalg.solve(root, draws - centre) * np.sqrt(1 - width**2)
    edges = np.linspace(-6, 6, CELLS + 1)
    counts = np.histogram2d(white[0], white[1], [edges, edges])[0]
    middles = (edges[1:] + edges[:-1]) / 2
    x, y = centre[..., None] + np.tensordot(root, np.meshgrid(middles, middles, indexing="ij"), 1)
    density = ndimage.gaussian_filter(counts, width / (edges[1] - edges[0]))
    return Joint(x=x, y=y, mass=_enclosed(density), draws=draws)


def _enclosed(density: Floats) -> Floats:
    """The mass of the cells that are at least as dense as each; all are equal in area."""
    ascending = np.sort(density, None)
    sparser = np.append(0, ascending.cumsum())[np.searchsorted(ascending, density)]
    return 1 - sparser / ascending.sum()
