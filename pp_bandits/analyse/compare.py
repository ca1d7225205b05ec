"""Where an approximation departs from a reference posterior, and whether that changes decisions."""

from collections.abc import Mapping
from typing import cast

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from pp_bandits.analyse.draws import TAIL, Draws, Summary, latent_sites, summarise
from pp_bandits.analyse.verdict import Verdict, judge
from pp_bandits.core.arrays import Floats
from pp_bandits.model.target import same_signature

CLEAR = 3.0
SHARED = ("r_hat", "ess", "divergences", "reference_failed_fits", "pulls", "group_rows")


def compare(
    approx: xr.DataTree | Mapping[str, xr.DataTree],
    *,
    reference: xr.DataTree,
    by: ArrayLike | None = None,
) -> xr.Dataset:
    """Measure how far approximate posteriors are from a reference, and whether decisions change.

    All the fits must come from `pb.fit` with the same model, log and `at`.

    Args:
        approx: A fit, or a dict of fits by name, which gives the report the dimension `method`.
        reference: The fit to believe, usually by NUTS, with at least two chains.
        by: A subgroup label for each row of the log, `[n]`. By default, rows are grouped by the
            arm that the reference favours at the last checkpoint.

    Returns:
        A report. Over checkpoint, it has `trusted`, `trusted_for_decisions`, a `verdict`, its
        `reason`, and the `disagreement` between Thompson's choices. Over (checkpoint, parameter),
        it has `mean_shift`, `sd_ratio` and `tail_error`. docs/compare.md explains every variable.

    Examples:
        No successes in 20 trials give a skewed posterior, which Laplace misplaces.

        >>> model = pb.models.Logistic(n_arms=1, n_features=1, prior_scale=5)
        >>> log = pb.as_log(x=np.ones((20, 1)), arm=[0] * 20, reward=[0] * 20, n_arms=1)
        >>> laplace, nuts = pb.fit(model, pb.Laplace(), log), pb.fit(model, pb.NUTS(), log)
        >>> pb.compare(laplace, reference=nuts)["verdict"].item()
        'not trusted'
    """
    # A DataTree is a mapping too.
    if isinstance(approx, xr.DataTree) or not isinstance(approx, Mapping):
        _require_same_problem(approx, reference)
        sites = latent_sites(reference)
        return _report(summarise(approx, sites), summarise(reference, sites), by)
    if not approx or not all(isinstance(name, str) for name in approx):
        raise ValueError("compare takes a result of pb.fit, or a dict of them with names as keys")
    fits = cast(Mapping[str, xr.DataTree], approx)
    for name, fit in fits.items():
        try:
            _require_same_problem(fit, reference)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    sites = latent_sites(reference)
    theirs = summarise(reference, sites)
    reports = {name: _report(summarise(fit, sites), theirs, by) for name, fit in fits.items()}
    return _by_method(reports)


def _report(ours: Summary, theirs: Summary, by: ArrayLike | None) -> xr.Dataset:
    approx = ours.fit
    reference = theirs.fit
    errors = parameter_errors(ours, theirs)
    data = {name: (("checkpoint", "parameter"), values) for name, values in errors.items()}
    coords = ours.draws.isel(chain=0, draw=0, drop=True).coords
    report = xr.Dataset(data, coords).merge(_decisions(ours, theirs, by))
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
    report.attrs["reference_draws"] = theirs.n_draws

    verdicts = [judge(report, at, ours, theirs) for at in range(report.sizes["checkpoint"])]
    columns = zip(Verdict._fields, zip(*verdicts, strict=True), strict=True)
    return report.assign({name: ("checkpoint", list(values)) for name, values in columns})


def _by_method(reports: dict[str, xr.Dataset]) -> xr.Dataset:
    """One report, in which `method` names the fits and the reference's own variables say so."""
    first = next(iter(reports.values()))
    paired = [name for name, values in first.data_vars.items() if "method" in values.dims]
    of_fits = [
        one.drop_vars(SHARED).sel({"method": "approx"}, drop=True) for one in reports.values()
    ]
    report = xr.concat(of_fits, "method", data_vars="all", coords="minimal", compat="override")
    theirs = first.sel({"method": "reference"}, drop=True)
    report = report.assign({name: theirs[name] for name in SHARED})
    report = report.assign({f"reference_{name}": theirs[name] for name in paired})
    report.attrs = {name: value for name, value in first.attrs.items() if name != "approx"}
    paths = [one.attrs["approx"] for one in reports.values()]
    return report.assign_coords(method=list(reports), path=("method", paths))


def _require_same_problem(approx: xr.DataTree, reference: xr.DataTree) -> None:
    for fit in (approx, reference):
        if not isinstance(fit, xr.DataTree) or "model_signature" not in fit.attrs:
            raise ValueError("compare takes two results of pb.fit")
    if approx.attrs["log_digest"] != reference.attrs["log_digest"]:
        raise ValueError("the two fits are of different logs; fit both to the same one")
    signatures = (fit.attrs["model_signature"] for fit in (approx, reference))
    if not same_signature(*signatures) or set(latent_sites(approx)) != set(latent_sites(reference)):
        models = f"{approx.attrs['model']} and {reference.attrs['model']}"
        raise ValueError(f"the two fits are of different models or priors: {models}")
    ours, theirs = (
        fit["posterior"].coords["checkpoint"].values.tolist() for fit in (approx, reference)
    )
    if ours != theirs:
        raise ValueError(f"the two fits have different checkpoints: {ours} and {theirs}")
    if reference["posterior"].sizes["chain"] < 2:
        raise ValueError("the reference needs at least 2 chains, or its health cannot be judged")


