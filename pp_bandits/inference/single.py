"""What the methods that end in one Gaussian share: when to refit, and how to use the result."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.core import validate
from pp_bandits.core.settings import changed, is_data
from pp_bandits.gaussian.blocks import Gaussian
from pp_bandits.gaussian.newton import Optimum, where
from pp_bandits.inference import modes
from pp_bandits.inference.approximation import Approximation, log_densities
from pp_bandits.inference.arms import Tally, has_grown, refit_each
from pp_bandits.inference.base import Inference, traced_once
from pp_bandits.kernels.best import normal_arms
from pp_bandits.kernels.random import normals
from pp_bandits.model.proof import MAX_PARAMETERS
from pp_bandits.model.rows import Rows, is_untouched, vouched_for
from pp_bandits.model.structure import Structure
from pp_bandits.model.target import Target

RESTART_ROWS, RESTART_STEPS = 192, 20
FADED_AT_EXACT_FIT = 0.62


class GaussianState(NamedTuple):
    gaussian: Gaussian
    latest: Gaussian
    """Where the last search ended, and the next begins. It is `gaussian` unless that fit failed."""
    up_to_date: Array
    """Whether `gaussian` stands for the first `rows_seen` rows, so that more can be folded in."""
    rows_seen: Array
    rows_at_exact_fit: Array
    rows_at_restart: Array
    failed_fits: Array
    flat_fits: Array
    tally: Tally | None


@dataclass(frozen=True, kw_only=True)
class GaussianMethod(Approximation):
    """A subclass says which Gaussian it wants, in `_fit`."""

    exact: bool = False
    restarts: int = 4
    max_steps: int = 60

    def __post_init__(self) -> None:
        validate.whole("restarts", self.restarts, low=0, high=256)
        validate.whole("max_steps", self.max_steps)

    def specialise(self, target: Target) -> Inference:
        if target.size > MAX_PARAMETERS:
            raise ValueError(
                f"the model has {target.size:,} parameters; the limit is {MAX_PARAMETERS:,}"
            )
        return self

    def unsuitable(self, target: Target) -> str | None:
        if not target.scales:
            return None
        return (
            f"{type(self).__name__} cannot fit this model: the scale of "
            f"{target.scales[0].effects!r} is learned, so no one Gaussian is near the posterior; "
            "use NUTS, or fix the scale; with up to three scales, NestedLaplace is faster than NUTS"
        )

    def lanes(self, target: Target) -> int:
        return 1

    @abstractmethod
    def _fit(
        self, structure: Structure, rows: Rows, start: Gaussian, first_row: Any, fold: Array | None
    ) -> Optimum:
        """Fit rows from `first_row` on. Where `fold` holds, `start` stands for all before them."""

    def init(self, target: Target, key: Array) -> GaussianState:
        start = target.structure.start(key)
        none = jnp.zeros((), jnp.int32)
        tally = Tally.at(start) if target.structure.is_fitted_by_arm else None
        return GaussianState(start, start, jnp.array(True), none, none, none, none, none, tally)

    @traced_once
    def refit(self, target: Target, state: GaussianState, rows: Rows, key: Array) -> GaussianState:
        # Only rows that are known to extend the last ones can be folded in.
        extends = is_untouched(rows)
        method = self if extends else changed(self, exact=True)
        state = method._refit(target, state, vouched_for(target.prepared(rows)), key)
        return state._replace(up_to_date=state.up_to_date & extends)

    def _refit(self, target: Target, state: GaussianState, rows: Rows, key: Array) -> GaussianState:
        start, count = state.latest, rows.count
        if state.tally and len(rows.arm) and not self.exact:
            known = jnp.where(state.up_to_date, state.rows_seen, 0)
            found, tally = refit_each(self._fit, target.structure, rows, start, known, state.tally)
            return _after(state, found, count, jnp.array(False))._replace(tally=tally)
        # This schedule reads only the row count, which runs share, so vmap keeps its branches.
        scheduled = self.exact | has_grown(count, state.rows_at_exact_fit)
        if self.restarts and not target.structure.convex:
            due = count - state.rows_at_restart >= state.rows_at_restart // 2
            due |= (start.mean != state.gaussian.mean).any()  # The last fit failed.
            start = lax.cond(due, lambda: self._best_start(target, start, rows, key), lambda: start)
            state = state._replace(rows_at_restart=jnp.where(due, count, state.rows_at_restart))
            scheduled |= due
        fold = ~scheduled & state.up_to_date
        first_row = 0 if self.exact else jnp.where(fold, state.rows_seen, 0)
        found = self._fit(target.structure, rows, start, first_row, None if self.exact else fold)
        return _after(state, found, count, scheduled)

    def _refit_fading(
        self,
        target: Target,
        state: GaussianState,
        rows: Rows,
        discount: Array,
        kept: Array,
        room: int,
    ) -> GaussianState | None:
        """Under a Gaussian prior, fading the rows is blending the Gaussian with that prior."""
        if self.exact or not target.structure.convex or not is_data(self):
            return None

        def faded(n_rows: Array) -> Array:
            # Unlike a power, this is vectorised.
            return jnp.exp(jnp.log(discount) * jnp.maximum(n_rows, 0).astype(float))

        count, since = rows.count, rows.count - state.rows_at_exact_fit
        scheduled = has_grown(count, state.rows_at_exact_fit) | (faded(since) < FADED_AT_EXACT_FIT)
        _, slope, bend = target.structure.prior_expansion()(state.latest)
        lost = 1 - faded(count - state.rows_seen)
        start = state.latest.fold(lost * slope, lost * (bend - jnp.eye(bend.shape[-1])[None]))
        room = min(room, len(rows.arm))
        oldest = jnp.maximum(count - room, 0)
        latest = faded(count - 1 - oldest - jnp.arange(room, dtype=jnp.int32))
        weight = lax.dynamic_update_slice_in_dim(jnp.zeros(len(rows.arm)), latest, oldest, 0)
        fold = ~scheduled & state.up_to_date
        # The oldest third of the rows kept has a five-hundredth of their weight.
        first_row = jnp.where(fold, state.rows_seen, jnp.maximum(count - kept + kept // 3, 0))
        found = self._fit(
            target.structure, vouched_for(replace(rows, weight=weight)), start, first_row, fold
        )
        return _after(state, found, count, scheduled)

    def _best_start(self, target: Target, current: Gaussian, rows: Rows, key: Array) -> Gaussian:
        """Search on the latest rows, which is enough to find a basin, and judge on all of them."""
        found = modes.search_widely(
            target,
            rows,
            key,
            self.restarts,
            first_row=0 if self.exact else jnp.maximum(rows.count - RESTART_ROWS, 0),
            tolerance=0.5,
            max_steps=self.max_steps if self.exact else RESTART_STEPS,
        )
        starts = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), current, found.gaussian)
        density = log_densities(target, rows, jax.vmap(lambda start: start.centre)(starts))
        best = jnp.where(jnp.isnan(density), -jnp.inf, density).argmax()
        return jax.tree.map(lambda each: each[best], starts)

    def draw(self, target: Target, state: GaussianState, key: Array) -> Array:
        return state.gaussian.draw(key)

    def _draw_values(self, target: Target, state: GaussianState, x: Array, key: Array) -> Array:
        if not self._values_are_independent(target):
            return super()._draw_values(target, state, x, key)
        mean, sd = state.gaussian.along(x)
        return mean + sd * normals(key, target.n_arms)

    def _values_are_independent(self, target: Target) -> bool:
        return target.structure.is_separate_regressions and is_data(self)

    def log_prob(self, target: Target, state: GaussianState, theta: Array) -> Array:
        """Return the Gaussian's log density, up to a constant.

        Args:
            target: The model.
            state: The posterior's state.
            theta: The unconstrained parameters, `[size]`.
        """
        return -(state.gaussian.whiten(theta) ** 2).sum() / 2

    def moments(
        self, target: Target, state: GaussianState, x: Array, key: Array
    ) -> tuple[Array, Array]:
        """Linearised at the centre, which is exact where the value is linear, as a logit is."""
        if target.structure.is_separate_regressions:
            return state.gaussian.along(x)

        def values(z: Array) -> Array:
            return target.values(state.gaussian.at(z), x)

        mean, pullback = jax.vjp(values, jnp.zeros(target.size))
        slopes = jax.vmap(pullback)(jnp.eye(target.n_arms))[0]
        return mean, jnp.sqrt((slopes**2).sum(-1))

    def _marginals(self, target: Target, state: GaussianState, x: Array) -> Any:
        if not self._values_are_independent(target):
            return None
        return normal_arms(*state.gaussian.along(x))

    def health(self, state: GaussianState) -> dict[str, Array]:
        gaussian = state.gaussian
        rounded = jnp.finfo(gaussian.mean.dtype).eps * jnp.abs(gaussian.centre) > 2 * gaussian.sd
        return {
            "failed_fits": state.failed_fits,
            "flat_fits": state.flat_fits,
            "rounded_fits": rounded.any().astype(jnp.int32),
        }

    def _careful(self) -> "GaussianMethod":
        return changed(self, exact=True, restarts=min(2 * self.restarts, 256))


def _after(state: GaussianState, found: Optimum, count: Array, scheduled: Array) -> GaussianState:
    return state._replace(
        gaussian=where(found.converged, found.gaussian, state.gaussian),
        latest=found.gaussian,
        up_to_date=found.converged,
        rows_seen=count,
        rows_at_exact_fit=jnp.where(scheduled, count, state.rows_at_exact_fit),
        failed_fits=state.failed_fits + (~found.converged).astype(jnp.int32),
        flat_fits=state.flat_fits + (found.converged & found.flat).astype(jnp.int32),
    )
