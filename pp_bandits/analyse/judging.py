"""Hold the posteriors that one run acted on against a reference, and against the truth."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jax import Array
from numpy.typing import NDArray

from pp_bandits.analyse.compare import disagreement, parameter_errors
from pp_bandits.analyse.draws import Draws, counted_troubles, entries_of, of_chains, of_independent
from pp_bandits.analyse.sampling import (
    Sampler,
    SampleShape,
    Summariser,
    contexts_from,
    sampling_program,
)
from pp_bandits.analyse.verdict import findings_of
from pp_bandits.core.records import Columns, Problem, blank_rows, padded_rows
from pp_bandits.core.runtime import on_the_host, precision
from pp_bandits.core.trees import numbers_digest
from pp_bandits.execute.compiled import executable
from pp_bandits.inference.auto import candidates
from pp_bandits.inference.base import Inference, Sample
from pp_bandits.inference.gaussian import unsuited
from pp_bandits.io.logs import bucket
from pp_bandits.model.sites import stored_name
from pp_bandits.model.target import Target
from pp_bandits.units.regression import standard_target

CONTEXTS = 100
ERRORS = "mean_shift", "sd_ratio", "tail_error"

Floats = NDArray[np.floating]
Findings = dict[str, NDArray[np.generic]]
"""By the names under which the runs record them."""


class Seen(NamedTuple):
    """Independent draws from a loop's posterior, and how many it is worth."""

    thetas: Floats
    worth: Floats


class Case(NamedTuple):
    """One run at one checkpoint."""

    seed: int
    seen: Seen
    columns: Columns
    """All the run's rows, after any history."""
    truth: dict[str, Floats]


class _Read(NamedTuple):
    """What some draws say."""

    values: Floats
    """Of the latent sites, `[parameter, chain, draw]`."""
    p_best: Floats
    """`[context, arm]`"""


