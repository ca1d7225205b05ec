"""Hold the posteriors that one run acted on against a reference, and against the truth."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pp_bandits.analyse.compare import disagreement, parameter_errors
from pp_bandits.analyse.draws import counted_troubles, entries_of, of_chains, of_independent
from pp_bandits.analyse.sampling import Sampler, Summariser, contexts_from
from pp_bandits.analyse.verdict import findings_of
from pp_bandits.core.records import Observation, Problem, blank_rows, padded_rows
from pp_bandits.core.runtime import precision
from pp_bandits.core.trees import numbers_digest
from pp_bandits.execute.compiled import executable
from pp_bandits.inference.auto import candidates
from pp_bandits.inference.base import Inference
from pp_bandits.inference.gaussian import unsuited
from pp_bandits.io.logs import bucket
from pp_bandits.model.sites import stored_name
from pp_bandits.model.target import Target
from pp_bandits.units.regression import standard_target

CONTEXTS = 100
ERRORS = "mean_shift", "sd_ratio", "tail_error"


class Seen(NamedTuple):
    """Independent draws from a loop's posterior, and how many it is worth."""

    thetas: Any
    worth: Any


class Judge:
    """For one model. Its programs are traced here, and any thread may then call it."""

    def __init__(
        self, target: Target, problem: Problem, reference: Inference | None, shape: tuple[int, int]
    ) -> None:
        self._target = target = replace(target, draws_needed=shape[0] * shape[1])
        self._shape, self._of_arms = shape, problem.n_arm_features
        self._dtype, self._room = precision(), bucket(problem.capacity)
        rows = blank_rows(target.n_features, self._room)
        thetas = np.zeros((shape[0] * shape[1], target.size), self._dtype)
        self._summary = executable(Summariser(target), thetas, self._contexts(rows.x))
        # The surest of its candidates, since no one is there to see a cheaper one fail.
        method = reference and candidates(reference, standard_target(target))[-1]
        self._sample = method and Sampler(method, target, rows, shape, self._of_arms)
        if self._sample and "unsuited_fits" in self._sample.program.results.health:
            raise ValueError(f"the reference cannot fit this model: {unsuited(target)}")

    @property
    def digest(self) -> str:
        """Of the reference's code and numbers."""
        program = self._sample and self._sample.program
        return program.code.digest + numbers_digest(program) if program else ""

    def entries(self, labels: dict[str, list[str]]) -> dict[str, str]:
        """Each parameter's name and its arm's, given the names along some axes."""
        found, shapes = dict[str, str](), self._target.density.entry("sites").results
        for site in self._target.sites:
            sizes = dict(zip(site.dims, shapes[site.name].shape, strict=False))
            axes = {
                d: labels[d] if len(labels.get(d, ())) == n else range(n) for d, n in sizes.items()
            }
            found |= entries_of(stored_name(site.name), axes)
        return found

    def __call__(
        self, seen: Seen, columns: dict[str, Any], count: int, truth: dict[str, Any], seed: int
    ) -> dict[str, Any]:
        """At one checkpoint, which comes after the first `count` of the run's rows."""
        contexts = self._contexts(columns["x"])
        values, p_best = self._read(seen.thetas, contexts)
        found = {"p_best": p_best.mean(0)}
        if truth:
            found["rank"] = self._ranks(values, truth, float(seen.worth), (seed, count))
        if not self._sample:
            return found
        rows: Observation = padded_rows(columns, self._room, self._dtype)
        sample = self._sample(rows, count, seed)[0]
        exact, exact_p_best = self._read(sample.theta, contexts)
        ours, theirs = of_independent(values[None], seen.worth[None]), of_chains(exact[None])
        errors = {name: each[0] for name, each in parameter_errors(ours, theirs).items()}
        both = np.stack([p_best, exact_p_best])[:, None].astype(np.float64)
        worth, evenly = (
            np.stack([ours.choice_ess, theirs.choice_ess]),
            np.full((CONTEXTS, 1), 1 / CONTEXTS),
        )
        errors["disagreement"], errors["disagreement_se"] = np.ravel(
            disagreement(both, worth, evenly)
        )
        faults = (
            theirs.unmixed(0) + theirs.too_few(0) + counted_troubles(sample.health, ours.n_draws)
        )
        is_judged = not faults and bool(np.isfinite(exact).all())
        passes = all(each.passes for each in findings_of(errors)) and np.isfinite(values).all()
        errors["reference_p_best"] = exact_p_best.mean(0)
        kept = (*ERRORS, "disagreement", "reference_p_best")
        found |= {name: np.where(is_judged, errors[name], np.nan) for name in kept}
        return found | {
            "judged": is_judged,
            "trusted": is_judged and passes and not ours.too_few(0),
        }

    def _contexts(self, x: Any) -> NDArray[Any]:
        spaced = x[np.linspace(0, len(x) - 1, CONTEXTS).astype(int)].astype(self._dtype)
        return contexts_from(self._target, spaced, self._of_arms, CONTEXTS)

    def _read(self, thetas: Any, contexts: Any) -> tuple[Any, Any]:
        """The latent values, `[parameter, chain, draw]`, and `p_best` in each context."""
        target = self._target
        thetas = thetas.reshape(-1, target.size)
        sites, p_best, _ = self._summary(thetas, contexts)
        flat = np.hstack([sites[site.name].reshape(len(thetas), -1) for site in target.sites])
        return flat.T.reshape(-1, *self._shape).astype(np.float64), p_best

    def _ranks(
        self, values: NDArray[Any], truth: dict[str, Any], worth: float, seed: Any
    ) -> NDArray[Any]:
        """NaN for a site that the environment does not have, and for a constant."""
        parts = []
        for site in self._target.sites:
            shape = self._target.density.entry("sites").results[site.name].shape
            given: Any = truth.get(f"true_{stored_name(site.name)}")
            is_known = given is not None and given.shape == shape
            parts.append(np.ravel(given if is_known else np.full(shape, np.nan)))
        true = np.concatenate(parts)
        luck = np.random.default_rng(seed).random(len(true))
        # Near the edge of a support, draws and truth round to the same number.
        tied = (values == true[:, None, None]).mean((1, 2))
        below = (values < true[:, None, None]).mean((1, 2)) + luck * tied
        # Among n draws, a place at random between two of them is uniform, as their share is not.
        below += (luck - below) / (worth + 1)
        return np.where(np.isnan(true) | (np.ptp(values, axis=(1, 2)) == 0), np.nan, below)
