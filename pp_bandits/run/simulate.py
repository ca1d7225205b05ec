"""Run policies against an environment, for many seeds."""

import functools
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import xarray as xr
from numpy.typing import NDArray
from tqdm.auto import tqdm

from pp_bandits.core import validate
from pp_bandits.core.contracts import Environment, Policy
from pp_bandits.core.settings import describe, precision
from pp_bandits.execute import batches
from pp_bandits.execute.cluster import Cluster
from pp_bandits.execute.resume import Batch, BatchFolder
from pp_bandits.io.files import PathLike
from pp_bandits.run.check import check_pair, fault, warn_of_health
from pp_bandits.run.loop import Loop
from pp_bandits.run.results import Results

FIELDS_A_POLICY = 7


def simulate(
    env: Environment,
    policies: Mapping[str, Policy],
    *,
    steps: int,
    seeds: int | Iterable[int],
    record_every: int = 1,
    propensity_draws: int = 0,
    batch_size: int | None = None,
    checkpoint: PathLike | None = None,
    progress: bool = False,
) -> xr.Dataset:
    """Run every policy on the same rounds, once for each seed.

    Args:
        seeds: a count, for seeds 0, 1, ..., or the seeds themselves.
        record_every: keep every n-th step, and the last.
        propensity_draws: for a policy that states no probabilities, as Thompson does not, find
            `prob` from this many repeats of each choice. With 0 it is NaN.
        batch_size: the seeds in one unit of work. It does not change the runs.
        checkpoint: a folder for finished batches. The same call then resumes from it.

    Returns:
        Over (policy, seed, step): `arm`, `reward` and `prob` at that step, and the running totals
        `regret` (expected), `realised_regret`, `total_reward` and `best_pulls`. Over (seed, step):
        `x` and `best_arm`. Over (policy, seed): each count of trouble, such as `failed_fits`.
    """
    steps = validate.whole("steps", steps, high=2**30)
    record_every = min(validate.whole("record_every", record_every), steps)
    propensity_draws = validate.whole("propensity_draws", propensity_draws, low=0, high=10**6)
    if batch_size is not None:
        validate.whole("batch_size", batch_size)
    seed_list = validate.seed_list(seeds)
    loops = {}
    for name, policy in validate.named_policies(policies).items():
        check_pair(policy, env, steps)
        loops[name] = Loop(env, policy, steps, record_every, propensity_draws)
    programs = _programs(list(loops.values()), len(seed_list), batch_size)
    knobs = [loop.policy._knobs() for loop in loops.values()]

    results = Results(loops, seed_list)
    done = np.zeros((len(loops), len(seed_list)), bool)
    cluster = Cluster() if jax.process_count() > 1 else None
    settings = _settings(loops, seed_list) if cluster or checkpoint is not None else {}
    folder = None if checkpoint is None else BatchFolder(checkpoint, settings)
    if folder:
        for index, start, stop in folder.finished():
            results.add(index, start, folder.read(index, start, stop))
            done[index, start:stop] = True

    sizes = [batch_size or program.lanes for program in programs]
    jobs = [
        (index, *span) for index, size in enumerate(sizes) for span in _spans(~done[index], size)
    ]
    # Interleaved, so that threads compile different policies at the same time.
    jobs.sort(key=lambda job: job[1])
    if cluster:
        cluster.agree(repr((settings, jobs)))

    def run(number: int, device: Any) -> tuple[int, Batch]:
        index, start, stop = jobs[number]
        batch = programs[index](seed_list[start:stop], knobs[index], device)
        first_faults = batch.pop("fault")
        at = first_faults.argmin()
        if first_faults[at] < steps:
            raise fault(repr(list(loops)[index]), env, seed_list[start + at], first_faults[at])
        if folder:
            folder.write(index, start, batch)
        return number, batch

    def finished() -> Iterator[tuple[int, Batch]]:
        mine = range(jax.process_index(), len(jobs), jax.process_count())
        for number, batch in batches.in_parallel([functools.partial(run, n) for n in mine]):
            if cluster:
                cluster.publish(number, batch)
            yield number, batch
        if cluster:
            yield from cluster.collect(len(jobs))

    with tqdm(
        total=done.size, initial=done.sum(), unit="run", disable=not progress, leave=False
    ) as bar:
        for number, batch in finished():
            index, start, stop = jobs[number]
            results.add(index, start, batch)
            bar.update(stop - start)
    for index, name in enumerate(loops):
        warn_of_health(name, {kind: n[index] for kind, n in results.arrays["health"].items()})
    return results.dataset()


def _programs(loops: list[Loop], n_seeds: int, batch_size: int | None) -> list[batches.Program]:
    """Trace each loop, having refused a request that cannot fit in memory."""
    first, workers = loops[0], batches.local_workers()
    n_records = -(-first.steps // first.record_every)
    bytes_a_field = n_records * np.dtype(precision()).itemsize
    shared_fields = first.env.n_features + 2
    kept = n_seeds * bytes_a_field * (FIELDS_A_POLICY * len(loops) + shared_fields)
    free = batches.free_bytes()
    if kept > 0.8 * free:
        enough = -(-first.record_every * kept * 2 // free)
        advice = (
            f"record_every={enough:,}, or fewer seeds" if enough < first.steps else "fewer seeds"
        )
        raise ValueError(
            f"the results would need {kept / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB is free; "
            f"use {advice}"
        )
    programs = []
    for loop in loops:
        a_run = batches.state_bytes(loop) + bytes_a_field * (FIELDS_A_POLICY + shared_fields)
        a_worker = -(-n_seeds // (len(workers) * jax.process_count()))
        lanes = batches.choose_lanes(loop, a_worker, a_run, batch_size)
        at_once = min(workers.count(workers[0]), -(-n_seeds // lanes) * len(loops))
        working = batches.WORKING_COPIES * a_run * lanes * at_once
        if working > batches.free_bytes(workers[0]):
            raise ValueError(
                f"runs of {loop.steps:,} steps would need {working / 1e9:,.1f} GB of working "
                "memory, which is not free; use fewer steps, or a larger record_every"
            )
        programs.append(batches.program_for(loop, lanes, tuple(dict.fromkeys(workers))))
    return programs


def _spans(wanted: NDArray[np.bool_], size: int) -> Iterator[tuple[int, int]]:
    """Cut each stretch of true entries into pieces of at most `size`."""
    edges = np.flatnonzero(np.diff(wanted, prepend=False, append=False)).tolist()
    for first, end in zip(edges[::2], edges[1::2], strict=True):
        yield from ((start, min(start + size, end)) for start in range(first, end, size))


def _settings(loops: dict[str, Loop], seeds: Any) -> dict[str, Any]:
    """All that decides the runs. The traced code is included, to catch an edited model."""
    first = next(iter(loops.values()))
    code = (jax.jit(loop.__call__).lower(seeds[0]).as_text() for loop in loops.values())
    return {
        "environment": describe(first.env),
        "policies": [f"{name}: {describe(loop.policy)}" for name, loop in loops.items()],
        "steps": first.steps,
        "seeds": describe(seeds),
        "record_every": first.record_every,
        "propensity_draws": first.propensity_draws,
        "dtype": precision(),
        "the traced code": hashlib.sha256("".join(code).encode()).hexdigest(),
    }
