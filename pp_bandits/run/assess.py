"""Simulate, and judge the posterior that each run acted on."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array
from numpy.typing import NDArray

from pp_bandits.analyse.fit import as_checkpoints
from pp_bandits.analyse.judging import ERRORS, Case, Judge, Seen
from pp_bandits.analyse.sampling import SampleShape
from pp_bandits.core import validate
from pp_bandits.core.contracts import Environment, Policy, State
from pp_bandits.core.describe import describe
from pp_bandits.core.records import COLUMNS, Columns, Observation, Problem, row_at
from pp_bandits.core.runtime import on_cpu
from pp_bandits.decide.bayes import Bayes, bayes_states
from pp_bandits.decide.wrapper import bayes_within
from pp_bandits.inference.base import Inference
from pp_bandits.inference.nuts import NUTS
from pp_bandits.io.files import PathLike
from pp_bandits.io.runs import Batch, Layout
from pp_bandits.run.jobs import Seeds
from pp_bandits.run.learner import Prepared, prepare
from pp_bandits.run.recording import Run
from pp_bandits.run.study import Study

SEEDS_A_BATCH = 16
SEEDS_A_GPU_BATCH = 256
"""References take so long that a larger batch would show no progress, and save none."""


def assess(
    env: Environment,
    policies: Mapping[str, Policy],
    *,
    steps: int,
    seeds: int | Iterable[int],
    at: Iterable[int] | None = None,
    reference: Inference | None = NUTS(),  # noqa: B008
    chains: int = 4,
    draws: int = 1000,
    record_every: int = 1,
    propensity_draws: int = 0,
    batch_size: int | None = None,
    checkpoint: PathLike | None = None,
    progress: bool = False,
    delay: int = 0,
    history: xr.Dataset | None = None,
) -> xr.Dataset:
    """Run `pb.simulate`, and judge the posterior that each run acted on at some checkpoints.

    That posterior is the loop's own, however stale or rough. The reference is fitted, as by
    `pb.fit`, to the rows that the run had by then. The runs are those of `pb.simulate`.

    Args:
        env: The environment. Under `pb.envs.FromPrior`, the true parameters are ranked too.
        policies: The policies to run, by name. Those without a `pb.Bayes` are run but not judged.
        steps: The number of rounds in each run.
        seeds: A count, for the seeds 0, 1 and so on, or the seeds themselves, `[n_seeds]`.
        at: The checkpoints, as numbers of a run's own outcomes. By default, the last.
        reference: The method to believe; or None for ranks and `p_best` alone, which is quick.
        chains: The reference's number of chains, at least 2.
        draws: The draws in each. As many in all are taken from the loop's posterior.
        record_every: Keep only every n-th step, and the last, to save memory.
        propensity_draws: The repeats of each choice that estimate `prob`, as in `pb.simulate`.
        batch_size: The number of seeds in one unit of work. It does not change the runs.
        checkpoint: A folder for finished batches, from which the same call resumes.
        progress: Whether to show a progress bar.
        delay: How late rewards are. Round t's reward is first known at round t + 1 + delay.
        history: An earlier log, which every policy and the reference learn from.

    Returns:
        The runs, with more variables over (policy, seed, checkpoint).

        - `mean_shift`, `sd_ratio` and `tail_error`, by parameter, as in `pb.compare`.
        - `disagreement`, and `trusted`: whether the posterior has enough draws, and no error is
          over the limits of `pb.compare` by more than noise explains.
        - `p_best` and `reference_p_best`, by arm, averaged over 100 of the run's contexts.
        - `effective_draws`: how many the posterior is worth, which is infinite for a formula.
        - `judged`: False where the reference was unhealthy or a trial had stopped. The errors are
          then NaN, and `unhealthy_references` counts the former.
        - `rank`, by parameter: the posterior's mass below the true value, from 0 to 1.

    Examples:
        >>> model = pb.models.BetaBernoulli(2)
        >>> env = pb.envs.FromPrior(model, n_arms=2)
        >>> policy = pb.Bayes(model, pb.Conjugate(), pb.rules.Thompson())
        >>> runs = pb.assess(env, {"ts": policy}, steps=50, seeds=200, reference=None)
        >>> round(pb.metrics.coverage(runs)["mean"].item(), 1)
        0.9
    """
    study = _Assessment(
        {}, steps, seeds, record_every, propensity_draws, batch_size, delay, history
    )
    study.ask(at, reference, chains, draws)
    return study.run(lambda: study.add(env, policies), checkpoint, progress)


def _inspect(bayes: Bayes, n_draws: int, state: State, key: Array) -> tuple[Array, Array]:
    """The fields of `Seen`."""
    posterior = bayes.posterior(bayes_states(state)[0])
    worth = jnp.asarray(posterior.effective_draws, float)
    return posterior.draws(key, n_draws), worth


class _Assessment(Study):
    def ask(
        self, at: Iterable[int] | None, reference: Inference | None, chains: int, draws: int
    ) -> None:
        if reference is not None:
            validate.instance("reference", reference, Inference)
        wanted = as_checkpoints(at, default=self.steps)
        self.at = sorted({validate.whole("a checkpoint", n, 0, self.steps) for n in wanted})
        validate.whole("the number of checkpoints", len(self.at), high=1000)
        self.stops = tuple(sorted({*self.at, self.steps}))
        self.shape = SampleShape(
            chains=validate.whole("chains", chains, low=2),
            draws=validate.whole("draws", draws, low=25),
        )
        self.reference = reference

    def add(self, env: Environment, policies: Mapping[str, Policy], where: str = "") -> None:
        if not on_cpu() and self.reference is not None:
            self.batch_size = self.batch_size or SEEDS_A_GPU_BATCH
        self.judges: list[Judge | None] = []
        super().add(env, policies, where)
        if not any(self.judges):
            raise ValueError("no policy has a posterior to assess; one must be or wrap a pb.Bayes")
        self.cells = [replace(cell, lanes=min(cell.lanes, SEEDS_A_BATCH)) for cell in self.cells]
        labels = {"arm": self.names["arm_names"], "feature": self.names["feature_names"]}
        entries = [judge.entries(labels) if judge else {} for judge in self.judges]
        self.parameters = {name: arm for each in entries for name, arm in each.items()}
        place = {name: at for at, name in enumerate(self.parameters)}
        self.places = [[place[name] for name in each] for each in entries]

    def _prepare(self, policy: Policy, problem: Problem, **options: Any) -> Prepared:
        validate.instance("a policy", policy, Policy)
        self.earlier: Columns | None = options["history"]
        if not (bayes := bayes_within(policy)):
            self.judges.append(None)
            return prepare(policy, problem, **options)
        inspect = functools.partial(_inspect, bayes, math.prod(self.shape))
        prepared = prepare(policy, problem, inspect=inspect, **options)
        target = replace(bayes.target(problem), lower_is_better=policy.lower_is_better)
        # A CPU's cores each take a batch, and a GPU fits a batch's references at once.
        lanes = 1 if on_cpu() else min(len(self.seeds), self.batch_size or 1)
        self.judges.append(Judge(target, problem, self.reference, self.shape, lanes))
        return prepared

    def _completed(self, cell: int, seeds: Seeds, finished: Run) -> Batch:
        batch = finished.records
        judge = self.judges[cell]
        is_to_be_refused = finished.first_fault.min() < self.steps
        if judge is None or is_to_be_refused:
            return batch
        findings = self._findings(judge, seeds, finished)
        if "judged" in findings:
            batch["health"]["unhealthy_references"] = (~findings["judged"]).sum(1, np.int32)
        for name in findings.keys() & {*ERRORS, "rank"}:
            findings[name] = self._among_all_parameters(findings[name], cell)
        # A trial that has stopped goes on in lockstep with the others, but acts on nothing.
        size = batch["outcome"].get("size", np.full(len(seeds), self.steps))
        has_stopped = np.array(self.at) > size[:, None]
        for name, values in findings.items():
            is_flag = values.dtype == bool
            values[has_stopped] = False if is_flag else np.nan
            findings[name] = values if is_flag else values.astype(np.float32)
        return batch | {"judged": findings}

    def _findings(self, judge: Judge, seeds: Seeds, finished: Run) -> dict[str, NDArray[Any]]:
        """Each is `[seed, checkpoint, ...]`."""
        (thetas, worth), rows = jax.device_get(finished.inspected)
        logs = [self._columns(row_at(rows, run)) for run in range(len(seeds))]
        n_earlier = len(logs[0]["arm"]) - self.steps
        by_checkpoint = []
        for place, count in enumerate(self.at):
            cases = [
                Case(
                    seed=int(seed),
                    seen=Seen(thetas[run, place], worth[run, place]),
                    columns=logs[run],
                    truth={name: each[run] for name, each in finished.records["truth"].items()},
                )
                for run, seed in enumerate(seeds)
            ]
            by_run = judge(cases, n_earlier + count)
            by_checkpoint.append(jax.tree.map(lambda *each: np.stack(each), *by_run))
        return jax.tree.map(lambda *each: np.stack(each, 1), *by_checkpoint)

    def _columns(self, rows: Observation) -> Columns:
        """One run's rows, after any history."""
        columns = {name: getattr(rows, name)[: self.steps] for name in COLUMNS}
        if not self.earlier:
            return columns
        return {name: np.concatenate([self.earlier[name], own]) for name, own in columns.items()}

    def _among_all_parameters(self, values: NDArray[Any], cell: int) -> NDArray[np.float64]:
        """With NaN for the parameters of other policies' models."""
        spread = np.full((*values.shape[:2], len(self.parameters)), np.nan)
        spread[..., self.places[cell]] = values
        return spread

    def _layout(self) -> Layout:
        layout = replace(super()._layout(), checkpoints=self.at, parameters=self.parameters)
        return replace(layout, attrs=layout.attrs | {"reference": describe(self.reference)})

    def _settings(self) -> dict[str, Any]:
        asked = {"at": self.at, "reference": describe(self.reference), "draws": list(self.shape)}
        code = {"the reference's code": [judge.digest for judge in self.judges if judge]}
        return asked | super()._settings() | code
