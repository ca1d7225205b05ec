"""Write an agent's file, unless that would lose rows that another agent saved there."""

from pathlib import Path

import numpy as np
import xarray as xr

from pp_bandits.core.records import COLUMNS
from pp_bandits.io import netcdf
from pp_bandits.io.files import PathLike, sole_writer


def write_agent(
    log: xr.Dataset, path: PathLike, shared: dict[Path | None, int], *, overwrite: bool
) -> None:
    """`shared` has how many of the log's rows each file may hold; under None, any other file.

    Rows that merely look like ours prove nothing: two patients can have one arm and one outcome.
    """
    with sole_writer(path) as file:
        if not overwrite and (stored := _agent_in(file)) is not None:
            ours = log.isel(step=slice(shared.get(file, shared[None])))
            if (common := _common_rows(stored, ours)) < stored.sizes["step"]:
                raise ValueError(
                    f"{path} holds {stored.sizes['step'] - common:,} rows of another agent's, "
                    "which saving would lose. To merge, read the file again with Agent.load, "
                    "update that agent with the rows of "
                    f"agent.log.isel(step=slice({common}, None)), "
                    "and save it. To discard them, pass overwrite=True"
                )
            # A seed must not repeat the draws that another agent has used.
            most = max(each.attrs["choices_made"] for each in (log, stored))
            same_seed = log.attrs["seed"] == stored.attrs["seed"]
            log = log.assign_attrs(choices_made=most) if same_seed and common else log
        netcdf.save(log, file)
        shared[file] = log.sizes["step"]


def _agent_in(file: Path) -> xr.Dataset | None:
    if not file.is_file() or not file.stat().st_size:
        return None
    try:
        found = netcdf.load(file)
    except ValueError as error:
        raise ValueError(f"{error}. To replace it, pass overwrite=True") from None
    return found if isinstance(found, xr.Dataset) and "agent_policy" in found.attrs else None


def _common_rows(one: xr.Dataset, other: xr.Dataset) -> int:
    n = min(one.sizes["step"], other.sizes["step"])
    if one["x"].shape[1:] != other["x"].shape[1:]:
        return 0
    a, b = (np.column_stack([each[name].values[:n] for name in COLUMNS]) for each in (one, other))
    return int(np.append(((a == b) | (np.isnan(a) & np.isnan(b))).all(1), False).argmin())
