"""Check what a caller hands an agent, and give it one row for each decision."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from pp_bandits.core import validate
from pp_bandits.core.records import Columns, Context
from pp_bandits.io.logs import checked_columns, encoding_of
from pp_bandits.io.terms import Terms


@dataclass(frozen=True)
class AgentTerms(Terms):
    """An agent's names and encoding. What a caller hands it may be of any type until checked."""

    n_arm_features: int = 0

    @classmethod
    def new(
        cls,
        *,
        n_arms: int,
        n_features: int,
        n_arm_features: int,
        arm_names: Sequence[str] | None,
        feature_names: Sequence[str] | None,
        source: object,
    ) -> "AgentTerms":
        """What was not named takes the names in a log or a table, along with its encoding."""
        n_arms = validate.whole("n_arms", n_arms)
        n_arm_features = validate.whole("n_arm_features", n_arm_features, low=0)
        n_features = validate.whole("n_features", n_features, low=0)
        encoding = None
        if source is not None:
            known = Terms.of(source)
            encoding = known.encoding
            are_numbered = set(known.arm_names) == set(validate.names("", None, n_arms, ""))
            if arm_names is None and len(known.arm_names) == n_arms and not are_numbered:
                arm_names = known.arm_names
            if len(known.feature_names) != n_features + n_arm_features:
                raise ValueError(
                    f"history or like has {len(known.feature_names)} features, but a row here has "
                    f"{n_features + n_arm_features}"
                )
            if feature_names is None:
                feature_names = known.feature_names
        row_names = validate.row_names("feature_names", feature_names, n_features, n_arm_features)
        if encoding:
            validate.same_features(row_names, encoding.names)
            row_names = encoding.names
        return cls(
            arm_names=validate.names("arm_names", arm_names, n_arms, ""),
            feature_names=row_names,
            encoding=encoding,
            n_arm_features=n_arm_features,
        )

    def after(self, x: Any) -> "AgentTerms":
        """Rows of a log bring its encoding to an agent that has none, as a history would."""
        if self.encoding or self.n_arm_features or not (encoding := encoding_of(x)):
            return self
        if len(encoding.names) != len(self.feature_names):
            return self
        validate.same_features(self.feature_names, encoding.names)
        return replace(self, feature_names=encoding.names, encoding=encoding)

    def contexts(self, x: Any, available: Any, arm_x: Any) -> tuple[Context, bool]:
        """The contexts of a choice, and whether it was a single one."""
        x = self._encoded(x)
        ranks = (x, 1), (available, 1), (arm_x, 2)
        batches = [len(each) for each, rank in ranks if each is not None and np.ndim(each) > rank]
        x = self._x(x, max(batches, default=1))
        shape = len(x), len(self.arm_names)
        if available is not None:
            available = _broadcast("available", available, shape, 1)
            if not np.isin(available, (0, 1)).all():
                raise ValueError("available must be True or False for each arm")
            if not (some := available.any(1)).all():
                raise ValueError(f"no arm is available at row {some.argmin()}")
            available = available == 1
        return Context(x=x, available=available, arm_x=self._arm_x(arm_x, shape)), not batches

    def rows(self, x: Any, arm: Any, reward: Any, prob: Any, arm_x: Any) -> Columns:
        arm = np.atleast_1d(validate.arm_positions(arm, self.arm_names))
        x = self._x(self._encoded(x), len(arm))
        if (of_arm := self._arm_x(arm_x, (len(x),))) is not None:
            x = np.hstack([x, of_arm])
        return checked_columns(x, arm, np.atleast_1d(reward), prob, self.arm_names)

    def _encoded(self, x: Any) -> Any:
        """Raw columns, or another log's features, as the agent's own."""
        if not self.encoding or x is None:
            return x
        if isinstance(x, xr.DataArray) and "feature" in x.dims:
            return self.features(x, "x")
        if isinstance(x, Mapping):
            x = pd.DataFrame(x) if any(map(np.ndim, x.values())) else pd.Series(x, dtype=object)
        if isinstance(x, pd.Series | pd.DataFrame):
            frame = x.to_frame().T if isinstance(x, pd.Series) else x
            given = list(map(str, frame.columns))
            are_raw = all(each.name in given for each in self.encoding.columns if each.features)
            if given != self.feature_names and (are_raw or not validate.are_positions(given)):
                return self.encoding.of_frame(frame).reshape(*x.shape[:-1], len(self.feature_names))
        if np.shape(x)[-1:] == (len(self.feature_names),):
            self.encoding.require_encoded(validate.numbers("x", np.atleast_2d(x), 2))
        return x

    def _x(self, x: Any, n_rows: int) -> NDArray[np.float64]:
        names = self.feature_names[: len(self.feature_names) - self.n_arm_features]
        if x is None or (np.ndim(x) == 1 and np.size(x) == 0):
            x = np.zeros((n_rows, 0))
        _require_order(x, names)
        contexts = validate.numbers("x", np.atleast_2d(x), 2)
        if contexts.shape[1] != len(names):
            raise ValueError(
                f"x has {contexts.shape[1]} features, but the agent has {len(names)}; it can "
                "encode raw columns only if its history, or its like=, was read from a table"
            )
        return contexts

    def _arm_x(self, arm_x: Any, shape: tuple[int, ...]) -> NDArray[np.float64] | None:
        if (arm_x is None) != (self.n_arm_features == 0):
            fault = "missing" if arm_x is None else "given"
            raise ValueError(
                f"arm_x is {fault}, but the agent has {self.n_arm_features} arm features"
            )
        if arm_x is None:
            return None
        _require_order(arm_x, self.feature_names[-self.n_arm_features :])
        return _broadcast("arm_x", arm_x, (*shape, self.n_arm_features), len(shape))


def _require_order(table: Any, names: list[str]) -> None:
    """A pandas table or row has names, which must not contradict the positions."""
    given = getattr(table, "columns" if np.ndim(table) == 2 else "index", None)
    if isinstance(given, pd.Index):
        validate.same_features(names, list(map(str, given)))


def _broadcast(name: str, given: Any, shape: tuple[int, ...], rank: int) -> NDArray[np.float64]:
    """One entry of this rank for all the rows, or one for each."""
    if np.shape(given) not in (shape[-rank:], shape):
        raise ValueError(
            f"{name} must have shape {shape[-rank:]} or {shape}, not {np.shape(given)}"
        )
    values = validate.numbers(name, np.ravel(given), 1)
    return np.broadcast_to(values.reshape(np.shape(given)), shape)
