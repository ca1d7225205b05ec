"""Carry out a study's batches, on every core and process, and check each as it finishes."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from pp_bandits.core.digits import NeedsFloat64, require_extents, require_resolved
from pp_bandits.core.progress import progress_of
from pp_bandits.core.runtime import Device
from pp_bandits.execute import cluster
from pp_bandits.execute.batches import Batches, spans
from pp_bandits.execute.threads import in_parallel
from pp_bandits.io.checkpoints import WHOLE_STUDY, BatchFolder
from pp_bandits.io.runs import Batch, Results
from pp_bandits.run.check import check_rounds, fault
from pp_bandits.run.learner import Prepared
from pp_bandits.run.loop import Loop
from pp_bandits.run.recording import Run
from pp_bandits.run.tracing import FittedRows

Seeds = NDArray[np.uint32]


@dataclass(frozen=True)
class Cell:
    """One policy at one point, with all that was read of the user's objects at that moment."""

    label: str
    loop: Loop
    prepared: Prepared
    env_name: str
    lanes: int
    path: str
    settings: str


class Job(NamedTuple):
    """One cell's runs, for the seeds in positions `start` up to `stop`."""

    cell: int
    start: int
    stop: int


class _Finished(NamedTuple):
    number: int
    run: Run
    batch: Batch
    fitted: list[FittedRows]


@dataclass(frozen=True)
class Jobs:
    """Fills in whatever `results` lacks, and keeps each new batch in any folder."""

    cells: list[Cell]
    programs: list[Batches[Run, list[FittedRows]]]
    seeds: Seeds
    results: Results
    folder: BatchFolder | None
    completed: Callable[[int, Seeds, Run], Batch]
    """A cell's runs of some seeds, as they are to be kept. It is called on a worker's thread."""

    def plan(self, batch_size: int | None) -> list[Job]:
        # Nodes that differ in cores or memory choose other widths, and must share one list of jobs.
        sizes = cluster.least_of_all([batch_size or each.lanes for each in self.programs])
        jobs = [
            Job(cell, start, stop)
            for cell, size in enumerate(sizes)
            for start, stop in spans(~self.results.done[cell], size)
        ]
        # Interleaved, so that threads compile different policies at the same time.
        return sorted(jobs, key=lambda job: job.start)

    def carry_out(self, jobs: list[Job], progress: bool) -> None:
        """Raises NeedsFloat64 in every process if any meets a need for it."""
        to_share = self._run_share(jobs, progress)
        for number, batch in cluster.exchange(to_share).items():
            self.results.add(jobs[number].cell, jobs[number].start, batch)
        if self.folder:
            self.folder.remove()
        # Other processes learn of that need from the batches that are missing.
        if not self.results.done.all():
            if self.folder:
                self.folder.remove(WHOLE_STUDY)
            cluster.agree("to start again")
            raise NeedsFloat64

    def _run_share(self, jobs: list[Job], progress: bool) -> dict[int, Batch]:
        """Run this process's jobs, and return any batches that other processes will need."""
        to_share = {}
        done = self.results.done
        with (
            progress_of(done.size, int(done.sum()), progress) as advance,
            contextlib.suppress(NeedsFloat64),
        ):
            for number, batch in self._checked_batches(jobs):
                job = jobs[number]
                if self.folder:
                    self.folder.write(job.cell, job.start, batch)
                self.results.add(job.cell, job.start, batch)
                if jax.process_count() > 1:
                    to_share[number] = batch
                advance(job.stop - job.start)
        return to_share

    def _checked_batches(self, jobs: list[Job]) -> Iterator[tuple[int, Batch]]:
        numbers = range(jax.process_index(), len(jobs), jax.process_count())
        work = [functools.partial(self._run, number, jobs[number]) for number in numbers]
        audited = set()
        for finished in in_parallel(work):
            job = jobs[finished.number]
            self._check(job, finished.run)
            if job.cell not in audited:
                self.cells[job.cell].prepared.audit_after(finished.fitted)
                audited.add(job.cell)
            yield finished.number, finished.batch

    def _run(self, number: int, job: Job, device: Device) -> _Finished:
        seeds = self.seeds[job.start : job.stop]
        run, fitted = self.programs[job.cell](seeds, device)
        return _Finished(number, run, self.completed(job.cell, seeds, run), fitted)

    def _check(self, job: Job, run: Run) -> None:
        cell = self.cells[job.cell]
        require_extents(run.extents, cell.loop.steps)
        require_resolved(run.records["health"])
        earliest = int(run.first_fault.argmin())
        step = int(run.first_fault[earliest])
        if step < cell.loop.steps:
            check_rounds(cell.loop, cell.env_name)
            raise fault(repr(cell.label), cell.loop, self.seeds[job.start + earliest], step)
