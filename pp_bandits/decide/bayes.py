"""The policy made of a model, an inference method and a rule."""

import functools
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pp_bandits.core import validate
from pp_bandits.core.conformance import is_choice, same_structure
from pp_bandits.core.contracts import Model, Policy, Rule, State
from pp_bandits.core.describe import option
from pp_bandits.core.errors import explained
from pp_bandits.core.records import Choice, Context, Observation, Problem
from pp_bandits.core.settings import changed, is_data, pytree
from pp_bandits.decide.belief import PosteriorBelief, draws_read_by
from pp_bandits.decide.rescaling import Rescaling, rescaled
from pp_bandits.inference.base import Inference, checked_start
from pp_bandits.inference.forgetting import forgetful
from pp_bandits.kernels.random import fork, seed_key
from pp_bandits.model.conflict import can_conflict, conflicts
from pp_bandits.model.reading import target_to_fit
from pp_bandits.model.rows import Rows, vouched_for
from pp_bandits.model.target import Target


class Watch(NamedTuple):
    """Kept where a user's code takes part: a draw from the last refit, and how often it was NaN."""

    theta: Array
    nan_values: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BayesState:
    target: Target
    rows: Rows
    posterior: State
    watch: Watch | None = None
    rescaling: Rescaling | None = None
    draws: int = field(default=0, metadata={"static": True})
    """The problem's, for a method that starts again in new units."""


