"""Score inference methods on standard problems, by the posteriors that their loops acted on."""

import hashlib
import math
import re
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pp_bandits.analyse.card import EXACT, Played, Setback, card_of
from pp_bandits.core import validate
from pp_bandits.core.contracts import Environment, Policy
from pp_bandits.core.describe import describe
from pp_bandits.core.errors import HealthWarning, explained
from pp_bandits.core.progress import say_progress
from pp_bandits.core.runtime import on_cpu, provenance, small_work
from pp_bandits.decide.bayes import Bayes
from pp_bandits.decide.rules import Thompson
from pp_bandits.inference.base import Inference
from pp_bandits.inference.nuts import NUTS
from pp_bandits.inference.smc import SMC
from pp_bandits.io.files import PathLike, writable_folder
from pp_bandits.io.netcdf import load, save
from pp_bandits.problems import STANDARD, VERSION, Problem
from pp_bandits.run.assess import assess
from pp_bandits.run.simulate import simulate

REFIT_EVERY = 10
USUAL_STEPS = 1000
TIMED_RUNS = 16
TIMINGS = 2
MOST_FILES = 16

Named = Mapping[str, object]


def scorecard(
    methods: Mapping[str, Inference],
    *,
    problems: Iterable[str | Named] | Named | None = None,
    seeds: int | Iterable[int] = 128,
    judged: int = 16,
    checkpoint: PathLike | None = None,
    progress: bool = False,
) -> xr.Dataset:
    """Run Thompson sampling with each method on each problem, and say where its posterior fails.

    Every policy is refitted after 10 rows. The method `exact`, which is `pb.SMC()`, is always
    added. Regret is set against its regret on the same rounds, and its own errors are the noise
    under which nothing can be ranked. At the last step, each posterior is held against NUTS.

    Args:
        methods: The inference methods to score, by name.
        problems: Names from `pb.problems`; by default, all. A dict, by itself or in the list, gives
            your own by name: `(env, model)`, `(env, model, steps)`, or a function that returns one.
        seeds: The runs for regret: a count, or the seeds themselves, `[n_seeds]`.
        judged: How many of the first runs are held against NUTS, which takes most of the time.
        checkpoint: A folder for finished work, from which the same call resumes. Methods and
            problems may be added to it.
        progress: Whether to say what is running.

    Returns:
        `mean` and `se`, over (problem, method, quantity). The quantities are the `regret ratio`;
        the `worst shift` of a parameter's mean, in the reference's sds; the `width error`, which is
        the worst relative error of an sd; the share of `choices changed`; and the warm `seconds` of
        a call of 16 runs. `caught` marks an error over four standard errors above both the exact
        one's and `of_few_draws`, which an exact sampler would show with as few draws as this one.

        Over (problem, method), `regret` and `regret_se`; `health`, which lists any counts of
        trouble; and `status`, which is "ok", "refused", "failed" or "NaN", with its `reason`.

    Examples:
        >>> env = pb.envs.Bernoulli([0.2, 0.6])
        >>> mine = {"coins": (env, pb.models.Logistic(2, 0), 50)}
        >>> card = pb.scorecard({"formula": pb.Conjugate()}, problems=mine, seeds=4, judged=2)
        >>> card["status"].values.tolist()
        [['ok', 'refused']]
    """
    methods = {EXACT: SMC()} | _checked_methods(methods)
    chosen = _checked_problems(STANDARD if problems is None else problems)
    seed_list = validate.seed_list(seeds)
    validate.whole("the number of seeds", len(seed_list), low=2)
    judged = min(validate.whole("judged", judged, low=2), len(seed_list))
    folder = None if checkpoint is None else writable_folder(checkpoint)

    played: dict[str, dict[str, Played | Setback]] = {name: {} for name in chosen}
    for problem_name, problem in chosen.items():
        for method_name, method in methods.items():
            if progress:
                done = sum(map(len, played.values()))
                say_progress(done, len(chosen) * len(methods), f"{method_name} on {problem_name}")
            own_folder = folder and folder / _folder_name(problem_name) / _folder_name(method_name)
            entry = _Entry(problem, method, seed_list, judged, own_folder)
            played[problem_name][method_name] = entry.outcome()

    card = card_of(played).assign_coords(settings=("method", list(map(describe, methods.values()))))
    about = {"problem_set": VERSION, "seeds": len(seed_list), "judged": judged}
    with small_work():
        return card.assign_attrs(provenance() | about)


