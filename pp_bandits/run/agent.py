"""Run a policy one decision at a time."""

import secrets
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from pp_bandits.analyse.fit import fit_as_asked
from pp_bandits.analyse.fitting import Request
from pp_bandits.core import health, validate
from pp_bandits.core.contracts import Policy
from pp_bandits.core.digits import Precision, has_outgrown, working_in
from pp_bandits.core.records import (
    COLUMNS,
    ENDINGS,
    REASONS,
    Choice,
    Columns,
    Problem,
    blank_rows,
    padded_rows,
)
from pp_bandits.core.runtime import small_work
from pp_bandits.core.trees import identity
from pp_bandits.decide.wrapper import bayes_within
from pp_bandits.inference.posterior import DRAWS_FOR_CHANCES
from pp_bandits.io import netcdf
from pp_bandits.io.files import PathLike
from pp_bandits.io.logs import as_log, checked_log, encoded, propensities_matter
from pp_bandits.model.audit import SaturationError
from pp_bandits.run.agent_file import compare_records, policy_record, write_agent
from pp_bandits.run.learner import Prepared, prepare
from pp_bandits.run.requests import AgentTerms
from pp_bandits.run.stepwise import Stepwise, Turn

FIRST_CAPACITY = 8192
GROWTH = 4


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
        seed: A seed, to make the agent's choices repeat exactly. By default each takes fresh
            entropy, as real allocations must.
        propensity_draws: For a policy that states no probabilities, such as Thompson sampling, the
            number of repeats of each choice from which they are estimated.
        arm_names: A name for each arm, `[n_arms]`.
        feature_names: A name for each entry of `x`, `[n_features]`, which may be followed by one
            for each arm feature.
        n_arm_features: The length of each arm's `arm_x`.
        history: An earlier log to start from. It may know fewer arms. If it was read from a table,
            the agent encodes raw columns as it was encoded.
        like: A log or an environment from `pb.tables`, whose encoding to take in place of that.

    Examples:
        >>> policy = pb.Bayes(pb.models.BetaBernoulli(2), pb.Conjugate(), pb.rules.Thompson())
        >>> agent = pb.Agent(policy, n_arms=2, seed=0)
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
        seed: int | None = None,
        propensity_draws: int = 2000,
        arm_names: Sequence[str] | None = None,
        feature_names: Sequence[str] | None = None,
        n_arm_features: int = 0,
        history: xr.Dataset | None = None,
        like: Any = None,
    ) -> None:
        self._policy = policy
        self._is_seeded = seed is not None
        # Without a seed, this one serves the policy's state, which must be the same after a load.
        seed = secrets.randbits(32) if seed is None else seed
        self._seed = validate.whole("seed", seed, low=0, high=2**32 - 1)
        self._draws = validate.whole("propensity_draws", propensity_draws, high=10**6)
        history = None if history is None else checked_log(history)
        self._terms = AgentTerms.new(
            n_arms=n_arms,
            n_features=n_features,
            n_arm_features=n_arm_features,
            arm_names=arm_names,
            feature_names=feature_names,
            source=history if like is None else like,
        )
        self._n_rows = 0
        self._n_choices = 0
        self._n_pending = 0
        width = len(self._terms.feature_names)
        self._columns = vars(blank_rows(width, FIRST_CAPACITY, dtype=np.float64))
        self._masked = False
        self._precision = Precision.USUAL
        self._saw_no_covariate = history is None or not propensities_matter(history)
        if history is not None:
            self._append(self._terms.columns(history, "history"))
            self._masked = "masked" in history.attrs
        self._n_history = self._n_rows
        # A seeded script that runs again may replace its own file.
        is_rerun = self._is_seeded and history is None
        self._shared: dict[Path | None, int] = {None: 2**62 if is_rerun else self._n_rows}
        self._health: dict[str, int] = {}
        self._lock = threading.RLock()
        self._steps: Stepwise | None = None
        self._prepared: Prepared
        self._current()

    def choose(
        self,
        x: ArrayLike | None = None,
        *,
        available: ArrayLike | None = None,
        arm_x: ArrayLike | None = None,
    ) -> Choice:
        """Choose an arm for one context, or for each of a batch of `n`.

        Args:
            x: The context, `[n_features]` or `[n, n_features]`; None if there are no features. An
                agent with a table's encoding also takes raw columns, in a DataFrame or a dict.
            available: A mask of the arms that may be chosen, `[n_arms]` or `[n, n_arms]`.
            arm_x: Each arm's features, `[n_arms, n_arm_features]` or `[n, n_arms, n_arm_features]`.

        Returns:
            A `pb.Choice`, whose `arm` and `prob` are scalars, or `[n]` for a batch.
        """
        contexts, single = self._terms.contexts(x, available, arm_x)
        with self._lock:
            masked = self._masked or available is not None
            number = self._n_history + self._n_choices
            turn = Turn(number, self._n_rows, self._n_pending, self._is_seeded)
            choices = self._current(masked).choose(contexts, self._draws, turn)
            self._masked = masked
            self._n_choices += len(choices.arm)
            self._n_pending += len(choices.arm)
        return Choice(arm=int(choices.arm[0]), probs=choices.probs[0]) if single else choices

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
            x: The context, as in `choose`: `[n_features]` or `[n, n_features]`.
            arm: The arm that was chosen, as its position or its name: one, or `[n]`.
            reward: Its reward: a scalar, or `[n]`.
            prob: The choice's `prob`, which off-policy estimates need: a scalar, or `[n]`.
            arm_x: The chosen arm's features, `[n_arm_features]` or `[n, n_arm_features]`.
        """
        with self._lock:
            terms = self._terms.after(x)
            new = terms.rows(x, arm, reward, prob, arm_x)
            # Whatever next reads the state looks for an edit, so only a refusal needs to here.
            try:
                self._take(self._steps or self._current(), new)
            except ValueError:
                self._take(self._current(), new)
            self._terms = terms
            self._saw_no_covariate &= len(new["arm"]) <= self._n_pending
            self._n_pending = max(0, self._n_pending - len(new["arm"]))

    @property
    def log(self) -> xr.Dataset:
        """The history and every update so far, for `pb.fit`, `pb.estimate` or `pb.replay`."""
        with self._lock:
            terms = self._terms
            log = as_log(
                **self._rows(),
                n_arms=len(terms.arm_names),
                arm_names=terms.arm_names,
                feature_names=terms.feature_names,
            )
            marks = {"n_arm_features": terms.n_arm_features, "masked": self._masked}
            marks["saw_no_covariate"] = self._n_rows * self._saw_no_covariate
        return encoded(log, terms.encoding).assign_attrs({k: int(n) for k, n in marks.items() if n})

    @property
    def winner(self) -> int:
        """The arm that has won a `pb.Trial`, and is chosen from then on; else -1."""
        with self._lock:
            return int(self._current().outcome()["winner"])

    @property
    def ending(self) -> str | None:
        """How a `pb.Trial` ended: "superiority", "futility", "equivalence" or "limit"; or None."""
        with self._lock:
            return ENDINGS[self._current().outcome()["ending"]] or None

    @property
    def succeeded(self) -> dict[str, int]:
        """By name, each arm that has beaten a `pb.Trial`'s control, and at how many outcomes."""
        with self._lock:
            counts = self._current().outcome().get("succeeded_at", ())
        arms = zip(self._terms.arm_names, counts, strict=False)
        return {name: int(count) for name, count in arms if count}

    @property
    def dropped(self) -> dict[str, tuple[int, str]]:
        """By name, each arm that a `pb.Trial` has dropped: at how many outcomes, and why."""
        with self._lock:
            outcome = self._current().outcome()
        columns = (outcome.get(name, ()) for name in ("dropped_at", "dropped_for"))
        arms = zip(self._terms.arm_names, *columns, strict=False)
        return {name: (int(count), REASONS[why]) for name, count, why in arms if why}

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
        log = self.log
        seed = self._seed * self._is_seeded
        request = Request(
            model=bayes.model,
            inference=bayes.inference,
            log=log,
            checkpoints=[log.sizes["step"]],
            seed=seed,
            discount=bayes.discount,
            window=bayes.window,
            lower_is_better=self._policy.lower_is_better,
        )
        return fit_as_asked(request)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the agent atomically, as netCDF.

        Args:
            path: The file to write.
            overwrite: Whether to replace it even if it holds rows that another agent saved.
        """
        with self._lock:
            attrs = self._record() | {
                "seed": self._seed,
                "is_seeded": int(self._is_seeded),
                "propensity_draws": self._draws,
                "choices_made": self._n_choices,
                "choices_pending": self._n_pending,
                "history_rows": self._n_history,
            }
            write_agent(self.log.assign_attrs(attrs), path, self._shared, overwrite=overwrite)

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
        attrs, rows = log.attrs, checked_log(log)
        of_arms, first = (int(attrs.get(name, 0)) for name in ("n_arm_features", "history_rows"))
        agent = cls(
            policy,
            n_arms=log.sizes["arm_name"],
            n_features=log.sizes["feature"] - of_arms,
            seed=attrs["seed"],
            propensity_draws=attrs["propensity_draws"],
            arm_names=log["arm_name"].values.tolist(),
            feature_names=log["feature"].values.tolist(),
            n_arm_features=of_arms,
            history=rows.isel(step=slice(first)),
        )
        agent._is_seeded = bool(attrs.get("is_seeded", True))  # Formats 1 and 2 always are.
        compare_records(path, attrs, agent._record())
        agent._append({name: rows[name].values[first:] for name in COLUMNS})
        agent._n_choices, agent._shared = int(attrs["choices_made"]), {None: agent._n_rows}
        unanswered = max(0, agent._n_choices - (agent._n_rows - first))
        agent._n_pending = int(attrs.get("choices_pending", unanswered))
        agent._saw_no_covariate = attrs.get("saw_no_covariate", 0) >= agent._n_rows
        agent._steps = None
        agent._current()
        return agent

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            columns = {name: column.copy() for name, column in self._columns.items()}
            kept = {k: v for k, v in vars(self).items() if k not in ("_lock", "_prepared")}
            return kept | {"_columns": columns, "_steps": None, "_shared": dict(self._shared)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    @property
    def _problem(self) -> Problem:
        return Problem(
            n_arms=len(self._terms.arm_names),
            n_features=len(self._terms.feature_names),
            capacity=len(self._columns["arm"]),
            n_arm_features=self._terms.n_arm_features,
            draws=min(self._draws, DRAWS_FOR_CHANCES),
            is_open_ended=True,
            arm_names=tuple(self._terms.arm_names),
        )

    def _rows(self, start: int = 0, stop: int | None = None) -> Columns:
        span = slice(start, self._n_rows if stop is None else stop)
        return {name: column[span] for name, column in self._columns.items()}

    def _record(self) -> dict[str, Any]:
        problem = replace(self._problem, capacity=FIRST_CAPACITY)
        with small_work():
            return policy_record(self._policy, prepare(self._policy, problem).learner)

    def _probabilities_on(self, x: NDArray[Any], draws: int) -> NDArray[Any]:
        """Each arm's chance in each context, which leaves the agent as it is."""
        with self._lock:
            contexts, _ = self._terms.contexts(x, None, None)
            return self._current().choose(contexts, draws).probs

    def _current(self, masked: bool = False) -> Stepwise:
        """The state under the policy as it is now. A user's code is traced to see if it changed."""
        if self._steps is None:
            rows = self._rows()
            self._precision = self._precision.for_rows(rows["x"], rows["reward"])
        with self._precision.scope(), small_work():
            if self._steps and masked <= self._masked and self._prepared.is_current(self._policy):
                return self._steps
            history = self._rows(0, self._n_history) if self._n_history else None
            masked |= self._masked
            prepared = prepare(
                self._policy, self._problem, masked=masked, late=True, history=history
            )
            if self._steps and identity(prepared.learner) == identity(self._prepared.learner):
                self._prepared = prepared
                return self._steps
            self._steps = None
            self._prepared = prepared
            steps = Stepwise(prepared.learner, self._seed)
        steps.require_support(self._rows()["reward"])
        return self._feed(steps, self._rows(self._n_history), n_before=0)

    def _append(self, new: Columns) -> None:
        end = self._n_rows + len(new["arm"])
        while end > (room := len(self._columns["arm"])):
            self._columns = vars(padded_rows(self._rows(), GROWTH * room, np.float64))
        for name, column in self._columns.items():
            column[self._n_rows : end] = new[name]
        self._n_rows = end

    def _take(self, steps: Stepwise, new: Columns) -> None:
        steps.require_support(new["reward"])
        # Cleared first, so that after an interruption the state is rebuilt from the log.
        self._steps = None
        n_before = self._n_rows
        self._append(new)
        rows = self._rows()
        needs_digits = has_outgrown(steps.precision, rows["x"], rows["reward"], n_before)
        needs_room = steps.problem != self._problem
        try:
            if needs_digits or needs_room:
                self._current()
            else:
                self._feed(steps, new, n_before)
        except ValueError:
            self._n_rows = n_before
            raise

    def _feed(self, steps: Stepwise, rows: Columns, n_before: int) -> Stepwise:
        """Learn from the rows, and make the result the agent's state."""
        counts = steps.feed(rows)
        attempt = self._precision.attempt_after(counts, steps.precision)
        if attempt is not self._precision and (rebuilt := self._rebuilt_in(attempt)):
            return rebuilt
        # Checks that are made only when the rows have doubled cost a bounded share of the work.
        if self._n_rows.bit_length() > n_before.bit_length():
            counts = counts | self._audit(steps) | steps.closing_checks()
        self._steps = steps
        worse = [kind for kind, count in counts.items() if count > self._health.get(kind, 0)]
        self._health = self._health | counts
        news = [f"has new {', '.join(worse)}; see agent.health"] if worse else []
        health.warn("the agent", news, worse)
        return steps

    def _rebuilt_in(self, precision: Precision) -> Stepwise | None:
        """None if the policy refuses that precision."""
        prepared = self._prepared
        self._precision = precision
        try:
            return self._current()
        except ValueError:
            self._prepared = prepared
            self._precision = Precision.HELD
            return None

    def _audit(self, steps: Stepwise) -> dict[str, int]:
        if not self._prepared.targets:
            return {}
        try:
            with working_in(steps.precision):
                self._prepared.audit_after(steps.fitted_rows())
        except SaturationError:  # The row was taken long ago, and the agent must go on.
            return {"saturated_fits": 1}
        return {}
