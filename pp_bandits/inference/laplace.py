"""The Laplace approximation: a full-covariance Gaussian at the mode, in unconstrained space."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.core.settings import pytree
from pp_bandits.gaussian.blocks import Gaussian
from pp_bandits.gaussian.newton import Optimum
from pp_bandits.inference import modes
from pp_bandits.inference.single import GaussianMethod
from pp_bandits.model.rows import Rows
from pp_bandits.model.target import Target

LOOP_TOLERANCE, EXACT_TOLERANCE = 0.2, 0.01


@pytree()
@dataclass(frozen=True, kw_only=True)
class Laplace(GaussianMethod):
    """Laplace by damped Newton, for any smooth model.

    In a loop, all rows are refitted whenever they have grown by a tenth; in between, new rows are
    folded into the Gaussian, so the cost is linear in the horizon. `exact=True` refits all rows
    every time. Unless the model is a GLM, `restarts` searches from the prior look for a better
    mode whenever the rows have grown by half. A fit fails after `max_steps` Newton steps.
    """

    def path(self, target: Target) -> str:
        return f"laplace-{target.structure.name}"

    def _fit(
        self, target: Target, rows: Rows, start: Gaussian, first_row: Any, fold: Array | None
    ) -> Optimum:
        def search() -> Optimum:
            return modes.find_mode(
                target.structure,
                rows,
                start,
                first_row=first_row,
                fold=fold,
                tolerance=EXACT_TOLERANCE if self.exact else LOOP_TOLERANCE,
                max_steps=self.max_steps,
            )

        if fold is None:
            return search()
        first_single = jnp.where(fold, first_row, rows.count)
        if (folded := target.structure.fold_singly(start, rows, first_single)) is None:
            return search()
        quick = Optimum(folded[0], jnp.zeros(()), jnp.array(True), jnp.array(False))
        return lax.cond(fold & folded[1], lambda: quick, search)
