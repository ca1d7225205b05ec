"""Where an approximation departs from a reference posterior, and whether that changes decisions."""

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from pp_bandits.analyse.verdict import judge
from pp_bandits.model.target import same_signature

TAIL = 0.05


def compare(
    approx: xr.DataTree, *, reference: xr.DataTree, by: ArrayLike | None = None
) -> xr.Dataset:
    """Compare two results of `pb.fit` for one model and log, at each checkpoint.

    `by` gives each row of the log a subgroup. Without it, rows are grouped by the arm that the
    reference favours at the last checkpoint. docs/compare.md explains every variable.
    """
    _require_same_problem(approx, reference)
    ours, theirs = flat_draws(approx), flat_draws(reference)
    errors = _parameter_errors(ours.values, theirs.values)
    report = xr.Dataset(
        {name: (("checkpoint", "parameter"), values) for name, values in errors.items()},
        ours.isel(chain=0, draw=0, drop=True).coords,
    )
    report = report.merge(_decisions(approx, reference, by))
    mine, other = (fit.children["diagnostics"].dataset for fit in (approx, reference))
    zero = xr.zeros_like(mine["seconds"], int)
    report["pulls"] = mine["pulls"]
    report["pareto_k"] = mine.get("pareto_k", zero * np.nan)
    report["failed_fits"] = mine.get("failed_fits", zero)
    report["divergences"] = other.get("divergences", zero)
    report["reference_failed_fits"] = other.get("failed_fits", zero)
    report["seconds"] = ("method", "checkpoint"), [mine["seconds"].values, other["seconds"].values]
    report["compile_seconds"] = "method", [f.attrs["compile_seconds"] for f in (approx, reference)]
    report.attrs = {name: approx.attrs[name] for name in ("model", "versions", "device", "dtype")}
    report.attrs |= {"approx": approx.attrs["path"], "reference": reference.attrs["path"]}
    report.attrs["reference_draws"] = theirs.sizes["chain"] * theirs.sizes["draw"]

    verdicts, reasons = zip(
        *(
            judge(report.sel(checkpoint=at), approx.attrs["caveat"])
            for at in report["checkpoint"].values
        ),
        strict=True,
    )
    report["trusted"] = "checkpoint", [verdict == "trusted" for verdict in verdicts]
    report["verdict"], report["reason"] = ("checkpoint", [*verdicts]), ("checkpoint", [*reasons])
    return report


def flat_draws(fit: xr.DataTree) -> xr.DataArray:
    """All draws as (checkpoint, parameter, chain, draw), with names such as `w[high, age]`."""
    labels, arms, columns = [], [], []
    for name, site in fit["posterior"].data_vars.items():
        site = site.transpose("checkpoint", ..., "chain", "draw")
        for index in np.ndindex(site.shape[1:-2]):
            place = {
                dim: str(site[dim].values[i]) for dim, i in zip(site.dims[1:-2], index, strict=True)
            }
            labels.append(f"{name}[{', '.join(place.values())}]" if place else str(name))
            arms.append(place.get("arm", ""))
            columns.append(site.values[(slice(None), *index)])
    coords: dict[str, Any] = {"parameter": labels, "parameter_arm": ("parameter", arms)}
    coords["checkpoint"] = fit["posterior"]["checkpoint"].values
    dims = ("checkpoint", "parameter", "chain", "draw")
    return xr.DataArray(np.stack(columns, 1).astype(np.float64), coords, dims)


