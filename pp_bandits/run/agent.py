"""Run a policy one decision at a time."""

import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from pp_bandits.analyse.fit import fit
from pp_bandits.core import validate
from pp_bandits.core.contracts import Choice, Policy, Problem, State
from pp_bandits.core.errors import HealthWarning
from pp_bandits.core.settings import describe, provenance
from pp_bandits.decide.bayes import Bayes
from pp_bandits.io import netcdf
from pp_bandits.io.files import PathLike
from pp_bandits.io.logs import as_log, checked_columns, padded_rows
from pp_bandits.model.target import same_signature, target_for
from pp_bandits.run.check import check_policy
from pp_bandits.run.stepwise import CHUNK, stepwise_for

FIRST_CAPACITY, GROWTH = 8192, 4


class Agent:
    """A policy with its state. Choices and updates need not alternate or keep any order.

    The state is a pure function of the seed and the log. That is how the agent outgrows its
    buffers, and why a saved agent is only its log: loading feeds that to the policy again.
    """

    def __init__(
        self,
        policy: Policy,
        *,
        n_arms: int,
        n_features: int = 0,
        seed: int = 0,
        propensity_draws: int = 2000,
        arm_names: Sequence[str] | None = None,
        feature_names: Sequence[str] | None = None,
    ) -> None:
        self._policy = policy
        self._n_arms = validate.whole("n_arms", n_arms)
        self._n_features = validate.whole("n_features", n_features, low=0)
        self._seed = np.uint32(validate.whole("seed", seed, low=0, high=2**32 - 1))
        self._draws = validate.whole("propensity_draws", propensity_draws, high=10**6)
        self._arm_names = validate.names("arm_names", arm_names, n_arms, "")
        self._feature_names = validate.names("feature_names", feature_names, n_features, "x")
        self._n_rows = self._n_choices = 0
        self._columns = _grown({"x": np.zeros((0, n_features))}, FIRST_CAPACITY)
        self._state: tuple[State] | None = None
        self._health: dict[str, int] = {}
        check_policy(policy, self._problem)
        self._programs = stepwise_for(policy, self._problem)

    def choose(self, x: ArrayLike | None = None) -> Choice:
        """The `.arm` and its `.prob` for one context, or arrays of them for `[n, n_features]`."""
        single = np.ndim(x) < 2  # type: ignore[arg-type]
        contexts = self._contexts(x, 1)
        state = self._current()
        arms, probs = self._programs.choose(
            state, contexts, self._n_choices, self._seed, self._draws
        )
        self._n_choices += len(arms)
        return Choice(arm=int(arms[0]), probs=probs[0]) if single else Choice(arm=arms, probs=probs)

    def update(
        self,
        x: ArrayLike | None,
        arm: ArrayLike,
        reward: ArrayLike,
        *,
        prob: ArrayLike | None = None,
    ) -> None:
        """Learn from one outcome or a batch. If any row is refused, none is taken."""
        arm, reward = np.atleast_1d(arm), np.atleast_1d(reward)
        new = checked_columns(self._contexts(x, len(arm)), arm, reward, prob, self._n_arms)
        state = self._current()
        self._programs.require_support(state, new["reward"])

        first, end = self._n_rows, self._n_rows + len(arm)
        # Cleared first, so that after an interruption the state is rebuilt from the log.
        self._state, outgrown = None, end > self._problem.capacity
        while end > self._problem.capacity:
            self._columns = _grown(self._columns, GROWTH * self._problem.capacity)
        for name, column in self._columns.items():
            column[first:end] = new[name]
        self._n_rows = end
        if not outgrown:
            self._feed(state, first)

    @property
    def log(self) -> xr.Dataset:
        """Every update so far, for `pb.fit` or `pb.replay`."""
        return as_log(
            **_cut(self._columns, 0, self._n_rows),
            n_arms=self._n_arms,
            arm_names=self._arm_names,
            feature_names=self._feature_names,
        )

    @property
    def health(self) -> dict[str, int]:
        """Counts of things gone wrong, by name."""
        self._current()
        return dict(self._health)

    def posterior(self) -> xr.DataTree:
        """`pb.fit` of the policy's model to the whole log, rows since the last refit included."""
        if not isinstance(self._policy, Bayes):
            raise ValueError(f"{type(self._policy).__name__} has no model, and so no posterior")
        return fit(self._policy.model, self._policy.inference, self.log, seed=int(self._seed))

    def save(self, path: PathLike) -> None:
        """Write the agent atomically, as netCDF."""
        attrs = provenance() | {
            "agent_policy": describe(self._policy),
            "policy_class": type(self._policy).__name__,
            "model_signature": self._signature(),
            "seed": int(self._seed),
            "propensity_draws": self._draws,
            "choices_made": self._n_choices,
        }
        netcdf.save(self.log.assign_attrs(attrs), path)

    @classmethod
    def load(cls, path: PathLike, policy: Policy) -> Self:
        """Carry on from a saved agent. The policy must have the same model and prior."""
        log = netcdf.load(path)
        if not isinstance(log, xr.Dataset) or "agent_policy" not in log.attrs:
            raise ValueError(f"{path} is not a saved agent")
        agent = cls(
            policy,
            n_arms=log.sizes["arm_name"],
            n_features=log["x"].shape[1],
            seed=log.attrs["seed"],
            propensity_draws=log.attrs["propensity_draws"],
            arm_names=log["arm_name"].values.tolist(),
            feature_names=log["feature"].values.tolist(),
        )
        if log.attrs["policy_class"] != type(policy).__name__ or not same_signature(
            np.atleast_1d(log.attrs["model_signature"]), agent._signature()
        ):
            raise ValueError(
                f"{path} was saved under another policy, model or prior: "
                f"{log.attrs['agent_policy']}"
            )
        agent.update(
            *(log[name].values for name in ("x", "arm", "reward")), prob=log["prob"].values
        )
        agent._n_choices = int(log.attrs["choices_made"])
        return agent

    @property
    def _problem(self) -> Problem:
        capacity = len(self._columns["arm"])
        return Problem(n_arms=self._n_arms, n_features=self._n_features, capacity=capacity)

    def _signature(self) -> NDArray[np.float64]:
        if not isinstance(self._policy, Bayes):
            return np.zeros(1)
        return target_for(self._policy.model, self._n_arms, self._n_features).signature

    def _contexts(self, x: ArrayLike | None, n_rows: int) -> NDArray[np.float64]:
        if x is None or (np.ndim(x) == 1 and np.size(x) == 0):
            x = np.zeros((n_rows, 0))
        # A pandas table or row has names, which must not contradict the positions.
        names = getattr(x, "columns", None) if np.ndim(x) == 2 else getattr(x, "index", None)
        if isinstance(names, pd.Index):
            validate.same_order("features", self._feature_names, list(map(str, names)))
        contexts = validate.numbers("x", np.atleast_2d(x), 2)
        if contexts.shape[1] != self._n_features:
            raise ValueError(
                f"x has {contexts.shape[1]} features, but the agent has {self._n_features}"
            )
        return contexts

    def _current(self) -> State:
        if self._state is None:
            self._programs = stepwise_for(self._policy, self._problem)
            self._feed(self._programs.start(self._seed), 0)
        assert self._state is not None
        return self._state[0]

    def _feed(self, state: State, first: int) -> None:
        for start in range(first, max(first + 1, self._n_rows), CHUNK):
            count = min(CHUNK, self._n_rows - start)
            rows = padded_rows(_cut(self._columns, start, count), CHUNK)
            state, health = self._programs.feed(state, rows, start, count, self._seed)
        self._state = (state,)
        before, self._health = self._health, {kind: int(n) for kind, n in health.items()}
        if worse := [kind for kind, n in self._health.items() if n > before.get(kind, 0)]:
            warnings.warn(
                f"the agent has new {', '.join(worse)}; see agent.health",
                HealthWarning,
                stacklevel=3,
            )


def _cut(columns: dict[str, Any], start: int, count: int) -> dict[str, Any]:
    return {name: column[start : start + count] for name, column in columns.items()}


def _grown(columns: dict[str, Any], capacity: int) -> dict[str, Any]:
    columns = {name: np.zeros(0) for name in ("arm", "reward", "prob")} | columns
    return {name: np.resize(old, (capacity, *old.shape[1:])) for name, old in columns.items()}
