"""What a log's numbers mean. Whoever reads another's rows brings them into their own terms."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pp_bandits.core import validate
from pp_bandits.core.arrays import Floats
from pp_bandits.core.records import COLUMNS, Columns
from pp_bandits.io.logs import encoding_of
from pp_bandits.io.tables.encoding import Encoding


@dataclass(frozen=True)
class Terms:
    """`feature_names` are those of a whole row: the context's, then the arm's own."""

    arm_names: list[str]
    feature_names: list[str]
    encoding: Encoding | None = None

    @classmethod
    def of(cls, source: Any) -> "Terms":
        """Those of a log, or of a table that was read as an environment."""
        if isinstance(source, xr.Dataset) and {"x", "arm_name"} <= set(source.variables):
            return cls(
                arm_names=source["arm_name"].values.tolist(),
                feature_names=source["feature"].values.tolist(),
                encoding=encoding_of(source["x"]),
            )
        if not hasattr(source, "_encoding"):
            raise ValueError("like must be a log, or an environment from pb.tables")
        return cls(
            arm_names=list(source.arm_names),
            feature_names=list(source.feature_names),
            encoding=source._encoding,
        )

    def columns(self, log: xr.Dataset, whose: str) -> Columns:
        """A checked log's columns, with its arms and features as they are here."""
        columns = {name: log[name].values for name in COLUMNS}
        columns["arm"] = self.positions(log["arm_name"].values.tolist(), whose)[columns["arm"]]
        return columns | {"x": self.features(log["x"], whose)}

    def positions(self, known: list[str], whose: str) -> NDArray[np.int32]:
        """Where another's arms stand here. They go by position only where no name can mislead."""
        ours = self.arm_names
        if set(known) <= set(ours):
            return np.array([ours.index(name) for name in known], np.int32)
        are_all = len(known) == len(ours) and validate.are_positions(ours)
        if are_all or (len(known) <= len(ours) and validate.are_positions(known)):
            return np.arange(len(known), dtype=np.int32)
        raise ValueError(
            f"{whose} has the arms {validate.listing(known)}, which are not all among "
            f"{validate.listing(ours)}; name the arms alike, with arm_names, or with arms= in "
            "a reader"
        )

    def features(self, x: xr.DataArray, whose: str) -> Floats:
        if self.encoding and (theirs := encoding_of(x)):
            rows = self.encoding.of_features(np.atleast_2d(x.transpose(..., "feature")), theirs)
            return rows if x.ndim > 1 else rows[0]
        if x.sizes["feature"] != len(self.feature_names):
            given = x.sizes["feature"]
            wanted = len(self.feature_names)
            raise ValueError(f"{whose} has {given} features, but a row here has {wanted}")
        validate.same_features(self.feature_names, x["feature"].values.tolist())
        if self.encoding:
            self.encoding.require_encoded(np.atleast_2d(x))
        return x.values
