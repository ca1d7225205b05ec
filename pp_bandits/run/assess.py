"""Simulate, and judge the posterior that each run acted on."""

import functools
import operator
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array

from pp_bandits.analyse.judging import Judge, Seen
from pp_bandits.core import validate
from pp_bandits.core.contracts import Environment, Policy, State
from pp_bandits.core.describe import describe
from pp_bandits.core.records import COLUMNS, Problem
from pp_bandits.decide.bayes import Bayes, bayes_states
from pp_bandits.decide.wrapper import bayes_within
from pp_bandits.inference.base import Inference
from pp_bandits.inference.nuts import NUTS
from pp_bandits.io.files import PathLike
from pp_bandits.io.runs import Batch, Layout
from pp_bandits.run.learner import Prepared, prepare
from pp_bandits.run.recording import Run
from pp_bandits.run.study import Study

SEEDS_A_BATCH = 16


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
        - `disagreement`, and `trusted`: whether every error is within the limits of `pb.compare`.
        - `p_best` and `reference_p_best`, by arm, averaged over 100 of the run's contexts.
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


def _inspect(bayes: Bayes, n_draws: int, state: State, key: Array) -> Seen:
    posterior = bayes.posterior(bayes_states(state)[0])
    worth = jnp.asarray(posterior.effective_draws, float)
    return Seen(posterior.draws(key, n_draws), worth)


class _Assessment(Study):
    def ask(self, at: Any, reference: Inference | None, chains: int, draws: int) -> None:
        if reference is not None:
            validate.instance("reference", reference, Inference)
        wanted = (
            [self.steps]
            if at is None
            else validate.listed("at", at)
            if isinstance(at, Iterable)
            else [at]
        )
        self.at = sorted({validate.whole("a checkpoint", n, 0, self.steps) for n in wanted})
        validate.whole("the number of checkpoints", len(self.at), high=1000)
        self.stops = tuple(sorted({*self.at, self.steps}))
        self.shape = validate.whole("chains", chains, low=2), validate.whole("draws", draws, low=25)
        self.reference = reference

    def add(self, env: Environment, policies: Mapping[str, Policy], where: str = "") -> None:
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
        self.earlier = options["history"]
        if not (bayes := bayes_within(policy)):
            self.judges.append(None)
            return prepare(policy, problem, **options)
        inspect = functools.partial(_inspect, bayes, self.shape[0] * self.shape[1])
        prepared = prepare(policy, problem, inspect=inspect, **options)
        self.judges.append(Judge(bayes.target(problem), problem, self.reference, self.shape))
        return prepared

    def _completed(self, cell: int, seeds: Any, finished: Run) -> Batch:
        batch = finished.records
        inspected = finished.inspected
        if not (judge := self.judges[cell]):
            return batch
        if finished.first_fault.min() < self.steps:  # It is about to be refused.
            return batch
        runs = [self._judged(judge, batch, inspected, *each) for each in enumerate(seeds)]
        found = jax.tree.map(lambda *each: np.stack(each), *runs)
        if "judged" in found:
            batch["health"]["unhealthy_references"] = (~found["judged"]).sum(1, np.int32)
        # A trial that has stopped goes on in lockstep with the others, but acts on nothing.
        size = batch["outcome"].get("size", np.full(len(seeds), self.steps))
        is_played = np.array(self.at) <= size[:, None]
        for name, values in found.items():
            if values.ndim == 3 and not name.endswith("p_best"):
                found[name] = np.full((*values.shape[:2], len(self.parameters)), np.nan)
                found[name][..., self.places[cell]] = values
            found[name][~is_played] = False if values.dtype == bool else np.nan
        kept = {n: v if v.dtype == bool else v.astype(np.float32) for n, v in found.items()}
        return batch | {"judged": kept}

    def _judged(self, judge: Judge, batch: Batch, inspected: Any, run: int, seed: int) -> Any:
        (seen, rows), truth = jax.tree.map(lambda each: each[run], (inspected, batch["truth"]))
        columns = {name: getattr(rows, name)[: self.steps] for name in COLUMNS}
        if self.earlier:
            columns = {n: np.concatenate([self.earlier[n], own]) for n, own in columns.items()}
        first, found = len(columns["arm"]) - self.steps, []
        for at, count in enumerate(self.at):
            then = jax.tree.map(operator.itemgetter(at), seen)
            found.append(judge(then, columns, first + count, truth, seed))
        return jax.tree.map(lambda *each: np.stack(each), *found)

    def _layout(self) -> Layout:
        layout = replace(super()._layout(), checkpoints=self.at, parameters=self.parameters)
        return replace(layout, attrs=layout.attrs | {"reference": describe(self.reference)})

    def _settings(self) -> dict[str, Any]:
        asked = {"at": self.at, "reference": describe(self.reference), "draws": list(self.shape)}
        code = {"the reference's code": [judge.digest for judge in self.judges if judge]}
        return asked | super()._settings() | code