def parameter_errors(approx: Draws, reference: Draws) -> dict[str, Floats]:
    ours = approx.values
    theirs = reference.values
    over = (-2, -1)
    # A constant entry, such as a Cholesky factor's corner, has no error to measure: NaN.
    with np.errstate(all="ignore"):
        sd = theirs.std(over, ddof=1)
        ratio = ours.std(over, ddof=1) / sd
        low, high = np.quantile(theirs, [TAIL, 1 - TAIL], axis=over, keepdims=True)
        below = (ours < low).mean(over) - TAIL
        above = (ours > high).mean(over) - TAIL
        worse_tail = np.where(abs(below) > abs(above), below, above)
        tail = np.where(ratio >= 0, worse_tail, np.nan)
        mass = np.clip(TAIL + tail, TAIL, 1 - TAIL)
        draws_share = 1 / approx.tail_ess + 1 / reference.tail_ess
        return {
            "mean_shift": (ours.mean(over) - theirs.mean(over)) / sd,
            "mean_shift_se": np.hypot(approx.mean_se, reference.mean_se) / sd,
            "sd_ratio": ratio,
            "sd_ratio_se": np.hypot(approx.sd_se, reference.sd_se * ratio) / sd,
            "tail_error": tail,
            "tail_error_se": np.sqrt(mass * (1 - mass) * draws_share),
            "r_hat": reference.r_hat,
            "ess": reference.ess,
        }


def _decisions(ours: Summary, theirs: Summary, by: ArrayLike | None) -> xr.Dataset:
    our_p_best = ours.fit["decisions"].to_dataset()["p_best"]
    their_p_best = theirs.fit["decisions"].to_dataset()["p_best"]
    p_best = xr.concat([our_p_best, their_p_best], "method", join="override")
    p_best = p_best.assign_coords(method=["approx", "reference"])
    n_rows = ours.fit.attrs["log_rows"]
    if by is None:
        favourite = their_p_best.isel(checkpoint=-1).values.argmax(-1)
        groups = np.array([f"favours {arm}" for arm in p_best["arm"].values])[favourite]
    elif np.shape(by) == (n_rows,):
        groups = np.asarray(by).astype(str)[p_best["row"].values]
    else:
        raise ValueError(f"by must list a group for each of the log's {n_rows:,} rows")
    names, sizes = np.unique(groups, return_counts=True)
    member = xr.DataArray(groups == names[:, None], {"group": names}, ("group", "row"))
    rows = xr.DataArray(sizes, {"group": names})
    shares = np.column_stack([np.ones(len(groups)) / len(groups), member.values.T / sizes])
    ess = np.stack([ours.choice_ess, theirs.choice_ess])
    value, se = disagreement(p_best.values.astype(np.float64), ess, shares)
    return xr.Dataset(
        {
            "p_best": p_best.mean("row"),
            "p_best_by_group": xr.dot(p_best, member, dim="row") / rows,
            "disagreement": ("checkpoint", value[:, 0]),
            "disagreement_by_group": (("checkpoint", "group"), value[:, 1:]),
            "disagreement_se": ("checkpoint", se[:, 0]),
            "disagreement_by_group_se": (("checkpoint", "group"), se[:, 1:]),
            "group_rows": rows,
        }
    )


def disagreement(p_best: Floats, ess: Floats, rows: Floats) -> tuple[Floats, Floats]:
    """The total variation less what noise adds, and its error, each `[checkpoint, group]`.

    Total variation is the least often that two samplers sharing their luck must differ.

    Args:
        p_best: `[2, checkpoint, row, arm]`, from two independent sets of draws.
        ess: `[2, checkpoint]`, the effective number of draws in each.
        rows: `[row, group]`, each row's share of its group.
    """
    gain = p_best[0] - p_best[1]
    gap = abs(gain)
    noise = np.sqrt(((p_best * (1 - p_best)).clip(0) / ess[..., None, None]).sum(0))

    def total(by_arm: Floats) -> Floats:
        return by_arm.sum(-1) @ rows / 2

    # Noise adds nothing on average to a gap far above it. To the others it adds in quadrature,
    # exactly so if the true gaps are normally spread.
    faint = gap <= CLEAR * noise
    floor = total(noise * faint) * np.sqrt(2 / np.pi)
    value = total(gap * ~faint) + np.sqrt((total(gap * faint) ** 2 - floor**2).clip(0))
    # Gains and losses balance, so a clear gain proves as much loss, however thinly it is spread.
    value = np.maximum(value, total(gap * ~faint) + abs((gain * ~faint).sum(-1)) @ rows / 2)

    # That balance also doubles the variance when two arms compete. Rows share their draws, so
    # their errors are taken not to average out.
    variance = (noise**2).sum(-1) + (noise**2).max(-1) * 2
    return value, np.sqrt(variance) @ rows / 2
