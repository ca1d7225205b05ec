"""The policy made of a model, an inference method and a rule."""

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pp_bandits.core import validate
from pp_bandits.core.conformance import same_structure
from pp_bandits.core.contracts import Model, Policy, State
from pp_bandits.core.describe import option
from pp_bandits.core.errors import explained
from pp_bandits.core.records import Choice, Context, Observation, Problem
from pp_bandits.decide.rule import Rule, checked_choice
from pp_bandits.inference.base import Drawn, Inference
from pp_bandits.inference.belief import Belief
from pp_bandits.inference.mirrored import Mirrored
from pp_bandits.inference.posterior import Posterior
from pp_bandits.kernels import select
from pp_bandits.kernels.random import fork, seed_key
from pp_bandits.model.conflict import DRAWS_FOR_CONFLICTS, can_conflict, conflicts
from pp_bandits.model.reading import target_for
from pp_bandits.model.rows import Rows
from pp_bandits.model.target import Target
from pp_bandits.units.method import with_units
from pp_bandits.units.regression import standard_target

ENOUGH_OF_THE_DRAWS = 0.25
DRAWS_FOR_A_TYPICAL_POINT = 16
PROBE_STREAM = int(np.iinfo(np.int32).max)
"""A method numbers the streams under a refit's key from 0, so the probe takes the last."""


