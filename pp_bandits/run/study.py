"""Run every policy at every point of a grid, in batches of seeds, on every core and process."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import jax
import xarray as xr

from pp_bandits.core import validate
from pp_bandits.core.contracts import Environment, Policy
from pp_bandits.core.describe import describe
from pp_bandits.core.digits import precisely, require_digits
from pp_bandits.core.health import warn_of_health
from pp_bandits.core.records import Columns, Problem
from pp_bandits.core.runtime import on_cpu, precision, provenance, small_work
from pp_bandits.core.trees import Packed, numbers_digest
from pp_bandits.decide.trial import Trial
from pp_bandits.decide.wrapper import layers
from pp_bandits.envs.bounds import lai_robbins
from pp_bandits.execute import cluster
from pp_bandits.execute.batches import Batches
from pp_bandits.execute.compiled import call
from pp_bandits.execute.resources import local_workers
from pp_bandits.inference.posterior import DRAWS_FOR_CHANCES
from pp_bandits.internals.compiling import digest_of
from pp_bandits.internals.programs import afresh
from pp_bandits.io.checkpoints import BatchFolder
from pp_bandits.io.files import PathLike
from pp_bandits.io.logs import checked_log
from pp_bandits.io.runs import Batch, Layout, Results, check_names
from pp_bandits.io.terms import Terms
from pp_bandits.run.jobs import Cell, Jobs, Seeds
from pp_bandits.run.learner import Prepared, prepare
from pp_bandits.run.loop import Loop
from pp_bandits.run.recommending import Scorer, checked_budgets, require_unseen_rows
from pp_bandits.run.recording import Recorder, Run
from pp_bandits.run.sizing import Sizing
from pp_bandits.run.tracing import FittedRows, TracedEnvironment, prepare_environment

SEEDS_FOR_A_GPU = 2048
"""A step's launches cost the same at any width, and a CPU's cores take fewer runs in less time."""
STEPS_FOR_A_GPU = 10_000_000
"""Over all the seeds. A CPU finishes fewer while a GPU is still compiling."""


class Study:
    """Its `run` is given a function that adds each point of the grid in order."""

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
        recommend: int | Iterable[int] | None = None,
    ) -> None:
        self.delay = validate.whole("delay", delay, low=0)
        self.history = None if history is None else checked_log(history)
        self.attrs: dict[str, Any] = {"delay": self.delay} if self.delay else {}
        self.grid = grid
        self.steps = validate.whole("steps", steps, high=2**30)
        self.record_every = min(validate.whole("record_every", record_every), self.steps)
        self.draws = validate.whole("propensity_draws", propensity_draws, low=0, high=10**6)
        self.batch_size = None if batch_size is None else validate.whole("batch_size", batch_size)
        self.seeds = validate.seed_list(seeds)
        self.budgets = checked_budgets(recommend, self.steps)
        self.stops = tuple(sorted({*self.budgets, self.steps}))
        """Numbers of outcomes after which to question any policy that was prepared for it."""
        self.cells: list[Cell] = []
        self.environments: list[str] = []
        self.lai_robbins: list[float | None] = []
        self.encodings: set[str] = set()
        self.policies: list[str] = []
        self.names: dict[str, list[str]] = {"arm_names": [], "feature_names": []}

    @afresh()
    def add(self, env: Environment, policies: Mapping[str, Policy], where: str = "") -> None:
        policies = validate.named_policies(policies)
        self.policies = self.policies or list(policies)
        if set(policies) != set(self.policies):
            raise ValueError(f"every point needs the policies {validate.listing(self.policies)}")
        traced_env, problem = prepare_environment(env, self.steps)
        terms = Terms(
            arm_names=list(problem.arm_names),
            feature_names=validate.row_names(
                "", env.feature_names, env.n_features, problem.n_arm_features
            ),
            encoding=getattr(env, "_encoding", None),
        )
        history = self._history_in(terms)
        n_earlier = 0 if history is None else len(history["arm"])
        problem = replace(
            problem, capacity=self.steps + n_earlier, draws=min(self.draws, DRAWS_FOR_CHANCES)
        )

        self._note_labels(terms)
        self.environments.append(describe(env))
        marks = {
            "n_arm_features": problem.n_arm_features,
            "masked": int(traced_env.round.available is not None),
            "history_rows": n_earlier,
        }
        self.attrs |= {mark: value for mark, value in marks.items() if value}

        lowest_is_best = _lowest_is_best(policies.values())
        self.lai_robbins.append(None if lowest_is_best else lai_robbins(env))
        recorder = Recorder(
            self.steps, self.record_every, scorer=self._scorer(env), lowest_is_best=lowest_is_best
        )
        for name in self.policies:
            policy = policies[name]
            prepared, loop = self._loop(traced_env, policy, problem, history, recorder)
            cell = Cell(
                label=f"{name}{where}",
                loop=loop,
                prepared=prepared,
                env_name=type(env).__name__,
                lanes=policy.lanes(problem),
                path=policy.path(problem),
                settings=describe(policy),
            )
            self.cells.append(cell)

    def _history_in(self, terms: Terms) -> Columns | None:
        if self.history is None or not self.history.sizes["step"]:
            return None
        history = terms.columns(self.history, "history")
        require_digits(history["x"], history["reward"])
        return history

    def _note_labels(self, terms: Terms) -> None:
        """The runs take the longest of the points' lists of names."""
        encoding = terms.encoding
        self.encodings.add(str(encoding) if encoding and encoding.columns else "")
        for kind in self.names:
            fewer, more = sorted((getattr(terms, kind), self.names[kind]), key=len)
            if fewer != more[: len(fewer)]:
                raise ValueError(f"{kind} may grow from point to point, but not change")
            self.names[kind] = more

    def _scorer(self, env: Environment) -> Scorer | None:
        if not self.budgets:
            return None
        require_unseen_rows(min(self.budgets[-1] + self.delay, self.steps), env.max_steps)
        return Scorer(n_budgets=len(self.budgets), max_steps=env.max_steps)

    def _loop(
        self,
        env: TracedEnvironment,
        policy: Policy,
        problem: Problem,
        history: Columns | None,
        recorder: Recorder,
    ) -> tuple[Prepared, Loop]:
        prepared = self._prepare(
            policy,
            problem,
            masked=env.round.available is not None,
            late=self.delay > 0,
            history=history,
            recommends=bool(self.budgets),
        )
        prepared.audit_before(self.steps)
        learner = prepared.learner
        if recorder.lowest_is_best:
            learner = replace(learner, lower_is_better=True)
        if learner.policy.inspect or self.budgets:
            recorder = replace(recorder, stops=self.stops)
        return prepared, Loop(env, learner, recorder, self.draws, self.delay)

    def _prepare(self, policy: Policy, problem: Problem, **options: Any) -> Prepared:
        return prepare(policy, problem, **options)

    def _completed(self, cell: int, seeds: Seeds, finished: Run) -> Batch:
        """A batch as it is to be kept. This runs on the worker's thread."""
        return finished.records

    def run(
        self, add_points: Callable[[], None], checkpoint: PathLike | None, progress: bool
    ) -> xr.Dataset:
        def attempt() -> xr.Dataset:
            self.cells = []
            self.environments = []
            self.lai_robbins = []
            add_points()
            return self._run(checkpoint, progress)

        n_seeds = len(self.seeds)
        fills_a_gpu = n_seeds >= SEEDS_FOR_A_GPU and n_seeds * self.steps >= STEPS_FOR_A_GPU
        with nullcontext() if fills_a_gpu else small_work():
            return precisely(attempt)

    def _run(self, checkpoint: PathLike | None, progress: bool) -> xr.Dataset:
        if any(cell.loop.learner.policy.is_trial for cell in self.cells):
            self.cells = [_as_trial(cell) for cell in self.cells]
        programs = self._programs()
        check_names(self.grid, [program.results.records for program in programs])

        results = Results(self._layout())
        is_compared = jax.process_count() > 1 or checkpoint is not None
        settings = self._settings() if is_compared else {}
        folder = None
        if checkpoint is not None:
            folder = BatchFolder.for_study(checkpoint, settings, results.layout)
            for stored in folder.batches():
                results.add(*stored)

        jobs = Jobs(self.cells, programs, self.seeds, results, folder, self._completed)
        plan = jobs.plan(self.batch_size)
        cluster.agree(repr((settings, plan)))
        jobs.carry_out(plan, progress)

        for index, cell in enumerate(self.cells):
            warn_of_health(cell.label, results.health_of(index))
        return results.dataset()

    def _programs(self) -> list[Batches[Run, list[FittedRows]]]:
        """Trace each loop, having refused a request that cannot fit in memory."""
        sizing = Sizing(
            loops=[cell.loop for cell in self.cells],
            n_points=len(self.environments),
            n_seeds=len(self.seeds),
            n_features=len(self.names["feature_names"]),
            batch_size=self.batch_size,
            workers=local_workers(),
        )
        sizing.require_room_for_results()
        return [
            Batches(cell.loop, sizing.lanes(cell.loop, cell.lanes), sizing.workers)
            for cell in self.cells
        ]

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
            budgets=self.budgets,
            lai_robbins=self.lai_robbins,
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
            "recommend": self.budgets,
            "dtype": precision(),
            # They round differently, so their runs would not be one study's.
            "the kind of device, CPU or GPU,": "CPU" if on_cpu() else "GPU",
            "the traced code": hashlib.sha256("".join(code).encode()).hexdigest(),
            "a number that the code reads": numbers_digest([cell.loop for cell in self.cells]),
        }


def _lowest_is_best(policies: Iterable[Policy]) -> bool:
    """Beside trials that all seek the lowest mean, every policy is judged by it."""
    directions = []
    for policy in policies:
        validate.instance("a policy", policy, Policy)
        if policy.lower_is_better or any(isinstance(each, Trial) for each in layers(policy)):
            directions.append(policy.lower_is_better)
    return bool(directions) and all(directions)


def _as_trial(cell: Cell) -> Cell:
    """Beside a trial, every policy records what a trial does, so that they can be compared."""
    recorder = replace(cell.loop.recorder, as_trial=True)
    return replace(cell, loop=replace(cell.loop, recorder=recorder))
