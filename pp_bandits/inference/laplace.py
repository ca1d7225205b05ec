"""The Laplace approximation: a full-covariance Gaussian at the mode, in unconstrained space."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.core import validate
from pp_bandits.core.settings import changed, is_data, pytree
from pp_bandits.gaussian.blocks import Gaussian
from pp_bandits.gaussian.newton import where
from pp_bandits.inference import modes
from pp_bandits.inference.base import Inference, Sample, traced_once
from pp_bandits.kernels import best, random
from pp_bandits.kernels.linalg import SMALL
from pp_bandits.kernels.random import fork
from pp_bandits.model.proof import MAX_PARAMETERS
from pp_bandits.model.rows import Rows, is_untouched, vouched_for
from pp_bandits.model.target import Target

LOOP_TOLERANCE, EXACT_TOLERANCE = 0.2, 0.01
RESTART_ROWS, RESTART_STEPS = 192, 20


class LaplaceState(NamedTuple):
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


@pytree()
@dataclass(frozen=True, kw_only=True)
class Laplace(Inference):
    """Laplace by damped Newton, for any smooth model.

    In a loop, all rows are refitted whenever they have grown by a tenth; in between, new rows are
    folded into the Gaussian, so the cost is linear in the horizon. `exact=True` refits all rows
    every time. Unless the model is a GLM, `restarts` searches from the prior look for a better
    mode whenever the rows have grown by half. A fit fails after `max_steps` Newton steps.
    """

    exact: bool = False
    restarts: int = 4
    max_steps: int = 60
    forgets: ClassVar[bool] = True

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
            f"Laplace cannot fit this model: the scale of {target.scales[0].effects!r} is learned, "
            "so the joint mode is far from the posterior's mass; use NUTS, or fix the scale"
        )

    def lanes(self, target: Target) -> int:
        # Searches for a mode vary in length, and large ones are factored one at a time anyway.
        return 1 if target.size > SMALL and not target.structure.convex else super().lanes(target)

    def path(self, target: Target) -> str:
        return f"laplace-{target.structure.name}"

    def init(self, target: Target, key: Array) -> LaplaceState:
        start = target.structure.start(key)
        return LaplaceState(start, start, jnp.array(True), *[jnp.zeros((), jnp.int32)] * 5)

    @traced_once
    def refit(self, target: Target, state: LaplaceState, rows: Rows, key: Array) -> LaplaceState:
        # Only rows that are known to extend the last ones can be folded in.
        extends = is_untouched(rows)
        method = self if extends else changed(self, exact=True)
        state = method._refit(target, state, vouched_for(target.prepared(rows)), key)
        return state._replace(up_to_date=state.up_to_date & extends)

    def _refit(self, target: Target, state: LaplaceState, rows: Rows, key: Array) -> LaplaceState:
        # The schedule reads only the row count, which runs share, so vmap keeps its branches.
        start, count = state.latest, rows.count
        scheduled = self.exact | (count - state.rows_at_exact_fit >= state.rows_at_exact_fit // 10)
        if self.restarts and not target.structure.convex:
            due = count - state.rows_at_restart >= state.rows_at_restart // 2
            start = lax.cond(due, lambda: self._best_start(target, start, rows, key), lambda: start)
            state = state._replace(rows_at_restart=jnp.where(due, count, state.rows_at_restart))
            scheduled |= due
        fold = ~scheduled & state.up_to_date
        found = modes.find_mode(
            target,
            rows,
            start,
            first_row=0 if self.exact else jnp.where(fold, state.rows_seen, 0),
            fold=None if self.exact else fold,
            tolerance=EXACT_TOLERANCE if self.exact else LOOP_TOLERANCE,
            max_steps=self.max_steps,
        )
        return state._replace(
            gaussian=where(found.converged, found.gaussian, state.gaussian),
            latest=found.gaussian,
            up_to_date=found.converged,
            rows_seen=count,
            rows_at_exact_fit=jnp.where(scheduled, count, state.rows_at_exact_fit),
            failed_fits=state.failed_fits + (~found.converged).astype(jnp.int32),
            flat_fits=state.flat_fits + (found.converged & found.flat).astype(jnp.int32),
        )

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
        density = jax.vmap(lambda start: target.log_density(start.centre, rows))(starts)
        best = jnp.where(jnp.isnan(density), -jnp.inf, density).argmax()
        return jax.tree.map(lambda each: each[best], starts)

    def draw(self, target: Target, state: LaplaceState, key: Array) -> Array:
        return state.gaussian.draw(key)

    def log_prob(self, target: Target, state: LaplaceState, theta: Array) -> Array:
        """The Gaussian's log density at `theta`, up to a constant."""
        return -(state.gaussian.whiten(theta) ** 2).sum() / 2

    def moments(
        self, target: Target, state: LaplaceState, x: Array, key: Array
    ) -> tuple[Array, Array]:
        """Linearised at the mode, which is exact where the value is linear, as a logit is."""

        def values(z: Array) -> Array:
            return target.values(state.gaussian.at(z), x)

        mean, pullback = jax.vjp(values, jnp.zeros(target.size))
        slopes = jax.vmap(pullback)(jnp.eye(target.n_arms))[0]
        return mean, jnp.sqrt((slopes**2).sum(-1))

    def _curves(self, target: Target, state: LaplaceState, x: Array) -> Any:
        # With a block for each arm, a built-in model's values are linear, each in its own block.
        if len(state.gaussian.mean) < target.n_arms or target.is_users or not is_data(self):
            return None
        return best.normal_curves(*self.moments(target, state, x, random.seed_key(0)))

    def health(self, state: LaplaceState) -> dict[str, Array]:
        gaussian = state.gaussian
        rounded = jnp.finfo(gaussian.mean.dtype).eps * jnp.abs(gaussian.centre) > 2 * gaussian.sd
        return {
            "failed_fits": state.failed_fits,
            "flat_fits": state.flat_fits,
            "rounded_fits": rounded.any().astype(jnp.int32),
        }

    def sample(
        self,
        target: Target,
        state: LaplaceState,
        rows: Rows,
        key: Array,
        *,
        chains: int,
        draws: int,
    ) -> Sample:
        careful = changed(self, exact=True, restarts=min(2 * self.restarts, 256))
        state = careful.refit(target, state, rows, fork(key, 0))
        theta = self.draws(target, state, fork(key, 1), chains * draws)
        log_weight = lax.map(
            lambda point: target.log_density(point, rows) - self.log_prob(target, state, point),
            theta,
            batch_size=math.gcd(len(theta), 200),
        )
        return Sample(
            theta=theta.reshape(chains, draws, -1),
            stats={"log_weight": log_weight.reshape(chains, draws)},
            health=self.health(state),
        )
