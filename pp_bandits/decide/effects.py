"""A trial's estimate of each arm's mean reward over its patients."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pp_bandits.decide.bayes import BayesState
from pp_bandits.inference.belief import Belief
from pp_bandits.internals.degree import degree
from pp_bandits.kernels.linalg import matmul
from pp_bandits.model.rows import Rows, sum_chunks
from pp_bandits.model.structure import MANY_ROWS

DRAWS_FOR_AN_ESTIMATE = 64


class Estimate(NamedTuple):
    """As of a look. Only the last is needed, so the average over patients is left until then."""

    basis: Array
    """A typical patient's mean rewards; or draws of `theta`, where those are not the average."""
    n_rows: Array

    @classmethod
    def unknown(cls, bayes: BayesState) -> "Estimate":
        target = bayes.target
        shape = (DRAWS_FOR_AN_ESTIMATE, target.size) if _varies(bayes) else (target.n_arms,)
        return cls(basis=jnp.full(shape, jnp.nan, float), n_rows=jnp.zeros((), jnp.int32))

    @classmethod
    def of(cls, bayes: BayesState, belief: Belief, key: Array) -> "Estimate":
        """`belief` is about a typical patient, and is not mirrored."""
        if _varies(bayes):
            return cls(belief.posterior.draws(key, DRAWS_FOR_AN_ESTIMATE), bayes.rows.count)
        return cls(belief.rewards, bayes.rows.count)

    def rewards(self, bayes: BayesState) -> Array:
        if not _varies(bayes):
            return self.basis

        def total(chunk: Rows, weight: Array) -> Array:
            of_draws = jax.vmap(bayes.target.rewards, (0, None))
            return matmul(weight, jax.vmap(of_draws, (None, 0))(self.basis, chunk.x).mean(1))

        rows = replace(bayes.rows, count=self.n_rows)
        return sum_chunks(total, rows, 0, MANY_ROWS) / self.n_rows.astype(float)


def _varies(bayes: BayesState) -> bool:
    """Whether an arm's mean reward over patients may differ from a typical patient's."""
    if not bayes.rows.x.size:
        return False
    probe = bayes.target.density.probe
    return degree(lambda x: bayes.target.rewards(probe.theta, x), probe.x[0]) > 1