class Probe(NamedTuple):
    """Kept where values may be NaN unseen: a draw from the last refit, and how often they were."""

    theta: Array
    nan_values: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BayesState:
    """`posterior` is the inference method's own state, as of the first `rows_fitted` rows."""

    target: Target
    rows: Rows
    posterior: State
    rows_fitted: Array
    probe: Probe | None = None
    lower_is_better: bool = field(default=False, metadata={"static": True})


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
        target = self.target(problem)
        name = type(self.inference).__name__
        if target.memory and not self.inference.forgets:
            raise ValueError(
                f"{name} cannot forget; if its refit starts afresh from the rows that it is given "
                "and honours rows.weight, set forgets = True on it"
            )
        method = with_units(
            self.inference, target, capacity=problem.capacity, n_arm_features=problem.n_arm_features
        )
        with explained(f"{name}.init"):
            posterior = jax.tree.map(jnp.asarray, method.init(target, key))
        rows = target.empty_rows(problem.capacity if method.needs_rows(target) else 0)
        state = BayesState(
            target=target,
            rows=rows,
            posterior=posterior,
            rows_fitted=rows.count,
            lower_is_better=problem.lower_is_better or self.lower_is_better,
        )
        if target.needs_audit or isinstance(self.posterior(state), Drawn):
            probe = Probe(theta=jnp.zeros(target.size), nan_values=jnp.int32(0))
            state = replace(state, probe=probe)
        return state

    def posterior(self, state: BayesState) -> Posterior:
        """Return the posterior as of the last refit.

        Args:
            state: The run's current state.
        """
        return self._method(state).posterior(state.target, state.posterior)

    def belief(self, state: BayesState, context: Context, key: Array) -> Belief:
        """Return what the rule would be shown.

        Args:
            state: The run's current state.
            context: The round's context.
            key: A JAX random key, for whatever is estimated from draws.
        """
        posterior = self.posterior(state)
        return Belief(
            Mirrored(posterior) if state.lower_is_better else posterior,
            replace(state.target, lower_is_better=state.lower_is_better),
            context,
            t=state.rows.count,
            key=key,
            needs_spread=self.rule.needs_spread,
        )

    def choose_in(self, state: BayesState, context: Context, key: Array) -> Choice:
        belief = self.belief(state, context, fork(key, 0))
        return checked_choice(self.rule, belief, fork(key, 1))

    def recommend(self, state: BayesState, context: Context, key: Array) -> Array:
        belief = self.belief(state, context, fork(key, 0))
        return select.any_best(belief.rewards, fork(key, 1), belief.available)

    def update(self, state: BayesState, observation: Observation) -> BayesState:
        target = state.target
        if probe := state.probe:
            is_spoilt = jnp.isnan(target.values(probe.theta, observation.x)).any()
            nan_values = probe.nan_values + is_spoilt.astype(jnp.int32)
            state = replace(state, probe=probe._replace(nan_values=nan_values))
        posterior = self._method(state).update(target, state.posterior, observation)
        return replace(state, rows=target.append(state.rows, observation), posterior=posterior)

    def refit(self, state: BayesState, key: Array) -> BayesState:
        name = f"{type(self.inference).__name__}.refit"
        with explained(name):
            posterior = self._method(state).extend(
                state.target, state.posterior, state.rows, state.rows_fitted, key
            )
        same_structure(name, state.posterior, posterior)
        state = replace(state, posterior=posterior, rows_fitted=state.rows.count)
        if probe := state.probe:
            theta = self._point_to_probe(state, fork(key, PROBE_STREAM))
            state = replace(state, probe=probe._replace(theta=theta))
        return state

    def accepts(self, state: BayesState, reward: Array) -> Array:
        return state.target.accepts(reward)

    def health(self, state: BayesState) -> dict[str, Array]:
        counts = dict(self._method(state).health(state.posterior))
        if state.probe:
            counts["nan_values"] = state.probe.nan_values
        return counts

    def final_health(self, state: BayesState, key: Array) -> dict[str, Array]:
        target = state.target
        rows = target.remembered(state.rows)
        counts = dict(self._method(state).final_health(target, state.posterior, rows, key))
        posterior = self.posterior(state)
        thetas = posterior.draws(seed_key(0), DRAWS_FOR_CONFLICTS)
        if can_conflict(target):
            counts["prior_conflicts"] = conflicts(target, thetas)
        if not state.probe:
            mean, sd = posterior.moments(target, target.density.probe.x[0], key)
            is_spoilt = jnp.isnan(thetas).any() | jnp.isnan(mean + sd).any()
            counts["nan_values"] = is_spoilt.astype(jnp.int32)
        if target.draws_needed > 1 and not isinstance(worth := posterior.effective_draws, float):
            are_few = worth < ENOUGH_OF_THE_DRAWS * target.draws_needed
            # One point is no failed sample, but a method that is meant to give one.
            is_meant = (worth < 1.5) & (posterior.most_draws == 1 or not self.rule.needs_spread)
            counts["too_few_draws"] = (are_few & ~is_meant).astype(jnp.int32)
        return counts

    def quantities(self, state: BayesState) -> dict[str, Array]:
        return self._method(state).quantities(state.posterior)

    def path(self, problem: Problem) -> str:
        return self.inference.path(standard_target(self.target(problem)))

    def lanes(self, problem: Problem) -> int:
        return self.inference.lanes(standard_target(self.target(problem)))

    def target(self, problem: Problem) -> Target:
        """Return the model as a density, with this policy's settings.

        Args:
            problem: The problem's sizes.
        """
        return replace(
            target_for(self.model, problem.n_arms, problem.n_features, to_fit=True),
            discount=None if self.discount is None or self.discount == 1 else float(self.discount),
            window=self.window,
            refit_every=self.refit_every,
            draws_asked=problem.draws,
            draws_needed=max(problem.draws, self.rule.draws_needed),
        )

    def _method(self, state: BayesState) -> Inference:
        return with_units(self.inference, state.target)

    def _point_to_probe(self, state: BayesState, key: Array) -> Array:
        """The audit of chances that may round needs a typical point, which one draw is not."""
        density = state.target.density
        may_round = density.outline.by_chances and not density.has("beta")
        n_draws = DRAWS_FOR_A_TYPICAL_POINT if may_round else 1
        return self.posterior(state).draws(key, n_draws).mean(0)


def bayes_states(state: State) -> list[BayesState]:
    """Those in any policy's state, however it wraps them."""
    leaves = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, BayesState))
    return [leaf for leaf in leaves if isinstance(leaf, BayesState)]
