"""Exact posteriors, for models that turn out to have one in closed form."""

from dataclasses import dataclass
from typing import ClassVar

from jax import Array

from pp_bandits.core.contracts import State
from pp_bandits.core.records import Observation
from pp_bandits.inference.base import Inference
from pp_bandits.inference.beta_arms import BetaCounts
from pp_bandits.inference.gaussian import require_dense
from pp_bandits.inference.laplace import Laplace
from pp_bandits.inference.normal_arms import NormalInverseGamma
from pp_bandits.inference.posterior import Posterior
from pp_bandits.model.rows import Rows
from pp_bandits.model.structure import BetaArms, NormalArms
from pp_bandits.model.target import Target


def is_conjugate(target: Target) -> bool:
    return isinstance(target.structure, BetaArms | NormalArms) or target.structure.is_quadratic


def _closed_form(target: Target) -> Inference:
    if isinstance(target.structure, BetaArms):
        return BetaCounts()
    if isinstance(target.structure, NormalArms):
        return NormalInverseGamma()
    require_dense(target)
    if not target.structure.is_quadratic:
        raise ValueError(
            "Conjugate needs Bernoulli arms with one Beta probability each, normal arms under a "
            "normal-inverse-gamma prior, or a linear model with a Gaussian prior and known noise; "
            "for this model use Laplace or NUTS"
        )
    # On a quadratic energy, Newton's step and the folding in of new rows are exact.
    return Laplace()


@dataclass(frozen=True)
class Conjugate(Inference):
    """The exact posterior of Beta-Bernoulli arms, normal arms, or a linear model.

    The form is proved from the model's trace, so your own model may qualify. Any other is refused.
    """

    forgets: ClassVar[bool] = True

    def init(self, target: Target, key: Array) -> State:
        return _closed_form(target).init(target, key)

    def update(self, target: Target, state: State, observation: Observation) -> State:
        return _closed_form(target).update(target, state, observation)

    def refit(self, target: Target, state: State, rows: Rows, key: Array) -> State:
        return _closed_form(target).refit(target, state, rows, key)

    def extend(self, target: Target, state: State, rows: Rows, first: Array, key: Array) -> State:
        return _closed_form(target).extend(target, state, rows, first, key)

    def draw(self, target: Target, state: State, key: Array) -> Array:
        return _closed_form(target).draw(target, state, key)

    def posterior(self, target: Target, state: State) -> Posterior:
        return _closed_form(target).posterior(target, state)

    def needs_rows(self, target: Target) -> bool:
        return _closed_form(target).needs_rows(target)

    def lanes(self, target: Target) -> int:
        return _closed_form(target).lanes(target)

    def path(self, target: Target) -> str:
        if isinstance(target.structure, NormalArms):
            return "conjugate-normal"
        return "conjugate-gaussian" if target.structure.is_quadratic else "conjugate-beta"
