"""Run a policy one decision at a time."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from pp_bandits.analyse.fit import fit
from pp_bandits.core import health, validate
from pp_bandits.core.contracts import Policy
from pp_bandits.core.records import COLUMNS, Choice, Problem, blank_rows, padded_rows
from pp_bandits.core.settings import identity
from pp_bandits.decide.wrapper import bayes_within
from pp_bandits.io import netcdf
from pp_bandits.io.files import PathLike
from pp_bandits.io.logs import as_log, checked_log
from pp_bandits.run.history import history_columns
from pp_bandits.run.learner import Prepared, prepare
from pp_bandits.run.requests import Form
from pp_bandits.run.saved_policy import compare_records, policy_record
from pp_bandits.run.stepwise import Stepwise

FIRST_CAPACITY, GROWTH = 8192, 4


class Agent:
    """A policy with its state, which makes real decisions one at a time or in batches.

    Choices and updates need not alternate or keep any order, and threads may share an agent. The
    state is a pure function of the policy, the seed and the log. That is how the agent outgrows its
    buffers and follows an edit to the policy's code, and why a saved or copied agent is only its
    log.

    Args:
        policy: The policy to run.
        n_arms: The number of arms.
        n_features: The length of a context `x`.
        seed: The seed of all the agent's randomness.
        propensity_draws: For a policy that states no probabilities, such as Thompson sampling, the
            number of repeats of each choice from which they are estimated.
        arm_names: A name for each arm, `[n_arms]`.
        feature_names: A name for each entry of `x`, `[n_features]`, which may be followed by one
            for each arm feature.
        n_arm_features: The length of each arm's `arm_x`.
        history: An earlier log to start from. It may know fewer arms.

    Examples:
        >>> policy = pb.Bayes(pb.models.BetaBernoulli(2), pb.Conjugate(), pb.rules.Thompson())
        >>> agent = pb.Agent(policy, n_arms=2)
        >>> for _ in range(50):
        ...     choice = agent.choose()
        ...     agent.update(None, choice.arm, reward=choice.arm == 1, prob=choice.prob)
        >>> agent.choose().arm, agent.log.sizes["step"]
        (1, 50)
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
        n_arm_features: int = 0,
        history: xr.Dataset | None = None,
    ) -> None:
        self._policy = policy
        self._seed = validate.whole("seed", seed, low=0, high=2**32 - 1)
        self._draws = validate.whole("propensity_draws", propensity_draws, high=10**6)
        n_features = validate.whole("n_features", n_features, low=0)
        of_arms = validate.whole("n_arm_features", n_arm_features, low=0)
        arms = validate.names("arm_names", arm_names, validate.whole("n_arms", n_arms), "")
        features = validate.row_names("feature_names", feature_names, n_features, of_arms)
        self._form, self._masked = Form(arms, features, of_arms), False
        self._n_rows = self._n_choices = 0
        self._columns = vars(blank_rows(len(features), FIRST_CAPACITY, dtype=np.float64))
        if earlier := history_columns(history, arms, features):
            self._append(earlier)
        self._n_history = self._n_rows
        self._health: dict[str, int] = {}
        self._lock = threading.RLock()
        self._steps: Stepwise | None = None
        self._prepared = self._prepare()
        Stepwise(self._prepared.learner, self._seed)

    def choose(
        self,
        x: ArrayLike | None = None,
        *,
        available: ArrayLike | None = None,
        arm_x: ArrayLike | None = None,
    ) -> Choice:
        """Choose an arm for one context, or for each of a batch of `n`.

        Args:
            x: The context, `[n_features]` or `[n, n_features]`; None if there are no features.
            available: A mask of the arms that may be chosen, `[n_arms]` or `[n, n_arms]`.
            arm_x: Each arm's features, `[n_arms, n_arm_features]` or `[n, n_arms, n_arm_features]`.

        Returns:
            A `pb.Choice`, whose `arm` and `prob` are scalars, or `[n]` for a batch.
        """
        contexts, single = self._form.contexts(x, available, arm_x)
        with self._lock:
            masked = self._masked or available is not None
            arms, probs = self._current(masked).choose(contexts, self._n_choices, self._draws)
            self._n_choices, self._masked = self._n_choices + len(arms), masked
        return Choice(arm=int(arms[0]), probs=probs[0]) if single else Choice(arm=arms, probs=probs)

    def update(
        self,
        x: ArrayLike | None,
        arm: ArrayLike,
        reward: ArrayLike,
        *,
        prob: ArrayLike | None = None,
        arm_x: ArrayLike | None = None,
    ) -> None:
        """Learn from one outcome, or from a batch of `n`. If any row is refused, none is taken.

        Args:
            x: The context, `[n_features]` or `[n, n_features]`; None if there are no features.
            arm: The arm that was chosen, as its position or its name: one, or `[n]`.
            reward: Its reward: a scalar, or `[n]`.
            prob: The choice's `prob`, which off-policy estimates need: a scalar, or `[n]`.
            arm_x: The chosen arm's features, `[n_arm_features]` or `[n, n_arm_features]`.
        """
        new = self._form.rows(x, arm, reward, prob, arm_x)
        with self._lock:
            # Whatever next reads the state looks for an edit, so only a refusal needs to here.
            try:
                self._take(self._steps or self._current(), new)
            except ValueError:
                self._take(self._current(), new)

    @property
    def log(self) -> xr.Dataset:
        """The history and every update so far, for `pb.fit`, `pb.estimate` or `pb.replay`."""
        form = self._form
        with self._lock:
            log = as_log(
                **self._rows(),
                n_arms=len(form.arm_names),
                arm_names=form.arm_names,
                feature_names=form.feature_names,
            )
            marks = {"n_arm_features": form.n_arm_features, "masked": int(self._masked)}
        return log.assign_attrs({name: mark for name, mark in marks.items() if mark})

    @property
    def winner(self) -> int:
        """The arm that has won a `pb.Trial`, and is chosen from then on; else -1."""
        with self._lock:
            return self._current().winner()

    @property
    def health(self) -> dict[str, int]:
        """Diagnostic counts by name, such as `failed_fits`."""
        with self._lock:
            self._current()
            return dict(self._health)

    def posterior(self) -> xr.DataTree:
        """`pb.fit` of the policy's model to the whole log, rows since the last refit included."""
        if not (bayes := bayes_within(self._policy)):
            raise ValueError(
                f"{type(self._policy).__name__} has no model of its log, and so no posterior; "
                "to wrap a pb.Bayes, subclass pb.policies.Wrapper"
            )
        return fit(bayes.model, bayes._remembering, self.log, seed=self._seed)

    def save(self, path: PathLike) -> None:
        """Write the agent atomically, as netCDF.

        Args:
            path: The file to write. An existing one is replaced.
        """
        with self._lock:
            attrs = self._record() | {
                "seed": self._seed,
                "propensity_draws": self._draws,
                "choices_made": self._n_choices,
                "history_rows": self._n_history,
            }
            netcdf.save(self.log.assign_attrs(attrs), path)

    @classmethod
    def load(cls, path: PathLike, policy: Policy) -> Self:
        """Carry on from a saved agent.

        Args:
            path: The file that `save` wrote.
            policy: The agent's policy, which the file does not hold. Another model or prior is
                refused, and any other change gives a warning.
        """
        log = netcdf.load(path)
        if not isinstance(log, xr.Dataset) or "agent_policy" not in log.attrs:
            raise ValueError(f"{path} is not a saved agent")
        of_arms, first = (int(log.attrs.get(n, 0)) for n in ("n_arm_features", "history_rows"))
        n_features = log["x"].shape[1] - of_arms
        # Only where they are used, for a subclass whose constructor does not take them.
        extras: dict[str, Any] = {"n_arm_features": of_arms} if of_arms else {}
        extras |= {"history": log.isel(step=slice(first))} if first else {}
        agent = cls(
            policy,
            n_arms=log.sizes["arm_name"],
            n_features=n_features,
            seed=log.attrs["seed"],
            propensity_draws=log.attrs["propensity_draws"],
            arm_names=log["arm_name"].values.tolist(),
            feature_names=log["feature"].values.tolist(),
            **extras,
        )
        compare_records(path, log.attrs, agent._record())
        rows = checked_log(log.isel(step=slice(first, None)))
        agent._append({name: rows[name].values for name in COLUMNS})
        agent._n_choices, agent._masked = int(log.attrs["choices_made"]), "masked" in log.attrs
        agent._current()
        return agent

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            columns = {name: column.copy() for name, column in self._columns.items()}
            kept = {k: v for k, v in vars(self).items() if k not in ("_lock", "_prepared")}
            return kept | {"_columns": columns, "_steps": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    @property
    def _problem(self) -> Problem:
        return Problem(
            n_arms=len(self._form.arm_names),
            n_features=len(self._form.feature_names),
            capacity=len(self._columns["arm"]),
            n_arm_features=self._form.n_arm_features,
        )

    def _rows(self, start: int = 0, stop: int | None = None) -> dict[str, Any]:
        span = slice(start, self._n_rows if stop is None else stop)
        return {name: column[span] for name, column in self._columns.items()}

    def _record(self) -> dict[str, Any]:
        problem = replace(self._problem, capacity=FIRST_CAPACITY)
        return policy_record(self._policy, prepare(self._policy, problem).learner)

    def _probabilities_on(self, log: xr.Dataset, draws: int) -> NDArray[Any]:
        """Each arm's chance in each row of a log, which leaves the agent as it is."""
        own, arms = self._form.arm_names, log["arm_name"].values.tolist()
        if len(arms) != len(own):
            raise ValueError(f"the agent's arms are {own}, but the log's are {arms}")
        validate.same_order("arms", own, arms)
        validate.same_order("features", self._form.feature_names, log["feature"].values.tolist())
        contexts = self._form.contexts(log["x"].values, None, None)[0]
        with self._lock:
            return self._current().choose(contexts, 0, draws, replaying=True)[1]

    def _prepare(self, masked: bool = False) -> Prepared:
        history = self._rows(0, self._n_history) if self._n_history else None
        return prepare(self._policy, self._problem, masked=masked or self._masked, history=history)

    def _current(self, masked: bool = False) -> Stepwise:
        """The state under the policy as it is now. A user's code is traced to see if it changed."""
        if self._steps and masked <= self._masked and self._prepared.is_current(self._policy):
            return self._steps
        prepared = self._prepare(masked)
        if self._steps and identity(prepared.learner) == identity(self._prepared.learner):
            self._prepared = prepared
            return self._steps
        self._steps, self._prepared = None, prepared
        steps = Stepwise(prepared.learner, self._seed)
        steps.require_support(self._rows()["reward"])
        self._feed(steps, self._rows(self._n_history), 0)
        return steps

    def _append(self, new: dict[str, Any]) -> None:
        first, end = self._n_rows, self._n_rows + len(new["arm"])
        while end > (room := len(self._columns["arm"])):
            self._columns = vars(padded_rows(self._rows(), GROWTH * room, np.float64))
        for name, column in self._columns.items():
            column[first:end] = new[name]
        self._n_rows = end

    def _take(self, steps: Stepwise, new: dict[str, Any]) -> None:
        steps.require_support(new["reward"])
        # Cleared first, so that after an interruption the state is rebuilt from the log.
        self._steps, first = None, self._n_rows
        self._append(new)
        try:
            self._feed(steps, new, first) if steps.problem == self._problem else self._current()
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
