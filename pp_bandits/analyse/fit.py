"""Fit a model to a log, at checkpoints."""

import hashlib
import time
import warnings
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array, lax

from pp_bandits.analyse.pareto import pareto_k
from pp_bandits.core import validate
from pp_bandits.core.contracts import Model, Observation
from pp_bandits.core.errors import HealthWarning, explained
from pp_bandits.core.settings import active_device, describe, provenance, remembered
from pp_bandits.execute.batches import compile_options, free_bytes
from pp_bandits.inference.base import Inference
from pp_bandits.io.logs import bucket, checked_log, no_rows, padded_rows, row_at
from pp_bandits.kernels.random import fork, seed_key
from pp_bandits.kernels.select import is_best
from pp_bandits.kernels.sums import Sum
from pp_bandits.model.target import Target, target_for

DECISION_ROWS = 1000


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
    n_rows = log.sizes["step"]
    checkpoints = checked_checkpoints(at, n_rows)
    target = target_for(model, log.sizes["arm_name"], log.sizes["feature"])
    rewards = log["reward"].values
    validate.supported(
        rewards, np.array(target.accepts(np.resize(rewards, bucket(n_rows))))[:n_rows]
    )
    method = inference.specialise(target)
    if 8 * chains * draws * target.size * (len(checkpoints) + 2) > free_bytes():
        raise ValueError("these draws would not fit in memory; use fewer draws or checkpoints")
    if reason := method.unsuitable(target):
        warnings.warn(reason, HealthWarning, stacklevel=2)

    sample, decide, compile_seconds = _compiled(
        target, method, bucket(n_rows), chains, draws, active_device()
    )
    rows = jax.device_put(padded_rows(log, bucket(n_rows)))
    shown = np.linspace(0, n_rows - 1, min(n_rows, DECISION_ROWS)).astype(int)
    contexts = np.resize(np.asarray(rows.x)[shown], (DECISION_ROWS, target.n_features))
    found, seconds = [], []
    for count in checkpoints:
        started = time.perf_counter()
        result, sites = jax.block_until_ready(sample(rows, np.int32(count), np.uint32(seed)))
        seconds.append(time.perf_counter() - started)
        p_best = np.asarray(decide(result.theta, contexts))[: len(shown)]
        found.append((sites, result.stats, result.health, p_best))
    sites, stats, health, p_best = jax.tree.map(lambda *each: np.stack(each), *found)
    _warn(method.path(target), checkpoints, health)

    arms = log["arm"].values
    diagnostics: dict[str, Any] = {name: ("checkpoint", n) for name, n in health.items()}
    diagnostics["seconds"] = "checkpoint", seconds
    pulls = [np.bincount(arms[:count], minlength=target.n_arms) for count in checkpoints]
    diagnostics["pulls"] = ("checkpoint", "arm"), pulls
    if "log_weight" in stats:
        diagnostics["pareto_k"] = "checkpoint", [pareto_k(each) for each in stats["log_weight"]]

    def by_draw(values: Any, dims: tuple[str, ...] = ()) -> Any:
        return ("chain", "draw", "checkpoint", *dims), np.moveaxis(values, 0, 2)

    groups = {
        "posterior": {site.name: by_draw(sites[site.name], site.dims) for site in target.sites},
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
        "caveat": reason or "",
        "seed": seed,
        "compile_seconds": compile_seconds,
        "model_signature": target.signature,
        "log_rows": n_rows,
        "log_digest": _digest(log),
    }
    return tree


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


@remembered
def _compiled(
    target: Target, method: Inference, length: int, chains: int, draws: int, device: Any
) -> tuple[Any, Any, float]:
    def sample(data: Observation, count: Array, seed: Array) -> Any:
        key = fork(seed_key(seed), count)

        def note(index: Array, state: Any) -> Any:
            return method.update(target, state, row_at(data, index))

        with explained(type(method).__name__):
            state = lax.fori_loop(0, count, note, method.init(target, fork(key, 0)))
            rows = target.rows_from(data.x, data.arm, data.reward, count)
            result = method.sample(target, state, rows, fork(key, 1), chains=chains, draws=draws)
            return result, jax.vmap(jax.vmap(target.constrain))(result.theta)

    def decide(theta: Array, contexts: Array) -> Array:
        distinct = contexts if target.n_features else contexts[:1]

        # A draw at a time, so that what a model makes of its parameters serves every context.
        def count(wins: Sum, point: Array) -> tuple[Sum, None]:
            best = jax.vmap(lambda x: is_best(target.values(point, x)))(distinct)
            return wins.add(best / best.sum(1, keepdims=True)), None

        none = Sum.zeros((len(distinct), target.n_arms))
        wins = lax.scan(count, none, theta.reshape(-1, target.size))[0]
        return jnp.broadcast_to(wins.value / (chains * draws), (len(contexts), target.n_arms))

    started = time.perf_counter()
    data = no_rows(target.n_features, length)
    sampler = jax.jit(sample).lower(data, np.int32(0), np.uint32(0)).compile(compile_options())
    seconds = time.perf_counter() - started
    return sampler, jax.jit(decide, compiler_options=compile_options()), seconds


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


def _warn(path: str, checkpoints: list[int], health: dict[str, Any]) -> None:
    troubles = [
        f"{count} {kind.replace('_', ' ')} at {checkpoint:,} rows"
        for kind, counts in health.items()
        for checkpoint, count in zip(checkpoints, counts, strict=True)
        if count
    ]
    if troubles:
        warnings.warn(f"{path}: {'; '.join(troubles)}", HealthWarning, stacklevel=3)
