"""Run a policy one decision at a time."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from pp_bandits.analyse.fit import fit
from pp_bandits.core import health, validate
from pp_bandits.core.contracts import Policy
from pp_bandits.core.records import COLUMNS, Choice, Problem, blank_rows, padded_rows
from pp_bandits.core.runtime import precision
from pp_bandits.core.settings import identity, is_data
from pp_bandits.decide.bayes import Bayes
from pp_bandits.io import netcdf
from pp_bandits.io.files import PathLike
from pp_bandits.io.logs import as_log, checked_columns
from pp_bandits.run.learner import prepare
from pp_bandits.run.saved_policy import compare_records, policy_record
from pp_bandits.run.stepwise import Stepwise

FIRST_CAPACITY, GROWTH = 8192, 4


class Agent:
    """A policy with its state. Choices and updates need not alternate or keep any order.

    The state is a pure function of the policy, the seed and the log. That is how the agent outgrows
    its buffers and follows an edit to the policy's code, and why a saved or copied agent is only
    its log. Threads may share an agent.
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
        self._seed = validate.whole("seed", seed, low=0, high=2**32 - 1)
        self._draws = validate.whole("propensity_draws", propensity_draws, high=10**6)
        self._arm_names = validate.names("arm_names", arm_names, n_arms, "")
        self._feature_names = validate.names("feature_names", feature_names, n_features, "x")
        self._n_rows = self._n_choices = 0
        self._columns = vars(blank_rows(n_features, FIRST_CAPACITY, dtype=np.float64))
        self._health: dict[str, int] = {}
        self._lock = threading.RLock()
        self._steps: Stepwise | None = None
        Stepwise(prepare(policy, self._problem).learner, self._seed)

    def choose(self, x: ArrayLike | None = None) -> Choice:
        """The `.arm` and its `.prob` for one context, or arrays of them for `[n, n_features]`."""
        single = np.ndim(x) < 2  # type: ignore[arg-type]
        contexts = self._contexts(x, 1)
        with self._lock:
            arms, probs = self._current().choose(contexts, self._n_choices, self._draws)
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
        """Learn from one outcome or a batch. If any row is refused, none is taken.

        An arm is its position, or its name as text.
        """
        arm = np.atleast_1d(validate.arm_positions(arm, self._arm_names))
        contexts = self._contexts(x, len(arm))
        new = checked_columns(contexts, arm, np.atleast_1d(reward), prob, self._arm_names)
        with self._lock:
            # Whatever next reads the state looks for an edit, so only a refusal needs to here.
            try:
                self._take(self._steps or self._current(), new)
            except ValueError:
                self._take(self._current(), new)

    @property
    def log(self) -> xr.Dataset:
        """Every update so far, for `pb.fit` or `pb.replay`."""
        with self._lock:
            return as_log(
                **self._rows(),
                n_arms=self._n_arms,
                arm_names=self._arm_names,
                feature_names=self._feature_names,
            )

    @property
    def health(self) -> dict[str, int]:
        """Counts of things gone wrong, by name."""
        with self._lock:
            self._current()
            return dict(self._health)

    def posterior(self) -> xr.DataTree:
        """`pb.fit` of the policy's model to the whole log, rows since the last refit included."""
        if not isinstance(self._policy, Bayes):
            raise ValueError(f"{type(self._policy).__name__} has no model, and so no posterior")
        return fit(self._policy.model, self._policy.inference, self.log, seed=self._seed)

    def save(self, path: PathLike) -> None:
        """Write the agent atomically, as netCDF."""
        with self._lock:
            attrs = self._record() | {
                "seed": self._seed,
                "propensity_draws": self._draws,
                "choices_made": self._n_choices,
            }
            netcdf.save(self.log.assign_attrs(attrs), path)

    @classmethod
    def load(cls, path: PathLike, policy: Policy) -> Self:
        """Carry on from a saved agent. Another model or prior is refused; other changes warn."""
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
        compare_records(path, log.attrs, agent._record())
        agent.update(**{name: log[name].values for name in COLUMNS})
        agent._n_choices = int(log.attrs["choices_made"])
        return agent

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            columns = {name: column.copy() for name, column in self._columns.items()}
            kept = {
                k: v for k, v in vars(self).items() if k not in ("_lock", "_prepared", "_known_as")
            }
            return kept | {"_columns": columns, "_steps": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    @property
    def _problem(self) -> Problem:
        capacity = len(self._columns["arm"])
        return Problem(n_arms=self._n_arms, n_features=self._n_features, capacity=capacity)

    def _rows(self) -> dict[str, Any]:
        return {name: column[: self._n_rows] for name, column in self._columns.items()}

    def _record(self) -> dict[str, Any]:
        problem = replace(self._problem, capacity=FIRST_CAPACITY)
        return policy_record(self._policy, prepare(self._policy, problem).learner)

    def _probabilities_on(self, log: xr.Dataset, draws: int) -> NDArray[Any]:
        """Each arm's chance in each row of a log, which leaves the agent as it is."""
        arms = log["arm_name"].values.tolist()
        if len(arms) != self._n_arms:
            raise ValueError(f"the agent's arms are {self._arm_names}, but the log's are {arms}")
        validate.same_order("arms", self._arm_names, arms)
        validate.same_order("features", self._feature_names, log["feature"].values.tolist())
        contexts = self._contexts(log["x"].values, 0)
        with self._lock:
            return self._current().choose(contexts, 0, draws, replaying=True)[1]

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

    def _current(self) -> Stepwise:
        """The state under the policy as it is now. A user's code is traced to see if it changed."""
        prepared = None if is_data(self._policy) else prepare(self._policy, self._problem)
        known_as = identity(prepared.learner if prepared else self._policy), precision()
        if self._steps is None or known_as != self._known_as:
            self._steps, self._prepared = None, prepared or prepare(self._policy, self._problem)
            self._known_as: Any = known_as
            steps = Stepwise(self._prepared.learner, self._seed)
            steps.require_support(self._rows()["reward"])
            self._feed(steps, self._rows(), 0)
            return steps
        self._prepared = prepared or self._prepared
        return self._steps

    def _take(self, steps: Stepwise, new: dict[str, Any]) -> None:
        steps.require_support(new["reward"])
        first, end = self._n_rows, self._n_rows + len(new["arm"])
        # Cleared first, so that after an interruption the state is rebuilt from the log.
        self._steps, outgrown = None, end > self._problem.capacity
        while end > self._problem.capacity:
            room = GROWTH * self._problem.capacity
            self._columns = vars(padded_rows(self._rows(), room, np.float64))
        for name, column in self._columns.items():
            column[first:end] = new[name]
        self._n_rows = end
        try:
            self._current() if outgrown else self._feed(steps, new, first)
        except ValueError:
            self._n_rows = first
            raise

    def _feed(self, steps: Stepwise, rows: dict[str, Any], first: int) -> None:
        counts = steps.feed(rows)
        # An audit whenever the rows have doubled costs a bounded share of the work.
        if self._prepared.targets and self._n_rows.bit_length() > first.bit_length():
            self._prepared.audit_after(steps.evidence())
        self._steps, before, self._health = steps, self._health, counts
        worse = [kind for kind, count in counts.items() if count > before.get(kind, 0)]
        health.warn(
            "the agent", [f"has new {', '.join(worse)}; see agent.health"] * bool(worse), worse
        )