class Judge:
    """For one model. Its programs are traced here, and any thread may then call it."""

    def __init__(
        self,
        target: Target,
        problem: Problem,
        reference: Inference | None,
        shape: SampleShape,
        lanes: int,
    ) -> None:
        self._target = replace(target, draws_needed=math.prod(shape))
        self._shape = shape
        self._n_arm_features = problem.n_arm_features
        self._dtype = precision()
        self._capacity = bucket(problem.capacity)
        rows = blank_rows(target.n_features, self._capacity)
        thetas = np.zeros((math.prod(shape), target.size), self._dtype)
        with on_the_host():
            self._summary = executable(Summariser(self._target), thetas, self._contexts(rows.x))
        self._sampler = None
        self.digest = ""
        """Of the reference's code and numbers."""
        if reference is None:
            return
        # The surest of its candidates, since no one is there to see a cheaper one fail.
        method = candidates(reference, standard_target(target))[-1]
        program = sampling_program(method, self._target, rows, shape, problem.n_arm_features)
        if "unsuited_fits" in program.results.health:
            raise ValueError(f"the reference cannot fit this model: {unsuited(target)}")
        self._sampler = Sampler(program, rows, lanes)
        self.digest = program.code.digest + numbers_digest(program)

    def entries(self, labels: dict[str, list[str]]) -> dict[str, str]:
        """Each parameter's name and its arm's, given the names along some axes."""
        entries: dict[str, str] = {}
        shapes = self._target.density.entry("sites").results
        for site in self._target.sites:
            axes = {
                dim: labels[dim] if len(labels.get(dim, ())) == size else range(size)
                for dim, size in zip(site.dims, shapes[site.name].shape, strict=False)
            }
            entries |= entries_of(stored_name(site.name), axes)
        return entries

    def __call__(self, cases: Sequence[Case], count: int) -> list[Findings]:
        """At one checkpoint, which comes after the first `count` of each run's rows."""
        references = self._references(cases, count)
        return [
            self._findings(case, count, each) for case, each in zip(cases, references, strict=True)
        ]

    def _references(self, cases: Sequence[Case], count: int) -> Iterator[Sample | None]:
        if self._sampler is None:
            yield from [None] * len(cases)
            return
        for first in range(0, len(cases), self._sampler.lanes):
            together = cases[first : first + self._sampler.lanes]
            logs = [padded_rows(case.columns, self._capacity, self._dtype) for case in together]
            yield from self._sampler(logs, count, [case.seed for case in together])

    def _findings(self, case: Case, count: int, reference: Sample | None) -> Findings:
        contexts = self._contexts(case.columns["x"])
        ours = self._read(case.seen.thetas, contexts)
        findings: Findings = {"p_best": ours.p_best.mean(0), "effective_draws": case.seen.worth}
        if case.truth:
            findings["rank"] = self._ranks(case, ours.values, count)
        if reference is None:
            return findings

        exact = self._read(np.asarray(reference.theta), contexts)
        our_draws = of_independent(ours.values[None], case.seen.worth[None])
        exact_draws = of_chains(exact.values[None])
        errors = {name: each[0] for name, each in parameter_errors(our_draws, exact_draws).items()}
        errors |= _disagreement(ours, exact, our_draws, exact_draws)
        errors["reference_p_best"] = exact.p_best.mean(0)

        faults = exact_draws.unmixed(0) + exact_draws.too_few(0)
        faults += counted_troubles(reference.health, our_draws.n_draws)
        is_judged = not faults and bool(np.isfinite(exact.values).all())
        is_healthy = bool(np.isfinite(ours.values).all()) and not our_draws.too_few(0)
        passes = not any(finding.fails for finding in findings_of(errors))
        for name in (*ERRORS, "disagreement", "reference_p_best"):
            findings[name] = np.where(is_judged, errors[name], np.nan)
        findings["judged"] = np.array(is_judged)
        findings["trusted"] = np.array(is_judged and is_healthy and passes)
        return findings

    def _contexts(self, x: NDArray[np.generic] | Array) -> Floats:
        spaced = np.asarray(x, self._dtype)[np.linspace(0, len(x) - 1, CONTEXTS).astype(int)]
        return contexts_from(self._target, spaced, self._n_arm_features, CONTEXTS)

    def _read(self, thetas: Floats, contexts: Floats) -> _Read:
        thetas = thetas.reshape(-1, self._target.size)
        sites, p_best, _ = self._summary(thetas, contexts)
        flat = np.hstack([sites[site.name].reshape(len(thetas), -1) for site in self._target.sites])
        return _Read(flat.T.reshape(-1, *self._shape).astype(np.float64), np.asarray(p_best))

    def _ranks(self, case: Case, values: Floats, count: int) -> Floats:
        """NaN for a site that the environment does not have, and for a constant."""
        true = self._true_values(case.truth)
        luck = np.random.default_rng((case.seed, count)).random(len(true))
        # Near the edge of a support, draws and truth round to the same number.
        tied = (values == true[:, None, None]).mean((1, 2))
        below = (values < true[:, None, None]).mean((1, 2)) + luck * tied
        # Among n draws, a place at random between two of them is uniform, as their share is not.
        below += (luck - below) / (float(case.seen.worth) + 1)
        return np.where(np.isnan(true) | (np.ptp(values, axis=(1, 2)) == 0), np.nan, below)

    def _true_values(self, truth: dict[str, Floats]) -> Floats:
        shapes = self._target.density.entry("sites").results
        parts = []
        for site in self._target.sites:
            unknown = np.full(shapes[site.name].shape, np.nan)
            given = truth.get(f"true_{stored_name(site.name)}", unknown)
            parts.append(np.ravel(given if given.shape == unknown.shape else unknown))
        return np.concatenate(parts)


def _disagreement(
    ours: _Read, exact: _Read, our_draws: Draws, exact_draws: Draws
) -> dict[str, Floats]:
    p_best = np.stack([ours.p_best, exact.p_best])[:, None].astype(np.float64)
    worth = np.stack([our_draws.choice_ess, exact_draws.choice_ess])
    evenly = np.full((CONTEXTS, 1), 1 / CONTEXTS)
    value, se = np.ravel(disagreement(p_best, worth, evenly))
    return {"disagreement": value, "disagreement_se": se}
