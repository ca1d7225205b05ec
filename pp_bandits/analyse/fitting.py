"""The work of a fit: check the rows, sample, sum the draws up, and lay them out."""

import hashlib
import json
import time
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pp_bandits.analyse import groups
from pp_bandits.analyse.draws import effective_draws, mixing
from pp_bandits.analyse.pareto import estimated_shift, pareto_k
from pp_bandits.analyse.pointwise import pointwise
from pp_bandits.analyse.sampling import (
    Sampler,
    SampleShape,
    Summariser,
    contexts_from,
    sampling_program,
)
from pp_bandits.core import validate
from pp_bandits.core.contracts import Model
from pp_bandits.core.describe import describe
from pp_bandits.core.digits import require_digits, require_fine_draws, require_resolved
from pp_bandits.core.records import COLUMNS, Observation, padded_rows
from pp_bandits.core.runtime import precision, provenance
from pp_bandits.execute.compiled import executable
from pp_bandits.execute.resources import free_bytes
from pp_bandits.execute.threads import map_in_parallel
from pp_bandits.inference.auto import Auto, candidates, next_to_try
from pp_bandits.inference.base import Inference, Sample
from pp_bandits.inference.checks import CheckedSample
from pp_bandits.inference.gaussian import unsuited
from pp_bandits.internals.programs import run_now
from pp_bandits.io.logs import bucket
from pp_bandits.model.audit import audit
from pp_bandits.model.reading import target_for
from pp_bandits.model.sites import stored_name
from pp_bandits.model.target import Target, signature
from pp_bandits.units.regression import standard_target

DECISION_ROWS = 1000
FEWEST_EFFECTIVE = 100
_accepted = run_now(Target.accepts)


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
    lower_is_better: bool = False

    @property
    def n_arm_features(self) -> int:
        return int(self.log.attrs.get("n_arm_features", 0))


class _Sampled(NamedTuple):
    """Arrays are stacked over checkpoints. The times include those of methods turned down."""

    method: Inference
    sample: Sample
    seconds: NDArray[np.float64]
    compile_seconds: float
    reason: str


class _Summary(NamedTuple):
    """What the draws say, stacked over checkpoints."""

    sites: dict[str, NDArray[Any]]
    p_best: NDArray[Any]
    counts: dict[str, NDArray[Any]]


def fitted(request: Request) -> tuple[xr.DataTree, dict[str, Any]]:
    """The fit, and its counts of trouble."""
    target = _target(request)
    _require_memory(request, target)
    rows = _checked_rows(request, target)
    used = [column[: request.checkpoints[-1]] for column in (rows.x, rows.arm, rows.reward)]
    audit(target, used)

    sampled = _sample(request, target, rows)
    theta = np.asarray(sampled.sample.theta)
    every_draw = theta.reshape(-1, target.size).astype(precision())
    formula = _formula(sampled.sample)
    is_convex = standard_target(target).structure.convex
    require_resolved(sampled.sample.health)
    require_fine_draws(theta, sampled.sample.health, is_convex=is_convex, has_formula=bool(formula))
    audit(target, used, fitted=np.vstack([every_draw, theta[-1].mean((0, 1))]))

    thetas = every_draw.reshape(len(theta), -1, target.size)
    summary = _summarise(request, target, rows, thetas)
    counts = sampled.sample.health | summary.counts
    is_unsuited = counts.pop("unsuited_fits", None) is not None
    parts = _groups(request, target, sampled, summary)
    parts["diagnostics"] = _diagnostics(request, target, sampled, summary, counts)
    if any(request.extras.values()) and request.checkpoints[-1]:
        each_row = pointwise(target, every_draw, used, request.seed, **request.extras)
        each_row = jax.tree.map(lambda own: own.reshape(*theta.shape[:3], *own.shape[1:]), each_row)
        parts |= groups.by_row(each_row, request.checkpoints[-1], request.checkpoints)

    tree = groups.as_tree(parts, _coords(request))
    if density := groups.density(tree, target, formula, thetas, summary.sites):
        tree["density"] = density
    tree.attrs = _attrs(request, target, sampled, is_unsuited)
    if "log_weight" not in sampled.sample.stats and not formula:
        few = [effective_draws(each) < min(FEWEST_EFFECTIVE, len(each) / 4) for each in thetas]
        counts |= {"too_few_draws": np.array(few, int)} if any(few) else {}
        tree["diagnostics"] = tree["diagnostics"].to_dataset().assign(mixing(tree))
    return tree, counts


