"""Run every policy at every point of a grid, in batches of seeds, on every core and process."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from pp_bandits.core import validate
from pp_bandits.core.contracts import Environment, Policy
from pp_bandits.core.describe import describe
from pp_bandits.core.digits import NeedsFloat64, precisely, require_digits, require_resolved
from pp_bandits.core.health import warn_of_health
from pp_bandits.core.progress import progress_of
from pp_bandits.core.records import Problem
from pp_bandits.core.runtime import on_cpu, precision, provenance
from pp_bandits.core.trees import Packed, numbers_digest
from pp_bandits.execute import batches, cluster
from pp_bandits.execute.compiled import call
from pp_bandits.execute.resources import free_bytes, local_workers
from pp_bandits.execute.threads import in_parallel
from pp_bandits.inference.posteriors import DRAWS_FOR_CHANCES
from pp_bandits.internals.compiling import digest_of
from pp_bandits.io.checkpoints import WHOLE_STUDY, BatchFolder
from pp_bandits.io.files import PathLike
from pp_bandits.io.logs import checked_log
from pp_bandits.io.runs import Batch, Layout, Results, check_names
from pp_bandits.io.terms import Terms
from pp_bandits.run.check import check_rounds, fault
from pp_bandits.run.learner import Prepared, Streams, prepare
from pp_bandits.run.loop import Loop, prepare_environment

FIELDS_A_POLICY = 7


@dataclass(frozen=True)
class _Cell:
    """One policy at one point, with all that was read of the user's objects at that moment."""

    label: str
    loop: Loop
    prepared: Prepared
    env_name: str
    lanes: int
    path: str
    settings: str


