"""Fit a model to a log, at checkpoints."""

import hashlib
import json
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr

from pp_bandits.analyse import groups
from pp_bandits.analyse.draws import effective_draws, latent_sites, mixing, summarise
from pp_bandits.analyse.pareto import estimated_shift, is_gross, pareto_k
from pp_bandits.analyse.pointwise import pointwise
from pp_bandits.analyse.sampling import Sampler, Summariser, contexts_from
from pp_bandits.analyse.standard import in_own_units, rows_in_own_units, standardised, stretches
from pp_bandits.core import health, validate
from pp_bandits.core.contracts import Model
from pp_bandits.core.describe import describe
from pp_bandits.core.digits import NeedsFloat64, precisely, require_digits
from pp_bandits.core.errors import HealthWarning
from pp_bandits.core.records import Observation, padded_rows
from pp_bandits.core.runtime import precision, provenance
from pp_bandits.execute.compiled import executable
from pp_bandits.execute.resources import free_bytes
from pp_bandits.execute.threads import map_in_parallel
from pp_bandits.inference.auto import Auto, next_to_try
from pp_bandits.inference.base import Inference
from pp_bandits.inference.checks import CheckedSample
from pp_bandits.internals.programs import run_now
from pp_bandits.io.logs import bucket, checked_log
from pp_bandits.model.audit import audit
from pp_bandits.model.reading import target_to_fit
from pp_bandits.model.sites import stored_name
from pp_bandits.model.target import Target, signature

DECISION_ROWS = 1000
FEWEST_FLOATS_IN_AN_SD = 16
GROSS_R_HAT, FEWEST_EFFECTIVE = 1.1, 100
_accepted = run_now(Target.accepts)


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


class Request(NamedTuple):
    model: Model
    inference: Inference
    log: xr.Dataset
    checkpoints: list[int]
    chains: int = 4
    draws: int = 1000
    seed: int = 0
    extras: Mapping[str, bool] = MappingProxyType({})
    discount: float | None = None
    window: int | None = None


def fit_as_asked(request: Request) -> xr.DataTree:
    inference, checkpoints = request.inference, request.checkpoints
    tree, counts = precisely(lambda: _run(request))
    if isinstance(inference, Auto) and "acceptance_rate" in tree.children.get("sample_stats", ()):
        tree.attrs["caveat"] = _unmixed(tree, checkpoints)
    if tree.attrs["caveat"]:
        warnings.warn(tree.attrs["caveat"], HealthWarning, stacklevel=3)
    _warn(tree.attrs["path"], checkpoints, counts, tree["diagnostics"].dataset)
    return tree


class _Drawn(NamedTuple):
    """Arrays are stacked over checkpoints. The times include those of methods turned down."""

    method: Inference
    sample: Any
    seconds: Any
    compile_seconds: float
    reason: str


def _draw(request: Request, target: Target, rows: Observation, methods: list[Inference]) -> _Drawn:
    """By the first method that has no trouble at any checkpoint, or else by the last."""
    seconds, compiling, reasons = np.zeros(len(request.checkpoints)), 0.0, []
    for method in methods:
        sample = Sampler(method, target, rows, (request.chains, request.draws))
        compiling += sample.compile_seconds
        results, path = [], method.path(target)
        for at, count in enumerate(request.checkpoints):
            result, taken = sample(rows, count, request.seed)
            seconds[at] += taken
            results.append(result)
            troubles = [kind.replace("_", " ") for kind, n in result.health.items() if n]
            if troubles and method is not methods[-1]:
                why = result.errors.in_words() if troubles == ["failed checks"] else troubles[0]
                reasons.append(f"{path} was turned down at {count:,} rows: {why}")
                break
        else:
            break
    if isinstance(result, CheckedSample):
        worst = max((each.errors for each in results), key=lambda errors: errors.size.max())
        reasons.append(f"{path} passed: {worst.in_words()}")
    elif isinstance(request.inference, Auto):
        reasons.append(f"that leaves {path}" if reasons else f"{path} is the cheapest that suits")
    drawn = jax.tree.map(lambda *each: np.stack(each), *results)
    return _Drawn(method, drawn, seconds, compiling, "; ".join(reasons))


