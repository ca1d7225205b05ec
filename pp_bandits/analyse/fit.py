"""Fit a model to a log, at checkpoints."""

import functools
import hashlib
import time
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array, lax

from pp_bandits.analyse.pareto import pareto_k
from pp_bandits.core import health, validate
from pp_bandits.core.conformance import has_shape
from pp_bandits.core.contracts import Model
from pp_bandits.core.describe import describe
from pp_bandits.core.errors import HealthWarning, explained
from pp_bandits.core.programs import run_now, traced
from pp_bandits.core.records import Observation, padded_rows, row_at
from pp_bandits.core.runtime import precision, provenance
from pp_bandits.core.settings import is_data, pytree, snapshot
from pp_bandits.execute.compiled import executable
from pp_bandits.execute.resources import free_bytes
from pp_bandits.execute.threads import interruptibly
from pp_bandits.inference.base import Inference, Sample, checked_start
from pp_bandits.io.logs import bucket, checked_log
from pp_bandits.kernels.random import fork, seed_key
from pp_bandits.kernels.select import is_best
from pp_bandits.kernels.sums import Sum
from pp_bandits.model.audit import audit
from pp_bandits.model.conflict import can_conflict, conflicts
from pp_bandits.model.reading import target_for
from pp_bandits.model.sites import stored_name
from pp_bandits.model.target import Target, signature

DECISION_ROWS = 1000
FEWEST_FLOATS_IN_AN_SD = 16


def fit(
    model: Model,
    inference: Inference,
    log: xr.Dataset,
    *,
    at: Iterable[int] | None = None,
    chains: int = 4,
    draws: int = 1000,
    seed: int = 0,
) -> xr.DataTree:
    """The posterior given the first n rows of the log, for each n in `at`; by default all rows.

    Returns:
        An ArviZ DataTree. `posterior` and `sample_stats` are (chain, draw, checkpoint, ...).
        `diagnostics` has `pulls`, `seconds`, counts of trouble and, for Laplace, `pareto_k`.
        `decisions` has `p_best`, each arm's chance of being best, at up to 1,000 rows of the log.
    """
    validate.instance("inference", inference, Inference)
    chains, draws = validate.whole("chains", chains), validate.whole("draws", draws, low=25)
    validate.whole("seed", seed, low=0, high=2**32 - 1)
    log = checked_log(log)
    checkpoints = checked_checkpoints(at, log.sizes["step"])
    request = model, inference, log, checkpoints, chains, draws, seed
    found = _run(*request)
    if found.needs_float64:
        with jax.enable_x64(True):
            found = _run(*request)
    tree = found.tree
    if tree.attrs["caveat"]:
        warnings.warn(tree.attrs["caveat"], HealthWarning, stacklevel=2)
    _warn(tree.attrs["path"], checkpoints, found.health)
    return tree


class _Found(NamedTuple):
    tree: xr.DataTree
    health: dict[str, Any]
    needs_float64: bool


def _run(
    model: Model,
    inference: Inference,
    log: xr.Dataset,
    checkpoints: list[int],
    chains: int,
    draws: int,
    seed: int,
) -> _Found:
    n_rows = log.sizes["step"]
    target = target_for(model, log.sizes["arm_name"], log.sizes["feature"])
    method = inference.specialise(target)
    if 8 * chains * draws * target.size * (len(checkpoints) + 2) > free_bytes():
        raise ValueError("these draws would not fit in memory; use fewer draws or checkpoints")
    rows = padded_rows(log, bucket(n_rows))
    validate.supported(log["reward"].values, _accepted(target, rows.reward)[:n_rows])
    used = [column[: checkpoints[-1]] for column in (rows.x, rows.arm, rows.reward)]
    audit(target, used)

    shown = np.linspace(0, n_rows - 1, min(n_rows, DECISION_ROWS)).astype(int)
    contexts = np.resize(
        rows.x[shown] if n_rows else target.density.probe[1], (DECISION_ROWS, target.n_features)
    )
    sampler: Any = _Sampler(method, target, chains, draws)
    arguments = rows, np.int32(0), np.uint32(seed)
    started = time.perf_counter()
    sampler = snapshot(sampler) if is_data(sampler) else traced(sampler, *arguments)
    sample = executable(sampler, *arguments)
    interruptibly(sample.compile)
    compile_seconds = time.perf_counter() - started
    thetas = np.zeros((chains * draws, target.size), precision())
    summarise = executable(_Summary(target), thetas, contexts)

    def at_checkpoint(count: int) -> tuple[Any, ...]:
        started = time.perf_counter()
        result = sample(rows, np.int32(count), np.uint32(seed))
        seconds = time.perf_counter() - started
        sites, p_best, counts = summarise(result.theta.reshape(thetas.shape), contexts)
        return (
            result.theta,
            sites,
            result.stats,
            result.health | counts,
            p_best[: len(shown)],
            seconds,
        )

    found = [interruptibly(functools.partial(at_checkpoint, count)) for count in checkpoints]
    theta, sites, stats, counts, p_best, seconds = jax.tree.map(lambda *a: np.stack(a), *found)
    audit(target, used, fitted=theta)

    diagnostics: dict[str, Any] = {name: ("checkpoint", n) for name, n in counts.items()}
    diagnostics["seconds"] = "checkpoint", seconds
    pulls = [np.bincount(rows.arm[:count], minlength=target.n_arms) for count in checkpoints]
    diagnostics["pulls"] = ("checkpoint", "arm"), pulls
    if "log_weight" in stats:
        diagnostics["pareto_k"] = "checkpoint", [pareto_k(each) for each in stats["log_weight"]]

    def by_draw(values: Any, dims: tuple[str, ...] = ()) -> Any:
        return ("chain", "draw", "checkpoint", *dims), np.moveaxis(values, 0, 2)

    posterior = {}
    for site in target.sites:
        values = sites[site.name]
        values = values.reshape(len(checkpoints), chains, draws, *values.shape[2:])
        posterior[stored_name(site.name)] = by_draw(values, (*map(stored_name, site.dims),))
    groups = {
        "posterior": posterior,
        "sample_stats": {name: by_draw(values) for name, values in stats.items()},
        "diagnostics": diagnostics,
        "decisions": {"p_best": (("checkpoint", "row", "arm"), p_best)},
    }
    coords = {"chain": np.arange(chains), "draw": np.arange(draws), "checkpoint": checkpoints}
    coords |= {"arm": log["arm_name"].values, "feature": log["feature"].values, "row": shown}
    tree = xr.DataTree.from_dict(
        {name: _group(group, coords) for name, group in groups.items() if group}
    )
    tree.attrs = provenance() | {
        "model": describe(model),
        "inference": describe(inference),
        "path": method.path(target),
        "caveat": method.unsuitable(target) or "",
        "seed": seed,
        "compile_seconds": compile_seconds,
        "model_signature": signature(target),
        "log_rows": n_rows,
        "log_digest": _digest(log),
    }
    spacing = np.abs(np.spacing(theta.mean((1, 2))))
    coarse = (theta.std((1, 2), np.float64) < FEWEST_FLOATS_IN_AN_SD * spacing).any()
    # A convex fit has nothing but rounding to fail on.
    coarse |= target.structure.convex and np.any(counts.get("failed_fits", 0))
    return _Found(tree, counts, bool(coarse) and precision() == "float32" and is_data(method))