def _target(request: Request) -> Target:
    sizes = request.log.sizes
    return replace(
        target_for(request.model, sizes["arm_name"], sizes["feature"], to_fit=True),
        discount=None if request.discount == 1 else request.discount,
        window=request.window,
        draws_needed=request.chains * request.draws,
    )


def _require_memory(request: Request, target: Target) -> None:
    """Before a method's own refusals, since even tracing SMC takes memory for each draw."""
    derived = sum(each.size for each in target.density.program.results["deterministic"].values())
    by_row = 2 * request.checkpoints[-1] * sum(request.extras.values())
    draws = request.chains * request.draws
    numbers = draws * (target.size + derived + by_row)
    if 8 * numbers * (len(request.checkpoints) + 2) > free_bytes():
        raise ValueError(
            f"{draws:,} draws of {target.size:,} parameters would not fit in memory; "
            "use fewer draws, fewer checkpoints or a smaller model"
        )


def _checked_rows(request: Request, target: Target) -> Observation:
    """The log's rows, padded."""
    columns = {name: request.log[name].values for name in COLUMNS}
    n_rows = request.log.sizes["step"]
    last = request.checkpoints[-1]
    require_digits(columns["x"][:last], columns["reward"][:last])
    rows = padded_rows(columns, bucket(n_rows))
    validate.supported(columns["reward"], _accepted(target, rows.reward)[:n_rows])
    return rows


def _sample(request: Request, target: Target, rows: Observation) -> _Sampled:
    """By the first method that has no trouble at any checkpoint, or else by the last."""
    standard = standard_target(target)
    methods = candidates(request.inference, standard)
    seconds = np.zeros(len(request.checkpoints))
    compile_seconds = 0.0
    reasons = []
    for method in methods:
        started = time.perf_counter()
        shape = SampleShape(request.chains, request.draws)
        sampler = Sampler(
            sampling_program(method, target, rows, shape, request.n_arm_features), rows
        )
        compile_seconds += time.perf_counter() - started
        path = method.path(standard)
        samples = []
        for at, count in enumerate(request.checkpoints):
            started = time.perf_counter()
            (sample,) = sampler([rows], count, [request.seed])
            seconds[at] += time.perf_counter() - started
            samples.append(sample)
            if method is not methods[-1] and (trouble := _trouble(sample)):
                reasons.append(f"{path} was turned down at {count:,} rows: {trouble}")
                break
        else:
            break
    if checks := [each.errors for each in samples if isinstance(each, CheckedSample)]:
        worst = max(checks, key=lambda errors: errors.size.max())
        reasons.append(f"{path} passed: {worst.in_words()}")
    elif isinstance(request.inference, Auto):
        reasons.append(f"that leaves {path}" if reasons else f"{path} is the cheapest that suits")
    stacked = jax.tree.map(lambda *each: np.stack(each), *samples)
    return _Sampled(method, stacked, seconds, compile_seconds, "; ".join(reasons))


def _trouble(sample: Sample) -> str | None:
    kinds = [kind for kind, count in sample.health.items() if count]
    if kinds == ["failed_checks"] and isinstance(sample, CheckedSample):
        return sample.errors.in_words()
    return kinds[0].replace("_", " ") if kinds else None


def _formula(sample: Sample) -> dict[str, Any]:
    """Nothing, if the draws have been changed since the formula was given with them."""
    formula = dict(sample.formula)
    first_draws = sample.theta[:, :, 0]
    is_current = np.array_equal(formula.pop("first_draws", first_draws), first_draws)
    return formula if is_current else {}


def _shown_rows(request: Request) -> NDArray[Any]:
    """Those whose contexts `p_best` is given for."""
    n_rows = request.log.sizes["step"]
    return np.linspace(0, n_rows - 1, min(n_rows, DECISION_ROWS)).astype(int)


