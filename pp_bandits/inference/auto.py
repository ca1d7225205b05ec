"""Choose the method, by checks in the manner of Yao, Vehtari, Simpson and Gelman (2018)."""

from dataclasses import dataclass, replace
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from pp_bandits.core.contracts import State
from pp_bandits.core.records import Observation
from pp_bandits.core.trees import changed
from pp_bandits.inference import checks
from pp_bandits.inference.base import Inference, Sample, sample_of
from pp_bandits.inference.chains import ChainMethod
from pp_bandits.inference.conjugate import Conjugate, is_conjugate
from pp_bandits.inference.ep import EP
from pp_bandits.inference.gaussian import GaussianMethod
from pp_bandits.inference.guarded import WIDEST, Guarded, GuardedState
from pp_bandits.inference.laplace import Laplace
from pp_bandits.inference.nested import NestedLaplace, obstacle
from pp_bandits.inference.nuts import NUTS
from pp_bandits.inference.posterior import Posterior
from pp_bandits.inference.smc import SMC
from pp_bandits.inference.variational import Variational
from pp_bandits.kernels.random import fork
from pp_bandits.model.rows import Rows
from pp_bandits.model.target import Target


def ladder(target: Target) -> list[Inference]:
    """The methods that suit a model, from the cheapest to the surest."""
    if is_conjugate(target):
        return [Conjugate()]
    if target.scales:
        return [NUTS()] if obstacle(target) else [NestedLaplace(), NUTS()]
    return [Laplace(), EP() if target.structure.has_one_predictor else Variational(), NUTS()]


def candidates(method: Inference, target: Target) -> list[Inference]:
    """The methods for a fit to try, until one is healthy."""
    if not isinstance(method, Auto):
        return [method]
    return [changed(method, _candidate=each) for each in ladder(target)]


def next_to_try(method: Inference, target: Target) -> str:
    """The cheapest method that may do better than this one, as it is written; or nothing."""
    method = method._chosen(target) if isinstance(method, Auto) else method
    kinds = [type(each) for each in ladder(target)]
    if isinstance(method, NUTS | kinds[-1]):
        return ""
    if isinstance(method, SMC | ChainMethod):
        return "NUTS()"
    tried = max((at for at, kind in enumerate(kinds) if isinstance(method, kind)), default=-1)
    surer = [kind for kind in kinds[tried + 1 :] if kind is not Laplace]
    return f"{surer[0].__name__}()"


@dataclass(frozen=True)
class Auto(Inference):
    """Choose the cheapest inference method that passes its diagnostics, or else NUTS.

    `pb.fit` tries the methods that suit the model in turn. `fit.attrs["path"]` names the one that
    passed at every checkpoint, and `fit.attrs["reason"]` says why the cheaper ones did not.

    In `pb.Bayes` it takes the most accurate Gaussian that the model allows, and checks it as the
    rows grow. While the posterior is too lopsided for one, it acts on the particles of `pb.SMC`,
    and the runs' variable `particles` is 1. A conjugate model or a hierarchy has its own method.

    Examples:
        >>> log = pb.as_log(arm=[0, 1, 1], reward=[0, 1, 1], n_arms=2)
        >>> pb.fit(pb.models.BetaBernoulli(2), pb.Auto(), log).attrs["path"]
        'conjugate-beta'
    """

    forgets: ClassVar[bool] = True
    _candidate: ClassVar[Inference | None] = None

    def needs_rows(self, target: Target) -> bool:
        return self._chosen(target).needs_rows(target)

    def lanes(self, target: Target) -> int:
        return self._chosen(target).lanes(target)

    def path(self, target: Target) -> str:
        return self._chosen(target).path(target)

    def init(self, target: Target, key: Array) -> State:
        return self._chosen(target).init(target, key)

    def update(self, target: Target, state: State, observation: Observation) -> State:
        return self._chosen(target).update(target, state, observation)

    def refit(self, target: Target, state: State, rows: Rows, key: Array) -> State:
        return self._chosen(target).refit(target, state, rows, key)

    def extend(self, target: Target, state: State, rows: Rows, first: Array, key: Array) -> State:
        return self._chosen(target).extend(target, state, rows, first, key)

    def draw(self, target: Target, state: State, key: Array) -> Array:
        return self._chosen(target).draw(target, state, key)

    def posterior(self, target: Target, state: State) -> Posterior:
        return self._chosen(target).posterior(target, state)

    def quantities(self, state: State) -> dict[str, Array]:
        return {"particles": state.is_lopsided} if isinstance(state, GuardedState) else {}

    def final_health(
        self, target: Target, state: State, rows: Rows, key: Array
    ) -> dict[str, Array]:
        method = self._chosen(target)
        is_gaussian = jnp.array(True)
        if isinstance(method, Guarded):
            if target.structure.convex:  # It has one mode, and has been checked all along.
                return {}
            is_gaussian = ~state.is_lopsided
            method = method.method
            state = state.gaussian
        posterior = method.posterior(target, state)
        if posterior.log_prob is None or is_conjugate(target):
            return {}
        errors = checks.estimate(posterior, target, rows, key, *checks.IN_A_LOOP)
        return {"failed_checks": (errors.too_large_for_a_loop & is_gaussian).astype(jnp.int32)}

    def sample(
        self, target: Target, state: State, rows: Rows, key: Array, *, chains: int, draws: int
    ) -> Sample:
        method = self._chosen(target)
        if isinstance(method, Conjugate | NUTS | Guarded):
            return method.sample(target, state, rows, key, chains=chains, draws=draws)
        state = method.refit(target, state, rows, fork(key, 0))
        posterior = method.posterior(target, state)
        errors = checks.estimate(posterior, target, rows, fork(key, 2), *checks.IN_A_FIT)
        if self._candidate:  # A sample that fails is thrown away, so it needs no weights.
            rows = replace(rows, count=jnp.where(errors.too_large_for_a_fit, 0, rows.count))
        drawn = sample_of(method, target, state, rows, fork(key, 1), chains, draws)
        failed = errors.too_large_for_a_fit.astype(jnp.int32)
        health = self.health(state) | {"failed_checks": failed}
        return checks.CheckedSample(**vars(replace(drawn, health=health)), errors=errors)

    def _chosen(self, target: Target) -> Inference:
        if self._candidate:
            return self._candidate
        # A loop takes the surest method short of NUTS, if there is one.
        *cheaper, surest = ladder(target)
        method = cheaper[-1] if cheaper else surest
        if isinstance(method, GaussianMethod) and target.blocks.shape[1] <= WIDEST:
            return Guarded(method)
        return method