@run_now
def _accepted(target: Target, rewards: Array) -> Array:
    return target.accepts(rewards)


def checked_checkpoints(at: Iterable[int] | None, n_rows: int) -> list[int]:
    wanted = [n_rows] if at is None else list(at) if isinstance(at, Iterable) else [at]
    checkpoints = sorted({validate.whole("a checkpoint", count, low=0) for count in wanted})
    if not checkpoints:
        raise ValueError("at must name a checkpoint, or be None for the whole log")
    if checkpoints[-1] > n_rows:
        raise ValueError(
            f"the checkpoint {checkpoints[-1]:,} is past the end of the log, which has "
            f"{n_rows:,} rows"
        )
    return checkpoints


@pytree("method", "target")
@dataclass(frozen=True)
class _Sampler:
    method: Inference
    target: Target
    chains: int
    draws: int

    def __call__(self, data: Observation, count: Array, seed: Array) -> Sample:
        method, target, key = self.method, self.target, fork(seed_key(seed), count)
        name = type(method).__name__

        def note(index: Array, state: Any) -> Any:
            return method.update(target, state, row_at(data, index))

        with explained(name):
            start = checked_start(method, target, fork(key, 0))
            state = lax.fori_loop(jnp.int32(0), count, note, start)
            rows = target.rows_from(data.x, data.arm, data.reward, count)
            result = method.sample(
                target, state, rows, fork(key, 1), chains=self.chains, draws=self.draws
            )
        has_shape(f"{name}.sample's theta", result.theta, (self.chains, self.draws, target.size))
        return result


@pytree("target")
@dataclass(frozen=True)
class _Summary:
    """From draws: the sites, each arm's chance of being best in each context, and any trouble."""

    target: Target

    def __call__(self, thetas: Array, contexts: Array) -> tuple[Any, Array, dict[str, Array]]:
        target = self.target
        distinct = contexts if target.n_features else contexts[:1]

        # A draw at a time, so that what a model makes of its parameters serves every context.
        def count(wins: Sum, theta: Array) -> tuple[Sum, Array]:
            values = jax.vmap(target.values, (None, 0))(theta, distinct)
            best = jax.vmap(is_best)(values).astype(float)
            spoilt = jnp.isnan(values).any() | jnp.isnan(theta).any()
            return wins.add(best / best.sum(1, keepdims=True)), spoilt

        wins, spoilt = lax.scan(count, Sum.zeros((len(distinct), target.n_arms)), thetas)
        p_best = jnp.broadcast_to(wins.value / len(thetas), (len(contexts), target.n_arms))
        counts = {"nan_values": spoilt.sum(dtype=jnp.int32)}
        if can_conflict(target):
            counts["prior_conflicts"] = conflicts(target, thetas)
        return jax.vmap(target.constrain)(thetas), p_best, counts


def _group(variables: dict[str, Any], coords: dict[str, Any]) -> xr.Dataset:
    group = xr.Dataset(variables)
    labels = {str(dim): coords.get(str(dim), ()) for dim in group.dims}
    return group.assign_coords(
        {
            dim: names if len(names) == group.sizes[dim] else np.arange(group.sizes[dim])
            for dim, names in labels.items()
        }
    )


def _digest(log: xr.Dataset) -> str:
    # In float32, so that a fit made with x64 can be the reference for one made without.
    columns = (log[name].values.astype("<f4").tobytes() for name in ("x", "arm", "reward"))
    return hashlib.sha256(b"".join(columns)).hexdigest()


def _warn(path: str, checkpoints: list[int], counts: dict[str, Any]) -> None:
    troubles = [
        f"{count} {kind.replace('_', ' ')} at {checkpoint:,} rows"
        for kind, each in counts.items()
        for checkpoint, count in zip(checkpoints, each, strict=True)
        if count
    ]
    health.warn(path, troubles, (kind for kind, each in counts.items() if each.any()))