def _require_same_problem(approx: Any, reference: Any) -> None:
    for fit in (approx, reference):
        if not isinstance(fit, xr.DataTree) or "model_signature" not in fit.attrs:
            raise ValueError("compare takes two results of pb.fit")
    if approx.attrs["log_digest"] != reference.attrs["log_digest"]:
        raise ValueError("the two fits are of different logs; fit both to the same one")
    signatures = (fit.attrs["model_signature"] for fit in (approx, reference))
    if not same_signature(*signatures) or set(approx["posterior"].data_vars) != set(
        reference["posterior"].data_vars
    ):
        raise ValueError(
            f"the two fits are of different models or priors: {approx.attrs['model']} and "
            f"{reference.attrs['model']}"
        )
    ours, theirs = (fit["posterior"]["checkpoint"].values.tolist() for fit in (approx, reference))
    if ours != theirs:
        raise ValueError(f"the two fits have different checkpoints: {ours} and {theirs}")
    if reference["posterior"].sizes["chain"] < 2:
        raise ValueError("the reference needs at least 2 chains, or its health cannot be judged")


def _parameter_errors(ours: NDArray[Any], theirs: NDArray[Any]) -> dict[str, NDArray[Any]]:
    from arviz_stats.base import array_stats as stats

    over = (-2, -1)

    def error(method: str, scale: Any = (1, 1)) -> Any:
        return np.hypot(
            stats.mcse(ours, method=method) * scale[0], stats.mcse(theirs, method=method) * scale[1]
        )

    # A constant entry, such as a Cholesky factor's corner, has no error to measure: NaN.
    with np.errstate(divide="ignore", invalid="ignore"):
        sd = theirs.std(over, ddof=1)
        ratio = ours.std(over, ddof=1) / sd
        low, high = np.quantile(theirs, [TAIL, 1 - TAIL], axis=over, keepdims=True)
        below, above = (ours < low).mean(over) - TAIL, (ours > high).mean(over) - TAIL
        tail = np.where(sd > 0, np.where(abs(below) > abs(above), below, above), np.nan)
        tail_ess = [
            stats.ess(each, method="tail", prob=(TAIL, 1 - TAIL)) for each in (ours, theirs)
        ]
        mass = np.clip(TAIL + tail, TAIL, 1 - TAIL)
        return {
            "mean_shift": (ours.mean(over) - theirs.mean(over)) / sd,
            "mean_shift_se": error("mean") / sd,
            "sd_ratio": ratio,
            "sd_ratio_se": error("sd", (1, ratio)) / sd,
            "tail_error": tail,
            "tail_error_se": np.sqrt(mass * (1 - mass) * (1 / tail_ess[0] + 1 / tail_ess[1])),
            "r_hat": stats.rhat(theirs),
            "ess": np.minimum(stats.ess(theirs, method="bulk"), tail_ess[1]),
        }


def _decisions(approx: xr.DataTree, reference: xr.DataTree, by: ArrayLike | None) -> xr.Dataset:
    both = [fit["decisions"].to_dataset()["p_best"] for fit in (approx, reference)]
    p_best = xr.concat(both, "method", join="override").assign_coords(
        method=["approx", "reference"]
    )
    # Total variation: the least often that two Thompson samplers sharing their luck must differ.
    gap = abs(p_best[0] - p_best[1]).sum("arm") / 2
    if by is None:
        favourite = both[1].isel(checkpoint=-1).values.argmax(-1)
        groups = np.array([f"favours {arm}" for arm in p_best["arm"].values])[favourite]
    elif np.shape(by) == (approx.attrs["log_rows"],):
        groups = np.asarray(by).astype(str)[p_best["row"].values]
    else:
        raise ValueError(
            f"by must list a group for each of the log's {approx.attrs['log_rows']:,} rows"
        )
    names, sizes = np.unique(groups, return_counts=True)
    member = xr.DataArray(groups == names[:, None], {"group": names}, ("group", "row"))
    rows = xr.DataArray(sizes, {"group": names})
    return xr.Dataset(
        {
            "p_best": p_best.mean("row"),
            "p_best_by_group": xr.dot(p_best, member, dim="row") / rows,
            "disagreement": gap.mean("row"),
            "disagreement_by_group": xr.dot(gap, member, dim="row") / rows,
            "group_rows": rows,
        }
    )
