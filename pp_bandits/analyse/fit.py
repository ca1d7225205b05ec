"""Fit a model to a log, at checkpoints."""

import warnings
from collections.abc import Iterable
from typing import Any

import xarray as xr

from pp_bandits.analyse.draws import latent_sites, summarise
from pp_bandits.analyse.fitting import Request, fitted
from pp_bandits.analyse.pareto import is_gross
from pp_bandits.core import health, validate
from pp_bandits.core.contracts import Model
from pp_bandits.core.digits import precisely
from pp_bandits.core.errors import HealthWarning
from pp_bandits.core.runtime import small_work
from pp_bandits.inference.auto import Auto
from pp_bandits.inference.base import Inference
from pp_bandits.io.logs import checked_log

GROSS_R_HAT = 1.1


def fit(
    model: Model,
    inference: Inference,
    log: xr.Dataset,
    *,
    at: Iterable[int] | None = None,
    chains: int = 4,
    draws: int = 1000,
    seed: int = 0,
    log_likelihood: bool = False,
    predictive: bool = False,
) -> xr.DataTree:
    """Fit a model to a log: the posterior given the first n rows, for each n in `at`.

    Args:
        model: A NumPyro model `model(x, arm, reward=None)`, or one from `pb.models`.
        inference: The method, such as `pb.Laplace()`, `pb.NUTS()` or `pb.Auto()`.
        log: The rows: `x` `(step, feature)`, `arm` `(step,)` and `reward` `(step,)`. It comes from
            `pb.as_log` or `Agent.log`, or is one policy and seed of `pb.simulate`.
        at: The checkpoints, as numbers of rows; 0 gives the prior. By default, the whole log.
        chains: The number of chains. A method without chains splits its draws into as many.
        draws: The number of draws in each chain, at least 25.
        seed: The random seed.
        log_likelihood: Whether to add that group, for `loo`. It is NaN at rows past a checkpoint,
            so select one with `fit.sel(checkpoint=n, step=slice(n))`.
        predictive: Whether to add `posterior_predictive`: a new reward for each draw and row, and
            the deterministic sites that have an entry for each row.

    Returns:
        An ArviZ DataTree with these groups.

        - `posterior` and `sample_stats`: `(chain, draw, checkpoint, ...)`.
        - `observed_data` and `constant_data`: the rows up to the last checkpoint.
        - `diagnostics`: `pulls`, `seconds`, and health counts. Where the method has a density, it
          has `pareto_k` and `estimated_shift`, the worst error of a mean in sds. A sampler's has
          the worst `r_hat` and `ess`. A gross failure of any gives a `pb.HealthWarning`.
        - `decisions`: `p_best` `(checkpoint, row, arm)`, each arm's chance of being best, at up to
          1,000 rows of the log.
        - `density`, where the posterior has a formula: each parameter's `family`, and over
          `(checkpoint, parameter)` either `alpha` and `beta`, or the `mean` and `sd` of a Gaussian
          on the unconstrained scale. Up to 256 parameters, that has its `covariance` too.

    Examples:
        >>> log = pb.as_log(arm=[0, 1, 1], reward=[0, 1, 1], n_arms=2)
        >>> fit = pb.fit(pb.models.BetaBernoulli(2), pb.Conjugate(), log)
        >>> fit["density"]["alpha"].values.tolist()
        [[1.0, 3.0]]
    """
    validate.instance("inference", inference, Inference)
    chains, draws = validate.whole("chains", chains), validate.whole("draws", draws, low=25)
    validate.whole("seed", seed, low=0, high=2**32 - 1)
    log = checked_log(log)
    checkpoints = checked_checkpoints(at, log.sizes["step"])
    extras = {"log_likelihood": log_likelihood, "predictive": predictive}
    return fit_as_asked(Request(model, inference, log, checkpoints, chains, draws, seed, extras))


def fit_as_asked(request: Request) -> xr.DataTree:
    checkpoints = request.checkpoints
    with small_work():
        tree, counts = precisely(lambda: fitted(request))
    if isinstance(request.inference, Auto) and "acceptance_rate" in tree.children.get(
        "sample_stats", ()
    ):
        tree.attrs["caveat"] = _unmixed(tree, checkpoints)
    if tree.attrs["caveat"]:
        warnings.warn(tree.attrs["caveat"], HealthWarning, stacklevel=3)
    _warn(tree.attrs["path"], checkpoints, counts, tree["diagnostics"].dataset)
    return tree


def as_checkpoints(at: Iterable[int] | int | None, *, default: int) -> list[int]:
    if at is None:
        return [default]
    return validate.listed("at", at) if isinstance(at, Iterable) else [at]


def checked_checkpoints(at: Iterable[int] | None, n_rows: int) -> list[int]:
    wanted = as_checkpoints(at, default=n_rows)
    checkpoints = sorted({validate.whole("a checkpoint", count, low=0) for count in wanted})
    if not checkpoints:
        raise ValueError("at must name a checkpoint, or be None for the whole log")
    if checkpoints[-1] > n_rows:
        last = f"the checkpoint {checkpoints[-1]:,}"
        raise ValueError(f"{last} is past the end of the log, which has {n_rows:,} rows")
    return checkpoints


def _unmixed(tree: xr.DataTree, checkpoints: list[int]) -> str:
    """What is wrong with the chains that `Auto` ended on, if anything is."""
    chains = summarise(tree, latent_sites(tree))
    faults: list[str] = []
    for at, count in enumerate(checkpoints):
        faults += [f"{each} at {count:,} rows" for each in chains.unmixed(at) + chains.too_few(at)]
    advice = "give NUTS more warm-up and draws, or look for a second mode"
    rose = f"Auto rose to NUTS, which is not trusted either ({'; '.join(faults)}); {advice}"
    return rose if faults else ""


def _warn(path: str, checkpoints: list[int], counts: dict[str, Any], found: Any) -> None:
    troubles = []
    for at, rows in enumerate(f"at {count:,} rows" for count in checkpoints):
        own = {kind: each[at] for kind, each in counts.items() if each[at]}
        troubles += [(kind, f"{n} {kind.replace('_', ' ')} {rows}") for kind, n in own.items()]
        there = found.isel(checkpoint=at)
        if "pareto_k" in there and is_gross(k := there["pareto_k"], there["estimated_shift"]):
            troubles.append(("pareto_k", f"Pareto k is {float(k):.3g} {rows}"))
        if (r_hat := there.get("r_hat", 1)) > GROSS_R_HAT:
            troubles.append(("r_hat", f"R-hat is {float(r_hat):.3g} {rows}"))
    health.warn(path, [text for _, text in troubles], [kind for kind, _ in troubles])
