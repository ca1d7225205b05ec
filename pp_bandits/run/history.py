"""An earlier log, as the first rows of a run or an agent."""

from typing import Any

import numpy as np
import xarray as xr

from pp_bandits.core import validate
from pp_bandits.core.records import COLUMNS
from pp_bandits.io.logs import checked_log


def history_columns(
    history: xr.Dataset | None, arm_names: list[str], feature_names: list[str]
) -> dict[str, Any] | None:
    """The log's columns, with its arms numbered as they are now. It may know fewer arms."""
    if history is None:
        return None
    log = checked_log(history)
    if log.sizes["feature"] != len(feature_names):
        raise ValueError(
            f"history has {log.sizes['feature']} features, but a row here has {len(feature_names)}"
        )
    validate.same_order("features", feature_names, log["feature"].values.tolist())
    known = log["arm_name"].values.tolist()
    by_position = validate.are_positions(known) or validate.are_positions(arm_names)
    if len(known) > len(arm_names) or not (by_position or set(known) <= set(arm_names)):
        raise ValueError(
            f"history has the arms {validate.listing(known)}, which are not all among "
            f"{validate.listing(arm_names)}"
        )
    columns = {name: log[name].values for name in COLUMNS}
    if not by_position:
        columns["arm"] = np.array([arm_names.index(name) for name in known])[columns["arm"]]
    return columns
