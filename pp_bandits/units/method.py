"""Any method, for a model that leaves its prior or its noise to the rewards.

Rows are converted on the way in, and the posterior on the way out. So the method meets the same
well-scaled problem whatever the rewards' unit and origin, and need not know that units exist.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.core.contracts import State
from pp_bandits.core.records import Observation, blank_rows
from pp_bandits.core.runtime import on_cpu
from pp_bandits.inference.base import Inference, Sample, total_counts
from pp_bandits.inference.posterior import Posterior
from pp_bandits.internals.programs import traced
from pp_bandits.internals.reading import keeps_first_argument
from pp_bandits.kernels.lockstep import largest_of_any_run, when
from pp_bandits.kernels.random import fork, seed_key
from pp_bandits.kernels.slices import entry
from pp_bandits.model.conflict import DRAWS_FOR_CONFLICTS, conflicts
from pp_bandits.model.rows import Rows
from pp_bandits.model.target import Target
from pp_bandits.units.conflict import contradicts
from pp_bandits.units.estimate import Estimate, Units, estimate
from pp_bandits.units.posterior import Conversion, in_own_units
from pp_bandits.units.regression import Regression, asks_for_units
from pp_bandits.units.summary import Summary


class Standard(NamedTuple):
    """The problem as the method sees it."""

    units: Units
    rows: Rows
    state: State
    earlier_health: dict[str, Array]
    """The method's counts while the rows were in other units."""


class UnitsState(NamedTuple):
    regression: Regression
    summary: Summary
    estimate: Estimate
    standard: Standard
    centre: Array
    rounded_fits: Array


def with_units(
    method: Inference, target: Target, *, capacity: int = 0, n_arm_features: int = 0
) -> Inference:
    """The method to run on this target. Only `init` reads the two sizes."""
    return InStandardUnits(method, capacity, n_arm_features) if asks_for_units(target) else method