def _run(request: Request) -> tuple[xr.DataTree, dict[str, Any]]:
    model, inference, log, checkpoints, chains, draws, seed, extras, discount, window = request
    n_rows, last = log.sizes["step"], checkpoints[-1]
    of_arms = int(log.attrs.get("n_arm_features", 0))
    target = target_to_fit(model, log.sizes["arm_name"], log.sizes["feature"], of_arms)
    target = replace(target, discount=None if discount == 1 else discount, window=window)
    methods = inference.candidates(target)
    derived = sum(each.size for each in target.density.program.results["deterministic"].values())
    size = target.size + derived + 2 * last * sum(extras.values())
    if 8 * chains * draws * size * (len(checkpoints) + 2) > free_bytes():
        raise ValueError("these draws would not fit in memory; use fewer draws or checkpoints")
    target, columns = standardised(model, target, log, last)
    target = replace(target, count_draws=lambda: chains * draws)
    require_digits(columns["x"][:last], columns["reward"][:last])
    rows = padded_rows(columns, bucket(n_rows))
    validate.supported(log["reward"].values, _accepted(target, rows.reward)[:n_rows])
    used = [column[:last] for column in (rows.x, rows.arm, rows.reward)]
    audit(target, used)

    method, sample, seconds, compile_seconds, reason = _draw(request, target, rows, methods)
    theta, stats, formula = sample.theta, sample.stats, dict(sample.formula)
    if not np.array_equal(formula.pop("first_draws", theta[:, :, 0]), theta[:, :, 0]):
        formula = {}
    spacing = np.abs(np.spacing(theta.mean((1, 2))))
    coarse = (theta.std((1, 2), np.float64) < FEWEST_FLOATS_IN_AN_SD * spacing).any()
    # A convex fit has nothing but rounding to fail on.
    coarse |= target.structure.convex and np.any(sample.health.get("failed_fits", 0))
    if coarse and precision() == "float32" and np.ptp(theta, axis=(1, 2)).any() | bool(formula):
        raise NeedsFloat64
    audit(target, used, fitted=np.vstack([*np.vstack(theta), theta[-1].mean((0, 1))]))

    if (stretch := stretches(target, (*theta.shape[:3], 1), seed)) is not None:
        centre = theta.mean((1, 2), keepdims=True)
        theta, formula = centre + stretch * (theta - centre), {}

    def by_chain(values: Any, lead: int = 2) -> Any:
        return np.reshape(values, (*theta.shape[:3], *values.shape[lead:]))

    shown = np.linspace(0, n_rows - 1, min(n_rows, DECISION_ROWS)).astype(int)
    contexts = contexts_from(target, rows.x[shown], of_arms, DECISION_ROWS)
    thetas = theta.reshape(len(checkpoints), -1, target.size).astype(precision())
    summary = executable(Summariser(target), thetas[0], contexts)
    found = map_in_parallel(lambda each: summary(each, contexts), thetas)
    sites, p_best, counts = jax.tree.map(lambda *each: np.stack(each), *found)
    counts = sample.health | counts
    own_thetas, sites, formula = in_own_units(target, thetas, sites, formula)

    diagnostics: dict[str, Any] = {name: ("checkpoint", n) for name, n in counts.items()}
    diagnostics["seconds"] = "checkpoint", seconds
    pulls = [np.bincount(rows.arm[:count], minlength=target.n_arms) for count in checkpoints]
    diagnostics["pulls"] = ("checkpoint", "arm"), pulls
    if "log_weight" in stats:
        diagnostics["pareto_k"] = "checkpoint", [pareto_k(each) for each in stats["log_weight"]]
        latent = np.dstack([sites[s.name].reshape(*thetas.shape[:2], -1) for s in target.sites])
        shifts = list(map(estimated_shift, stats["log_weight"], latent))
        diagnostics["estimated_shift"] = "checkpoint", shifts

    parts = {
        "posterior": groups.posterior(target, jax.tree.map(by_chain, sites)),
        "sample_stats": {name: groups.by_draw(values) for name, values in stats.items()},
        "diagnostics": diagnostics,
        "decisions": {"p_best": (("checkpoint", "row", "arm"), p_best[:, : len(shown)])},
        "observed_data": {"reward": ("step", log["reward"].values[:last])},
        # Not `arm`, which is the dimension of the arms in other groups.
        "constant_data": {"x": log["x"].variable[:last], "chosen": log["arm"].variable[:last]},
    }
    if any(extras.values()) and last:
        found_by_row = pointwise(target, np.vstack(thetas), stretch, used, seed, **extras)
        each_row = rows_in_own_units(target, log["x"].values[:last], found_by_row)
        each_row = jax.tree.map(lambda values: by_chain(values, 1), each_row)
        parts |= groups.by_row(each_row, last, checkpoints)
    coords = {"chain": np.arange(chains), "draw": np.arange(draws), "checkpoint": checkpoints}
    coords |= {"arm": log["arm_name"].values, "feature": log["feature"].values, "row": shown}
    tree = groups.as_tree(parts, coords | {"step": log["step"].values[:last]})
    if known := groups.density(tree, target, formula, own_thetas, sites):
        tree["density"] = known
    tree.attrs = provenance() | {
        "model": describe(model),
        "inference": describe(inference),
        "path": method.path(target),
        "reason": reason,
        "caveat": method.unsuitable(target) or "",
        "try_next": next_to_try(method, target),
        "latent_sites": json.dumps([stored_name(site.name) for site in target.sites]),
        "seed": seed,
        "compile_seconds": compile_seconds,
        "model_signature": signature(target),
        "log_rows": n_rows,
        "log_digest": _digest(log),
    }
    if "log_weight" not in stats and not formula:
        few = [effective_draws(each) < min(FEWEST_EFFECTIVE, len(each) / 4) for each in thetas]
        counts |= {"too_few_draws": np.array(few, int)} if any(few) else {}
        tree["diagnostics"] = tree["diagnostics"].to_dataset().assign(mixing(tree))
    return tree, counts


def checked_checkpoints(at: Iterable[int] | None, n_rows: int) -> list[int]:
    wanted = [n_rows] if at is None else list(at) if isinstance(at, Iterable) else [at]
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


def _digest(log: xr.Dataset) -> str:
    # In float32, so that a fit made with x64 can be the reference for one made without.
    columns = (log[name].values.astype("<f4").tobytes() for name in ("x", "arm", "reward"))
    return hashlib.sha256(b"".join(columns)).hexdigest()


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
