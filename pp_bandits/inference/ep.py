"""Expectation propagation (Minka 2001), for rows that each depend on one linear predictor.

A row's site is fixed by the mean and variance of its predictor, so sites are solved for in each
pass and never stored. The state is one Gaussian, however many rows there are.
"""

from dataclasses import dataclass
from typing import Any

from jax import Array

from pp_bandits.gaussian.newton import Optimum
from pp_bandits.inference.gaussian import GaussianMethod
from pp_bandits.inference.schedule import GaussianState, Solver
from pp_bandits.inference.variational import EXACTLY, IN_A_LOOP, fit_averages
from pp_bandits.model.target import Target

GRADES = {False: IN_A_LOOP._replace(tilts=2), True: EXACTLY._replace(tilts=8)}


def _matched(solver: Solver, *problem: Any) -> Optimum:
    return fit_averages(*problem, grade=GRADES[solver.exact], max_steps=solver.max_steps)


@dataclass(frozen=True, kw_only=True)
class EP(GaussianMethod):
    """Expectation propagation: a Gaussian with nearly the posterior's own mean and covariance.

    The reward may have any family, as long as each row's likelihood depends on the parameters
    through one linear predictor. That is proved from the model's trace, and other models are
    refused. A prior that is not Gaussian is treated as `pb.Variational` treats it.

    Args:
        exact: Whether every refit of a policy visits all the rows, as in `pb.Laplace`.
        restarts: The number of searches for a better mode, as in `pb.Laplace`.
        max_steps: The number of iterations after which a fit counts as failed.
    """

    _name, _fit = "ep", staticmethod(_matched)

    def init(self, target: Target, key: Array) -> GaussianState:
        state = super().init(target, key)
        if not target.structure.has_one_predictor:
            other = "NestedLaplace() or NUTS()" if target.scales else "Variational()"
            raise ValueError(
                "EP needs each row to depend on the parameters through one linear predictor, and "
                f"this model's do not; use {other}"
            )
        return state