@dataclass(frozen=True)
class _Entry:
    """One method on one problem."""

    problem: Problem
    method: Inference
    seeds: NDArray[np.uint32]
    judged: int
    folder: Path | None

    def outcome(self) -> Played | Setback:
        try:
            # The card lists the counts of trouble.
            with warnings.catch_warnings(action="ignore", category=HealthWarning):
                return self._played()
        except Exception as error:
            if self.folder and str(self.folder) in str(error):  # No fault of the method's.
                raise
            is_refusal = isinstance(error, ValueError) and error.__cause__ is None
            return Setback("refused" if is_refusal else "failed", str(error))

    def _played(self) -> Played:
        env, _, steps = self.problem
        runs = self._simulate(self.seeds, self._within("runs"))
        assessed = assess(
            env,
            self._policies,
            steps=steps,
            seeds=self.seeds[: self.judged],
            reference=NUTS(),
            record_every=steps,
            checkpoint=self._within("assessed"),
        )
        return Played(runs=runs, assessed=assessed, seconds=self._seconds())

    def _seconds(self) -> list[float]:
        """They are kept beside the runs, whose folder has been refused if the code has changed."""
        file = self._within("seconds.nc")
        if file and file.exists():
            return list(np.asarray(load(file)["seconds"]))
        seconds = []
        for _ in range(1 + TIMINGS):
            started = time.perf_counter()
            self._simulate(np.arange(TIMED_RUNS, dtype=np.uint32), checkpoint=None)
            seconds.append(time.perf_counter() - started)
        warm = seconds[1:]
        if file:
            save(xr.Dataset({"seconds": ("timing", warm)}), file)
        return warm

    def _simulate(self, seeds: NDArray[np.uint32], checkpoint: Path | None) -> xr.Dataset:
        env, _, steps = self.problem
        # On a CPU a batch is one run, which may take less time than writing its file.
        batch_size = math.ceil(len(seeds) / MOST_FILES) if checkpoint and on_cpu() else None
        return simulate(
            env,
            self._policies,
            steps=steps,
            seeds=seeds,
            record_every=steps,
            batch_size=batch_size,
            checkpoint=checkpoint,
        )

    @property
    def _policies(self) -> dict[str, Policy]:
        _, model, _ = self.problem
        return {"thompson": Bayes(model, self.method, Thompson(), refit_every=REFIT_EVERY)}

    def _within(self, name: str) -> Path | None:
        return self.folder and self.folder / name


def _checked_methods(methods: Mapping[str, Inference]) -> dict[str, Inference]:
    if not (isinstance(methods, Mapping) and all(isinstance(name, str) for name in methods)):
        raise ValueError("methods must be a dict from names to methods, such as {'ep': pb.EP()}")
    if EXACT in methods:
        raise ValueError(f"the name {EXACT!r} is that of the card's own row; choose another")
    for name, method in methods.items():
        validate.instance(f"the method {name!r}", method, Inference)
    return dict(methods)


def _checked_problems(problems: Iterable[str | Named] | Named) -> dict[str, Problem]:
    entries = [problems] if isinstance(problems, str | Mapping) else problems
    chosen = {}
    for entry in validate.listed("problems", entries):
        named = entry if isinstance(entry, Mapping) else {str(entry).casefold(): entry}
        for name, given in named.items():
            if str(name) in chosen:
                raise ValueError(f"problems has {name!r} twice")
            chosen[str(name)] = _as_problem(str(name), given)
    if not chosen:
        raise ValueError("problems is empty; leave it out for the standard ones")
    return chosen


def _as_problem(name: str, given: object) -> Problem:
    if isinstance(given, str):
        given = _standard(given)
    if callable(given):
        with explained(f"the problem {name!r}"):
            given = given()
    if not (isinstance(given, tuple | list) and len(given) in (2, 3) and callable(given[1])):
        raise ValueError(
            f"the problem {name!r} must be (env, model) or (env, model, steps), under a name in a "
            "dict"
        )
    env, model, *steps = given
    validate.instance(f"the environment of {name!r}", env, Environment)
    usual = min(USUAL_STEPS, env.max_steps or USUAL_STEPS)
    return env, model, validate.whole(f"the steps of {name!r}", steps[0] if steps else usual)


def _standard(name: str) -> Callable[[], Problem]:
    if name.casefold() not in STANDARD:
        raise ValueError(
            f"unknown problem {name!r}; choose from {validate.listing(list(STANDARD))}"
        )
    return STANDARD[name.casefold()]


def _folder_name(name: str) -> str:
    """Any text may be a name, and two may differ only in what a file system ignores."""
    return (
        f"{re.sub('[^A-Za-z0-9]', '_', name)[:40]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    )
