"""Open a stored result: a file, or the finished runs in a checkpoint folder."""

import ast
import os
import re
import warnings
from typing import Any

import numpy as np
import xarray as xr

from pp_bandits.core import validate
from pp_bandits.core.describe import describe
from pp_bandits.core.errors import HealthWarning
from pp_bandits.envs.dose import Dose
from pp_bandits.io import netcdf
from pp_bandits.io.checkpoints import BatchFolder
from pp_bandits.io.files import PathLike
from pp_bandits.io.runs import Batch, Layout, Results

FIRST_SEEDS_TRIED_BYTES = 2**30


def load(path: PathLike) -> xr.Dataset | xr.DataTree:
    """Read what `pb.save` wrote, or the runs finished so far in a checkpoint folder.

    In a folder, some policies or grid points may have finished a seed while others have not. The
    missing runs are then NaN, and the variable `finished` says which they are.

    Args:
        path: A netCDF file, or a folder that was given to `pb.simulate` or `pb.sweep`.

    Returns:
        A DataTree for a fit, and otherwise a Dataset.
    """
    if not os.path.isdir(path):  # noqa: PTH112 (a Path raises on a name that is too long)
        return netcdf.load(path)
    folder = BatchFolder(path)
    batches = list(folder.batches())
    if folder.damaged:
        message = f"left out the damaged batches {validate.listing(folder.damaged)}"
        warnings.warn(message, HealthWarning, stacklevel=2)
    if not batches:
        raise ValueError(f"{path} holds no finished run yet")
    layout = folder.layout if folder.version > 1 else _format_1(folder.settings, batches)
    results = Results(layout)
    while batches:
        results.add(*batches.pop())
    return results.dataset()


def _format_1(settings: dict[str, Any], batches: list[tuple[int, int, Batch]]) -> Layout:
    """Format 1 kept its labels only within its descriptions of the settings."""
    named = [re.split(r": (?=\w+\()", text, maxsplit=1) for text in settings["policies"]]
    about = settings["environment"]
    arms = [each for *_, b in batches for each in (b["policy"]["arm"], b["round"]["best_arm"])]
    stated = re.search(r"n_arms=([0-9]+)", about)
    n_arms = max(int(stated[1]) if stated else 0, *(int(each.max()) + 1 for each in arms))

    def names(kind: str, count: int, prefix: str) -> list[str]:
        if about == "Dose()":
            return list(getattr(Dose, kind))
        quoted = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
        found = re.search(rf"{kind}=(\[{quoted}(?:, {quoted})*\])", about)
        return ast.literal_eval(found[1]) if found else validate.names("", None, count, prefix)

    return Layout(
        grid={},
        policies=[name for name, _ in named],
        seeds=_format_1_seeds(settings["seeds"]),
        steps=settings["steps"],
        record_every=settings["record_every"],
        arm_names=names("arm_names", n_arms, ""),
        feature_names=names("feature_names", batches[0][2]["round"]["x"].shape[-1], "x"),
        environments=[about],
        paths=["unknown"] * len(named),
        settings=[text for _, text in named],
        attrs={"dtype": settings["dtype"]},
    )


def _format_1_seeds(text: str) -> Any:
    """More than twenty seeds were kept as a hash, which a run of consecutive ones may match."""
    if not (hashed := re.fullmatch(r"array\(([0-9]+),\)#\w+", text)):
        return ast.literal_eval(text)
    count = int(hashed[1])
    for first in range(min(100_001, max(2, FIRST_SEEDS_TRIED_BYTES // (4 * count)))):
        if describe(seeds := np.arange(first, first + count, dtype=np.uint32)) == text:
            return seeds
    message = "this folder does not record its seeds, so `seed` is each run's position among them"
    warnings.warn(message, HealthWarning, stacklevel=4)
    return np.arange(count)