@pytree("model", "inference", "rule")
@dataclass(frozen=True)
class Bayes(Policy):
    """A policy made of a model, an inference method and a decision rule.

    Args:
        model: One of `pb.models`, or a NumPyro function `model(x, arm, reward=None)` that observes
            the site `reward`. `x` is `[n, n_features]`, and `arm` and `reward` are `[n]`.
        inference: How the posterior is fitted, such as `pb.Laplace()` or `pb.NUTS()`.
        rule: How the posterior becomes an arm, such as `pb.rules.Thompson()`.
        refit_every: The number of observations between refits of the posterior.
        discount: A factor up to 1, by which each new row multiplies the weight of all earlier
            rows, but not the prior's.
        window: The number of latest rows to keep. Give at most one of `discount` and `window`.

    Examples:
        >>> policy = pb.Bayes(pb.models.BetaBernoulli(2), pb.Conjugate(), pb.rules.Thompson())
        >>> runs = pb.simulate(pb.envs.Bernoulli([0.1, 0.9]), {"ts": policy}, steps=100, seeds=8)
        >>> pb.metrics.best_arm_share(runs)["mean"].item() > 0.9
        True
    """

    model: Model
    inference: Inference
    rule: Rule
    _: KW_ONLY
    refit_every: int = 1
    discount: float | None = option(None)
    window: int | None = option(None)

    def __post_init__(self) -> None:
        validate.instance("inference", self.inference, Inference)
        validate.instance("rule", self.rule, Rule)
        validate.whole("refit_every", self.refit_every)
        if self.discount is not None:
            validate.between("discount", self.discount, 1e-6, 1)
        if self.window is not None:
            validate.whole("window", self.window)
            if self.discount is not None:
                raise ValueError("give discount or window, not both")

    def init(self, problem: Problem, key: Array) -> BayesState:
        target, method = self._target_and_method(problem)
        rows = target.empty_rows(problem.capacity if method.needs_rows else 0)
        watch = None
        if target.is_users or not is_data(method):
            watch = Watch(jnp.zeros(target.size), jnp.zeros((), jnp.int32))
        posterior, rescaling = (
            checked_start(method, self._to_start(target, problem.draws), key),
            None,
        )
        if target.units:
            raw = replace(target.empty_rows(problem.capacity), design=None)
            rescaling = Rescaling.start(target.units, raw, dict(method.health(posterior)))
        return BayesState(target, rows, posterior, watch, rescaling, problem.draws)

    def choose_in(self, state: BayesState, context: Context, key: Array) -> Choice:
        belief = self._belief(state, context, fork(key, 0))
        name = f"{type(self.rule).__name__}.choose"
        with explained(name):
            choice = self.rule.choose(belief, fork(key, 1))
        is_choice(name, choice, belief.n_arms)
        return choice

    def update(self, state: BayesState, observation: Observation) -> BayesState:
        target, method, watch = state.target, self._method(state), state.watch
        if rescaling := state.rescaling:
            x, units, rescaling = (
                observation.x,
                rescaling.units,
                rescaling.after(target, observation),
            )
            reward = units.reward(x, observation.reward)
            observation = replace(observation, x=units.features(x), reward=reward)
        if watch:
            seen = [target.values(watch.theta, observation.x)]
            if not is_data(method) and type(method).moments is not Inference.moments:
                seen += method.moments(target, state.posterior, observation.x, seed_key(0))
            spoilt = jnp.isnan(jnp.stack(seen)).any().astype(jnp.int32)
            watch = watch._replace(nan_values=watch.nan_values + spoilt)
        posterior = method.update(target, state.posterior, observation)
        rows = target.append(state.rows, observation)
        return replace(state, rows=rows, posterior=posterior, watch=watch, rescaling=rescaling)

    def refit(self, state: BayesState, key: Array) -> BayesState:
        target, method, watch = state.target, self._method(state), state.watch
        name = f"{type(method).__name__}.refit"
        if state.rescaling:
            fresh, start_key = self._to_start(target, state.draws), fork(key, 2**31 - 2)
            rescaling, rows, posterior = rescaled(
                state.rescaling, fresh, method, state.rows, state.posterior, start_key
            )
            state = replace(state, rows=rows, posterior=posterior, rescaling=rescaling)
        with explained(name):
            posterior = method.refit(target, state.posterior, vouched_for(state.rows), key)
        same_structure(name, state.posterior, posterior)
        if watch:
            # The audit of chances that may round needs a typical point, which one draw is not.
            may_round = target.density.outline.by_chances and not target.density.has("beta")
            theta = method.draws(target, posterior, fork(key, 2**31 - 1), 1 + 15 * may_round).mean(
                0
            )
            watch = watch._replace(theta=jnp.asarray(theta, float))
        return replace(state, posterior=posterior, watch=watch)

    def accepts(self, state: BayesState, reward: Array) -> Array:
        return state.target.accepts(reward)

    def health(self, state: BayesState) -> dict[str, Array]:
        counts = dict(self._method(state).health(state.posterior))
        if state.rescaling:
            counts = jax.tree.map(jnp.add, counts, state.rescaling.health)
        if state.watch:
            counts["nan_values"] = state.watch.nan_values
        return counts

    def path(self, problem: Problem) -> str:
        target, method = self._target_and_method(problem)
        return method.path(target)

    def lanes(self, problem: Problem) -> int:
        target, method = self._target_and_method(problem)
        return method.lanes(target)

    def _closing_health(self, state: BayesState, key: Array) -> dict[str, Array]:
        target, method = state.target, self._method(state)
        counts = method._closing_health(target, state.posterior, vouched_for(state.rows), key)
        if can_conflict(target):
            thetas = method.draws(target, state.posterior, seed_key(0), 9)
            counts = counts | {"prior_conflicts": conflicts(target, thetas)}
        return counts

    @property
    def _learns_only_at_refits(self) -> bool:
        """After `_for_problem`: whether a row changes no choice or count before the next refit."""
        ours = is_data(self) and isinstance(self.model, Target) and not self.model.is_users
        return ours and type(self.inference).update is Inference.update

    def _for_problem(self, problem: Problem) -> Policy:
        target, method = self._target_and_method(problem)
        rule = self.rule._canonical(problem.n_arms) if is_data(self.rule) else self.rule
        # The schedule is the learner's, so it need not shape this policy's program.
        settled = {"model": target, "inference": method, "rule": rule, "refit_every": 1}
        return changed(self, **settled, discount=None, window=None)

    def _to_start(self, target: Target, draws: int) -> Target:
        """Only a method that keeps a pool of draws asks how many, and so pays to find out."""

        @functools.cache
        def count_draws() -> int:
            with explained(f"{type(self.rule).__name__}.choose"):
                return max(draws, draws_read_by(self.rule, target.n_arms))

        return changed(target, count_draws=count_draws)

    def _target_and_method(self, problem: Problem) -> tuple[Target, Inference]:
        sizes = problem.n_arms, problem.n_features, problem.n_arm_features
        target = target_to_fit(self.model, *sizes)
        method = self._remembering.specialise(target)
        if reason := method.unsuitable(target):
            raise ValueError(reason)
        return target, method

    @property
    def _remembering(self) -> Inference:
        return forgetful(self.inference, self.discount, self.window)

    def _belief(
        self, state: BayesState, context: Context, key: Array, draws: int = 0
    ) -> PosteriorBelief:
        method, t = self._method(state), state.rows.count
        units = state.rescaling.units if state.rescaling else None
        return PosteriorBelief(method, state.target, state.posterior, t, context, key, units, draws)

    def _method(self, state: BayesState) -> Inference:
        return self._remembering.specialise(state.target)


def bayes_states(state: State) -> list[BayesState]:
    """Those of users' models in any policy's state, however it wraps them."""
    leaves = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, BayesState))
    return [leaf for leaf in leaves if isinstance(leaf, BayesState) and leaf.target.is_users]
