"""Expectation propagation (Minka 2001), for rows that each depend on one linear predictor.

A row's site is fixed by the mean and variance of its predictor, so sites are solved for in each
pass and never stored. The state is one Gaussian, however many rows there are.
"""

from dataclasses import dataclass

from pp_bandits.core.settings import pytree
from pp_bandits.gaussian.quadrature import Grade
from pp_bandits.inference.base import Inference
from pp_bandits.inference.variational import Variational
from pp_bandits.model.target import Target

LOOP_TILTS, EXACT_TILTS = 2, 8


@pytree()
@dataclass(frozen=True, kw_only=True)
class EP(Variational):
    """Expectation propagation: a Gaussian with nearly the posterior's own mean and covariance.

    The reward may have any family, as long as each row's likelihood depends on the parameters
    through one linear predictor. That is proved from the model's trace, and other models are
    refused. A prior that is not Gaussian is treated as `pb.Variational` treats it.

    Args:
        exact: Whether every refit of a policy visits all the rows, as in `pb.Laplace`.
        restarts: The number of searches for a better mode, as in `pb.Laplace`.
        max_steps: The number of iterations after which a fit counts as failed.
    """

    def specialise(self, target: Target) -> Inference:
        super().specialise(target)
        if not target.structure.has_one_predictor:
            other = "NestedLaplace() or NUTS()" if target.scales else "Variational()"
            raise ValueError(
                "EP needs each row to depend on the parameters through one linear predictor, and "
                f"this model's do not; use {other}"
            )
        return self

    def path(self, target: Target) -> str:
        return f"ep-{target.structure.name}"

    def _grade(self) -> Grade:
        if self.exact:
            return super()._grade()._replace(tilts=EXACT_TILTS, few_tilts=LOOP_TILTS)
        return super()._grade()._replace(tilts=LOOP_TILTS)