class Study:
    """Its `run` is given a function that adds each point of the grid in order."""

    stops: Any = None

    def __init__(
        self,
        grid: dict[str, list[Any]],
        steps: int,
        seeds: int | Iterable[int],
        record_every: int,
        propensity_draws: int,
        batch_size: int | None,
        delay: int,
        history: xr.Dataset | None,
    ) -> None:
        self.delay = validate.whole("delay", delay, low=0)
        self.history = None if history is None else checked_log(history)
        self.attrs: dict[str, Any] = {"delay": self.delay} if self.delay else {}
        self.grid, self.steps = grid, validate.whole("steps", steps, high=2**30)
        self.record_every = min(validate.whole("record_every", record_every), self.steps)
        self.draws = validate.whole("propensity_draws", propensity_draws, low=0, high=10**6)
        self.batch_size = None if batch_size is None else validate.whole("batch_size", batch_size)
        self.seeds = validate.seed_list(seeds)
        self.cells: list[_Cell] = []
        self.environments: list[str] = []
        self.encodings: set[str] = set()
        self.policies: list[str] = []
        self.names: dict[str, list[str]] = {"arm_names": [], "feature_names": []}

    def add(self, env: Environment, policies: Mapping[str, Policy], where: str = "") -> None:
        policies = validate.named_policies(policies)
        self.policies = self.policies or list(policies)
        if set(policies) != set(self.policies):
            raise ValueError(f"every point needs the policies {validate.listing(self.policies)}")
        data, problem = prepare_environment(env, self.steps)
        of_arms, masked = problem.n_arm_features, data.round.available is not None
        self.attrs |= {k: int(n) for k, n in (("n_arm_features", of_arms), ("masked", masked)) if n}
        names = {
            "arm_names": validate.names("", env.arm_names, problem.n_arms, ""),
            "feature_names": validate.row_names("", env.feature_names, env.n_features, of_arms),
        }
        problem = replace(problem, draws=min(self.draws, DRAWS_FOR_CHANCES))
        encoding, history = getattr(env, "_encoding", None), None
        self.encodings.add(str(encoding) if encoding and encoding.columns else "")
        if self.history is not None and self.history.sizes["step"]:
            history = Terms(**names, encoding=encoding).columns(self.history, "history")
            require_digits(history["x"], history["reward"])
            self.attrs["history_rows"] = len(history["arm"])
            problem = replace(problem, capacity=self.steps + len(history["arm"]))
        for kind, own in names.items():
            fewer, self.names[kind] = sorted((own, self.names[kind]), key=len)
            if fewer != self.names[kind][: len(fewer)]:
                raise ValueError(f"{kind} may grow from point to point, but not change")
        self.environments.append(describe(env))
        for name in self.policies:
            options = {"masked": masked, "late": self.delay > 0, "history": history}
            prepared = self._prepare(policies[name], problem, **options)
            shape = self.steps, self.record_every, self.draws, self.delay
            loop = Loop(data, prepared.learner, *shape, stops=self.stops)
            prepared.audit_before(self.steps)
            about = policies[name].lanes(problem), policies[name].path(problem)
            label, settings = f"{name}{where}", describe(policies[name])
            self.cells.append(_Cell(label, loop, prepared, type(env).__name__, *about, settings))

    def _prepare(self, policy: Policy, problem: Problem, **options: Any) -> Prepared:
        return prepare(policy, problem, **options)

    def _completed(self, cell: int, seeds: Any, batch: Batch) -> Batch:
        """A batch as it is to be kept. This runs on the worker's thread."""
        return batch

    def run(
        self, add_points: Callable[[], None], checkpoint: PathLike | None, progress: bool
    ) -> xr.Dataset:
        def attempt() -> xr.Dataset:
            self.cells, self.environments = [], []
            add_points()
            return self._run(checkpoint, progress)

        return precisely(attempt)

    def _run(self, checkpoint: PathLike | None, progress: bool) -> xr.Dataset:
        if any(cell.loop.learner.policy.is_trial for cell in self.cells):
            self.cells = [replace(c, loop=replace(c.loop, as_trial=True)) for c in self.cells]
        programs, results = self._programs(), Results(self._layout())
        check_names(self.grid, [program.results for program in programs])
        is_shared = jax.process_count() > 1
        settings = self._settings() if is_shared or checkpoint is not None else {}
        folder = None
        if checkpoint is not None:
            folder = BatchFolder.for_study(checkpoint, settings, results.layout)
            for stored in folder.batches():
                results.add(*stored)

        # Nodes that differ in cores or memory choose other widths, and must share one list of jobs.
        sizes = cluster.least_of_all([self.batch_size or each.lanes for each in programs])
        jobs = []
        for cell, size in enumerate(sizes):
            jobs += [(cell, *span) for span in batches.spans(~results.done[cell], size)]
        # Interleaved, so that threads compile different policies at the same time.
        jobs.sort(key=lambda job: job[1])
        cluster.agree(repr((settings, jobs)))

        total, done, mine = results.done.size, results.done.sum(), dict[int, Batch]()
        # Other processes learn of a need for float64 from the batches that are missing.
        with progress_of(total, int(done), progress) as advance, contextlib.suppress(NeedsFloat64):
            for number, batch in self._finished(programs, jobs):
                cell, start, stop = jobs[number]
                if folder:
                    folder.write(cell, start, batch)
                results.add(cell, start, batch)
                mine |= {number: batch} if is_shared else {}
                advance(stop - start)
        for number, batch in cluster.exchange(mine).items():
            results.add(*jobs[number][:2], batch)
        if folder:
            folder.remove()
        if not results.done.all():
            if folder:
                folder.remove(WHOLE_STUDY)
            cluster.agree("to start again")
            raise NeedsFloat64
        for index, each in enumerate(self.cells):
            counts = {kind: n[index] for kind, n in results.arrays["health"].items()}
            warn_of_health(each.label, counts)
        return results.dataset()

    def _finished(
        self, programs: list[batches.Batches], jobs: list[tuple[int, int, int]]
    ) -> Iterator[tuple[int, Batch]]:
        def job(number: int, device: Any) -> tuple[int, Batch, Any]:
            cell, start, stop = jobs[number]
            batch, fitted = programs[cell](self.seeds[start:stop], device)
            return number, self._completed(cell, self.seeds[start:stop], batch), fitted

        audited = set()
        mine = range(jax.process_index(), len(jobs), jax.process_count())
        for number, batch, fitted in in_parallel([functools.partial(job, n) for n in mine]):
            index, start, _ = jobs[number]
            cell, first_faults = self.cells[index], batch.pop("fault")
            extents: Any = batch.pop("extents")
            if precision() == "float32" and extents.outgrow_float32(self.steps):
                raise NeedsFloat64
            require_resolved(batch["health"])
            if first_faults[at := first_faults.argmin()] < self.steps:
                check_rounds(cell.loop, cell.env_name)
                raise fault(repr(cell.label), cell.loop, self.seeds[start + at], first_faults[at])
            if index not in audited:
                cell.prepared.audit_after(fitted)
                audited.add(index)
            yield number, batch

    def _programs(self) -> list[batches.Batches]:
        """Trace each loop, having refused a request that cannot fit in memory."""
        n_seeds, workers = len(self.seeds), local_workers()
        bytes_a_field = -(-self.steps // self.record_every) * np.dtype(precision()).itemsize
        infos = (jax.tree.leaves(cell.loop.env.round.info) for cell in self.cells)
        shared_fields = len(self.names["feature_names"]) + 2
        shared_fields += max(sum(each.size for each in info) for info in infos)
        fields = FIELDS_A_POLICY * len(self.cells) + shared_fields * len(self.environments)
        kept, free = n_seeds * bytes_a_field * fields, free_bytes()
        if kept > 0.8 * free:
            enough = -(-self.record_every * kept * 2 // free)
            spacing = f"record_every={enough:,}, or " if enough < self.steps else ""
            raise ValueError(
                f"the results would need {kept / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB is free; "
                f"use {spacing}fewer seeds"
            )
        programs, room = [], free_bytes(workers[0])
        a_worker = -(-n_seeds // (len(workers) * jax.process_count()))
        for cell in self.cells:
            state = batches.size_in_bytes(_states.eval_shape(cell.loop))
            a_run = state + bytes_a_field * (FIELDS_A_POLICY + shared_fields)
            lanes = batches.choose_lanes(cell.lanes, a_worker, a_run, self.batch_size)
            at_once = min(workers.count(workers[0]), -(-n_seeds // lanes) * len(self.cells))
            if (working := batches.WORKING_COPIES * a_run * lanes * at_once) > room:
                raise ValueError(
                    f"runs of {self.steps:,} steps would need {working / 1e9:,.1f} GB of working "
                    "memory, which is not free; use fewer steps, or a larger record_every"
                )
            programs.append(batches.Batches(cell.loop, lanes, workers))
        return programs

    def _layout(self) -> Layout:
        return Layout(
            grid=self.grid,
            policies=self.policies,
            seeds=self.seeds,
            steps=self.steps,
            record_every=self.record_every,
            arm_names=self.names["arm_names"],
            feature_names=self.names["feature_names"],
            environments=self.environments,
            paths=[cell.path for cell in self.cells],
            settings=[cell.settings for cell in self.cells],
            attrs=self.attrs | provenance(),
            encoding=min(self.encodings) if len(self.encodings) == 1 else "",
        )

    def _settings(self) -> dict[str, Any]:
        """All that decides the runs. The descriptions only make for a clearer refusal."""
        code = (digest_of(call.trace(Packed.of(cell.loop), self.seeds[:1])) for cell in self.cells)
        return {
            "grid": repr(self.grid),
            "environment": "; ".join(dict.fromkeys(self.environments)),
            "policies": [f"{cell.label}: {cell.settings}" for cell in self.cells],
            "steps": self.steps,
            "seeds": describe(self.seeds),
            "record_every": self.record_every,
            "propensity_draws": self.draws,
            "delay": self.delay,
            "dtype": precision(),
            # They round differently, so their runs would not be one study's.
            "the kind of device, CPU or GPU,": "CPU" if on_cpu() else "GPU",
            "the traced code": hashlib.sha256("".join(code).encode()).hexdigest(),
            "a number that the code reads": numbers_digest([cell.loop for cell in self.cells]),
        }


@jax.jit
def _states(loop: Loop) -> Any:
    """All that a run carries."""
    keys, problem = Streams.of(0), loop.learner.problem
    pending = jnp.zeros((min(loop.delay, loop.steps), problem.n_features + 3))
    policy = loop.learner.policy
    state = policy.init(keys.policy_init)
    seen = [policy.inspect(state, keys.refits) for _ in loop.stops] if policy.inspect else []
    return loop.env.init(keys.env_init), state, pending, seen