def _summarise(
    request: Request, target: Target, rows: Observation, thetas: NDArray[Any]
) -> _Summary:
    shown = _shown_rows(request)
    x = np.asarray(rows.x)[shown]
    contexts = contexts_from(target, x, request.n_arm_features, DECISION_ROWS)
    directed = replace(target, lower_is_better=request.lower_is_better)
    summarise_one = executable(Summariser(directed), thetas[0], contexts)
    each = map_in_parallel(lambda draws: summarise_one(draws, contexts), thetas)
    sites, p_best, counts = jax.tree.map(lambda *parts: np.stack(parts), *each)
    return _Summary(sites, p_best[:, : len(shown)], counts)


def _groups(
    request: Request, target: Target, sampled: _Sampled, summary: _Summary
) -> groups.Groups:
    log = request.log.isel(step=slice(request.checkpoints[-1]))
    shape = sampled.sample.theta.shape[:3]
    sites = {name: each.reshape(*shape, *each.shape[2:]) for name, each in summary.sites.items()}
    return {
        "posterior": groups.posterior(target, sites),
        "sample_stats": {name: groups.by_draw(each) for name, each in sampled.sample.stats.items()},
        "diagnostics": {},
        "decisions": {"p_best": (("checkpoint", "row", "arm"), summary.p_best)},
        "observed_data": {"reward": ("step", log["reward"].values)},
        # Not `arm`, which is the dimension of the arms in other groups.
        "constant_data": {"x": log["x"].variable, "chosen": log["arm"].variable},
    }


def _diagnostics(
    request: Request, target: Target, sampled: _Sampled, summary: _Summary, counts: dict[str, Any]
) -> dict[str, Any]:
    arms = request.log["arm"].values
    pulls = [np.bincount(arms[:count], minlength=target.n_arms) for count in request.checkpoints]
    found: dict[str, Any] = {name: ("checkpoint", count) for name, count in counts.items()}
    found["seconds"] = "checkpoint", sampled.seconds
    found["pulls"] = ("checkpoint", "arm"), pulls
    if "log_weight" in sampled.sample.stats:
        log_weights = np.asarray(sampled.sample.stats["log_weight"])
        sites = [summary.sites[site.name] for site in target.sites]
        latent = np.dstack([each.reshape(*each.shape[:2], -1) for each in sites])
        found["pareto_k"] = "checkpoint", [pareto_k(each) for each in log_weights]
        found["estimated_shift"] = "checkpoint", list(map(estimated_shift, log_weights, latent))
    return found


def _coords(request: Request) -> dict[str, Any]:
    log = request.log
    return {
        "chain": np.arange(request.chains),
        "draw": np.arange(request.draws),
        "checkpoint": request.checkpoints,
        "arm": log["arm_name"].values,
        "feature": log["feature"].values,
        "row": _shown_rows(request),
        "step": log["step"].values[: request.checkpoints[-1]],
    }


def _attrs(
    request: Request, target: Target, sampled: _Sampled, is_unsuited: bool
) -> dict[str, Any]:
    standard = standard_target(target)
    name = type(request.inference).__name__
    return provenance() | {
        "model": describe(request.model),
        "inference": describe(request.inference),
        "path": sampled.method.path(standard),
        "reason": sampled.reason,
        "caveat": f"{name} cannot fit this model: {unsuited(target)}" if is_unsuited else "",
        "try_next": next_to_try(sampled.method, standard),
        "latent_sites": json.dumps([stored_name(site.name) for site in target.sites]),
        "seed": request.seed,
        "compile_seconds": sampled.compile_seconds,
        "model_signature": signature(target),
        "log_rows": request.log.sizes["step"],
        "log_digest": _digest(request.log),
    }


def _digest(log: xr.Dataset) -> str:
    # In float32, so that a fit made with x64 can be the reference for one made without.
    columns = (log[name].values.astype("<f4").tobytes() for name in ("x", "arm", "reward"))
    return hashlib.sha256(b"".join(columns)).hexdigest()
