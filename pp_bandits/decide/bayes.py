"""The policy made of a model, an inference method and a rule."""

import functools
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pp_bandits.core import validate
from pp_bandits.core.conformance import same_structure
from pp_bandits.core.contracts import Model, Policy, State
from pp_bandits.core.describe import option
from pp_bandits.core.errors import explained
from pp_bandits.core.overrides import overrides
from pp_bandits.core.records import Choice, Context, Observation, Problem
from pp_bandits.core.trees import snapshot
from pp_bandits.decide.rescaling import Rescaling, rescaled
from pp_bandits.decide.rule import (
    CHANCES,
    SPREADS,
    Rule,
    checked_choice,
    draws_needed_for,
    reads_of,
)
from pp_bandits.inference.base import Drawn, Inference
from pp_bandits.inference.belief import Belief
from pp_bandits.kernels.random import fork, seed_key
from pp_bandits.model.conflict import can_conflict, conflicts
from pp_bandits.model.reading import target_to_fit
from pp_bandits.model.rows import Rows
from pp_bandits.model.target import Target

ENOUGH_OF_THE_DRAWS = 0.25


class Probe(NamedTuple):
    """Kept where values may be NaN unseen: a draw from the last refit, and how often they were."""

    theta: Array
    nan_values: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BayesState:
    target: Target
    rows: Rows
    posterior: State
    rows_fitted: Array
    probe: Probe | None = None
    rescaling: Rescaling | None = None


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
        with explained(f"{type(method).__name__}.init"):
            posterior = jax.tree.map(jnp.asarray, method.init(self._counting(target), key))
        rows = target.empty_rows(problem.capacity if method.needs_rows else 0)
        state = BayesState(target, rows, posterior, rows.count)
        found = method.posterior(target, posterior)
        if found.most_draws == 1 and self._reads_spread(target):
            raise ValueError(
                f"{type(self.rule).__name__} reads the posterior's spread, but every draw of "
                f"{type(method).__name__} is the same point"
            )
        if target.is_users or isinstance(found, Drawn) or overrides(method, Inference, "moments"):
            state = replace(state, probe=Probe(jnp.zeros(target.size), rows.count))
        if target.units:
            raw, health = target.empty_rows(problem.capacity), dict(method.health(posterior))
            state = replace(state, rescaling=Rescaling.start(raw, health))
        return state

    def belief(self, state: BayesState, context: Context, key: Array) -> Belief:
        """Return what the rule would be shown.

        Args:
            state: The run's current state.
            context: The round's context.
            key: A JAX random key, for whatever is estimated from draws.
        """
        method, t = self._method(state), state.rows.count
        return Belief(method, state.target, state.posterior, t, context, key)

    def choose_in(self, state: BayesState, context: Context, key: Array) -> Choice:
        return checked_choice(self.rule, self.belief(state, context, fork(key, 0)), fork(key, 1))

    def update(self, state: BayesState, observation: Observation) -> BayesState:
        target, method, row = state.target, self._method(state), observation
        if state.rescaling and (units := target.units):
            row = replace(row, x=units.inputs(row.x))
            state = replace(state, rescaling=state.rescaling.after(target, row))
            row = replace(row, x=units.features(row.x), reward=units.reward(row.x, row.reward))
        if probe := state.probe:
            seen = [target.values(probe.theta, row.x)]
            if overrides(method, Inference, "moments"):
                seen += method.moments(target, state.posterior, row.x, seed_key(0))
            spoilt = jnp.isnan(jnp.stack(seen)).any().astype(jnp.int32)
            state = replace(state, probe=probe._replace(nan_values=probe.nan_values + spoilt))
        posterior = method.update(target, state.posterior, row)
        return replace(state, rows=target.append(state.rows, row), posterior=posterior)

    def refit(self, state: BayesState, key: Array) -> BayesState:
        target, method, first = state.target, self._method(state), state.rows_fitted
        if state.rescaling:
            late = fork(key, 2**31 - 2)
            given = (self._counting(target), method, state.rows, state.posterior, late)
            moved, rescaling, units, rows, posterior = rescaled(state.rescaling, *given)
            target, first = replace(target, units=units), jnp.where(moved, 0, first)
            state = BayesState(target, rows, posterior, first, state.probe, rescaling)
        with explained(name := f"{type(method).__name__}.refit"):
            posterior = method.extend(target, state.posterior, state.rows, first, key)
        same_structure(name, state.posterior, posterior)
        if probe := state.probe:
            # The audit of chances that may round needs a typical point, which one draw is not.
            may_round = target.density.outline.by_chances and not target.density.has("beta")
            n_draws = 1 + 15 * may_round
            thetas = method.posterior(target, posterior).draws(fork(key, 2**31 - 1), n_draws)
            probe = probe._replace(theta=thetas.mean(0))
        return replace(state, posterior=posterior, rows_fitted=state.rows.count, probe=probe)

    def accepts(self, state: BayesState, reward: Array) -> Array:
        return state.target.accepts(reward)

    def health(self, state: BayesState) -> dict[str, Array]:
        counts = dict(self._method(state).health(state.posterior))
        if state.rescaling:
            counts = jax.tree.map(jnp.add, counts, state.rescaling.health)
        return counts | ({"nan_values": state.probe.nan_values} if state.probe else {})

    def final_health(self, state: BayesState, key: Array) -> dict[str, Array]:
        target, method = state.target, self._method(state)
        found, rows = method.posterior(target, state.posterior), target.remembered(state.rows)
        counts = dict(method.final_health(target, state.posterior, rows, key))
        thetas = found.draws(seed_key(0), 9)
        if can_conflict(target):
            counts["prior_conflicts"] = conflicts(target, thetas)
            if not state.probe:
                counts["nan_values"] = jnp.isnan(thetas).any().astype(jnp.int32)
        worth = found.effective_draws
        if not isinstance(worth, float) and (needed := self._counting(target).draws_needed) > 1:
            few = worth < ENOUGH_OF_THE_DRAWS * needed
            matters = (worth > 1.5) | self._reads_spread(target)
            counts["too_few_draws"] = (few & matters).astype(jnp.int32)
        return counts

    def quantities(self, state: BayesState) -> dict[str, Array]:
        return self._method(state).quantities(state.posterior)

    def path(self, problem: Problem) -> str:
        target, method = self._target_and_method(problem)
        return method.path(target)

    def lanes(self, problem: Problem) -> int:
        target, method = self._target_and_method(problem)
        # Quadrature fills a vector by itself, and many runs of it would overflow the cache.
        is_heavy = CHANCES & {*reads_of(self.rule, target.n_arms)}
        return min(method.lanes(target), 16) if is_heavy else method.lanes(target)

    def target(self, problem: Problem) -> Target:
        """Return the model as the inference method is given it.

        Args:
            problem: The problem's sizes.
        """
        sizes = problem.n_arms, problem.n_features, problem.n_arm_features
        discount = None if self.discount in (None, 1) else float(self.discount or 1)
        target = target_to_fit(self.model, *sizes)
        memory: Any = {"discount": discount, "window": self.window, "draws_asked": problem.draws}
        return replace(target, units=snapshot(target.units), **memory)

    def _target_and_method(self, problem: Problem) -> tuple[Target, Inference]:
        target = self.target(problem)
        method = self.inference.specialise(target)
        if reason := method.unsuitable(target):
            raise ValueError(reason)
        if target.memory and not method.forgets:
            raise ValueError(
                f"{type(method).__name__} cannot forget; if its refit starts afresh from the rows "
                "that it is given and honours rows.weight, set forgets = True on it"
            )
        return target, method

    def _method(self, state: BayesState) -> Inference:
        return self.inference.specialise(state.target)

    def _counting(self, target: Target) -> Target:
        """Only a method that keeps a pool of draws asks how many, and so pays to find out."""
        needed = functools.partial(draws_needed_for, self.rule, target.n_arms)
        return replace(target, count_draws=needed)

    def _reads_spread(self, target: Target) -> bool:
        return self.rule.needs_spread and bool(SPREADS & {*reads_of(self.rule, target.n_arms)})


def bayes_states(state: State) -> list[BayesState]:
    """Those in any policy's state, however it wraps them."""
    leaves = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, BayesState))
    return [leaf for leaf in leaves if isinstance(leaf, BayesState)]