@dataclass(frozen=True)
class InStandardUnits(Inference):
    method: Inference
    capacity: int
    n_arm_features: int

    def init(self, target: Target, key: Array) -> UnitsState:
        regression = Regression.of(target, self.n_arm_features)
        summary = Summary.blank(regression)
        first = estimate(regression, summary)
        state = self.method.init(regression.standard, key)
        capacity = self.capacity if self.method.needs_rows(regression.standard) else 0
        standard = Standard(
            units=first.units,
            rows=regression.standard.empty_rows(capacity),
            state=state,
            earlier_health=jax.tree.map(jnp.zeros_like, dict(self.method.health(state))),
        )
        centre = jnp.zeros(regression.standard.size)
        return UnitsState(regression, summary, first, standard, centre, rounded_fits=jnp.int32(0))

    def update(self, target: Target, state: UnitsState, observation: Observation) -> UnitsState:
        arm = observation.arm.astype(jnp.int32)
        inputs = state.regression.inputs(observation.x, arm)
        summary = state.summary.faded(target.discount) if target.discount else state.summary
        return state._replace(
            summary=summary.after(inputs, arm, observation.reward, weight=jnp.ones(())),
            standard=self._with_row(state.regression, state.standard, observation),
        )

    def refit(self, target: Target, state: UnitsState, rows: Rows, key: Array) -> UnitsState:
        state, standard_rows = self._started_on(state, rows, fork(key, 0))
        fitted = self.method.refit(
            state.regression.standard, state.standard.state, standard_rows, key
        )
        return self._with_fit(state, fitted, fork(key, 1))

    def extend(
        self, target: Target, state: UnitsState, rows: Rows, first: Array, key: Array
    ) -> UnitsState:
        regression = state.regression
        summary = (
            Summary.of(regression, target.remembered(rows)) if target.window else state.summary
        )
        now = estimate(regression, summary)
        oldest = jnp.maximum(rows.count - target.memory, 0) if target.memory else jnp.int32(0)

        def convert(before: Standard) -> Standard:
            return self._converted(regression, before, now.units, rows, oldest, fork(key, 0))

        has_moved = now.is_far_from(state.standard.units, summary.arms.pulls)
        # For runs in lockstep, `when` chooses between whole buffers. So first ask if any has moved.
        convert_if_moved = functools.partial(when, has_moved, convert)
        standard = when(largest_of_any_run(has_moved), convert_if_moved, state.standard)
        # This is the same count, but visibly one for all runs, so rows are sliced and not gathered.
        standard = standard._replace(rows=replace(standard.rows, count=rows.count))
        first = jnp.where(has_moved, 0, first)
        fitted = self.method.extend(
            regression.standard, standard.state, standard.rows, first, fork(key, 1)
        )
        state = state._replace(summary=summary, estimate=now, standard=standard)
        return self._with_fit(state, fitted, fork(key, 2))

    def draw(self, target: Target, state: UnitsState, key: Array) -> Array:
        return self.posterior(target, state).draw(key)

    def posterior(self, target: Target, state: UnitsState) -> Posterior:
        return in_own_units(self._standard_posterior(state), _conversion(state))

    def health(self, state: UnitsState) -> dict[str, Array]:
        now = dict(self.method.health(state.standard.state))
        rounded = {"rounded_fits": state.rounded_fits}
        return total_counts(now, state.standard.earlier_health, rounded)

    def final_health(
        self, target: Target, state: UnitsState, rows: Rows, key: Array
    ) -> dict[str, Array]:
        standard = state.regression.standard
        kept = standard.remembered(state.standard.rows)
        counts = dict(self.method.final_health(standard, state.standard.state, kept, key))
        thetas = self._standard_posterior(state).draws(seed_key(0), DRAWS_FOR_CONFLICTS)
        return counts | {"prior_conflicts": _conflicts(state, thetas)}

    def quantities(self, state: UnitsState) -> dict[str, Array]:
        return self.method.quantities(state.standard.state)

    def sample(
        self, target: Target, state: UnitsState, rows: Rows, key: Array, *, chains: int, draws: int
    ) -> Sample:
        standard = state.regression.standard
        state, standard_rows = self._started_on(state, rows, fork(key, 0))
        sample = self.method.sample(
            standard, state.standard.state, standard_rows, fork(key, 1), chains=chains, draws=draws
        )
        thetas = sample.theta.reshape(chains * draws, -1)
        formula = sample.formula
        has_formula = (formula.get("first_draws", sample.theta[:, 0]) == sample.theta[:, 0]).all()
        centre = jnp.where(has_formula, formula.get("mean", thetas.mean(0)), thetas.mean(0))
        conversion = _conversion(state._replace(centre=centre))
        theta = conversion.thetas(thetas, fork(key, 2)).reshape(chains, draws, -1)
        if "mean" in formula:
            # A fit keeps a formula only if these are the draws that it was given with.
            first_draws = jnp.where(has_formula & conversion.is_gaussian, theta[:, 0], jnp.nan)
            formula = conversion.formula(formula) | {"first_draws": first_draws}
        checks = {
            "prior_conflicts": _conflicts(state, thetas),
            "rounded_fits": state.estimate.is_rounded.astype(jnp.int32),
        }
        health = total_counts(sample.health, checks)
        return replace(sample, theta=theta, formula=formula, health=health)

    def _standard_posterior(self, state: UnitsState) -> Posterior:
        return self.method.posterior(state.regression.standard, state.standard.state)

    def _with_row(self, regression: Regression, standard: Standard, row: Observation) -> Standard:
        inputs = regression.inputs(row.x, row.arm)
        x, reward = standard.units.standard_row(inputs, row.arm, row.reward)
        row = replace(row, x=x, reward=reward)
        return standard._replace(
            rows=regression.standard.append(standard.rows, row),
            state=self.method.update(regression.standard, standard.state, row),
        )

    def _converted(
        self,
        regression: Regression,
        before: Standard,
        units: Units,
        rows: Rows,
        oldest: Array,
        key: Array,
    ) -> Standard:
        """The method started again, and given the rows from `oldest` on in these units."""

        def add(row: Array, standard: Standard) -> Standard:
            return self._with_row(regression, standard, _row_at(rows, row))

        health = total_counts(before.earlier_health, dict(self.method.health(before.state)))
        start = Standard(
            units=units,
            rows=replace(before.rows, count=oldest),
            state=self.method.init(regression.standard, key),
            earlier_health=health,
        )
        # A GPU would wait for the host at each row, and converts a whole buffer in less time.
        has_room = len(before.rows.arm) == len(rows.arm)
        if not on_cpu() and has_room and not self._learns_in_update(regression, start.state):
            return start._replace(rows=_in_units(regression, units, rows))
        return lax.fori_loop(oldest, rows.count, add, start)

    def _learns_in_update(self, regression: Regression, state: State) -> bool:
        update = functools.partial(self.method.update, regression.standard)
        row = blank_rows(regression.standard.n_features)
        return not keeps_first_argument(traced(update, state, row))

    def _started_on(self, state: UnitsState, rows: Rows, key: Array) -> tuple[UnitsState, Rows]:
        """A state that owes nothing to earlier rows, and these rows in their own units."""
        regression = state.regression
        summary = Summary.of(regression, rows)
        now = estimate(regression, summary)
        standard = self._converted(regression, state.standard, now.units, rows, jnp.int32(0), key)
        state = state._replace(summary=summary, estimate=now, standard=standard)
        return state, _in_units(regression, now.units, rows)

    def _with_fit(self, state: UnitsState, fitted: State, key: Array) -> UnitsState:
        state = state._replace(standard=state.standard._replace(state=fitted))
        rounded_fits = state.rounded_fits + state.estimate.is_rounded.astype(jnp.int32)
        centre = self._standard_posterior(state).theta_mean(key)
        return state._replace(centre=centre, rounded_fits=rounded_fits)


def _conflicts(state: UnitsState, standard_thetas: Array) -> Array:
    found = conflicts(state.regression.standard, standard_thetas)
    if state.regression.prior_sd is None:  # The prior then follows the rewards.
        return found
    return found | contradicts(state.summary.blocks, state.estimate.units)


def _conversion(state: UnitsState) -> Conversion:
    return Conversion(state.regression, state.standard.units, state.estimate, state.centre)


def _in_units(regression: Regression, units: Units, rows: Rows) -> Rows:
    inputs = jax.vmap(regression.inputs)(rows.x, rows.arm)
    x, reward = jax.vmap(units.standard_row)(inputs, rows.arm, rows.reward)
    return replace(rows, x=x, reward=reward)


def _row_at(rows: Rows, row: Array) -> Observation:
    return Observation(
        x=entry(rows.x, row),
        arm=entry(rows.arm, row),
        reward=entry(rows.reward, row),
        prob=jnp.full((), jnp.nan, float),
    )
