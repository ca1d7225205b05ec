"""Keep a simulation's finished batches on disk, so that running it again carries on."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from pp_bandits.io import netcdf
from pp_bandits.io.files import PathLike, atomic, check_format, writable_folder

Batch = dict[str, Any]
"""Arrays whose first axis is the seed, as a loop returns them."""


def flatten(batch: Batch) -> dict[str, Any]:
    return {f"{group}.{name}": array for group in batch for name, array in batch[group].items()}


def nest(flat: Mapping[Any, Any]) -> Batch:
    batch: Batch = {"policy": {}, "round": {}, "health": {}}
    for label, array in flat.items():
        group, _, name = label.partition(".")
        batch[group][name] = np.asarray(array)
    return batch


class BatchFolder:
    def __init__(self, path: PathLike, settings: dict[str, Any]) -> None:
        self.folder = writable_folder(path)
        file = self.folder / "settings.json"
        settings = {"format": netcdf.FORMAT_VERSION, **settings}
        if not file.exists():
            if any(self.folder.glob("batch-*.nc")):
                raise ValueError(
                    f"{self.folder} holds batches but no settings.json; use another folder"
                )
            with atomic(file) as scratch:
                scratch.write_text(json.dumps(settings, indent=1), encoding="utf-8")
        try:
            stored = json.loads(file.read_text(encoding="utf-8"))
            check_format(file, stored["format"], netcdf.FORMAT_VERSION)
        except (json.JSONDecodeError, KeyError, TypeError):
            raise ValueError(f"{file} was not written by pp-bandits; use another folder") from None
        if changed := [name for name, value in settings.items() if stored.get(name) != value]:
            raise ValueError(
                f"{self.folder} holds a study with other settings ({changed[0]} differs); "
                "use another folder, or delete that one"
            )

    def write(self, policy: int, start: int, batch: Batch) -> None:
        axes = ("seed", "step", "feature")
        variables = {name: (axes[: array.ndim], array) for name, array in flatten(batch).items()}
        stop = start + len(batch["policy"]["regret"])
        netcdf.save(xr.Dataset(variables), self.folder / f"batch-{policy}-{start}-{stop}.nc")

    def finished(self) -> list[tuple[int, int, int]]:
        """The policy, and the span of positions among the seeds, of each batch on disk."""
        spans = (file.stem.split("-")[1:] for file in sorted(self.folder.glob("batch-*-*-*.nc")))
        return [(int(policy), int(start), int(stop)) for policy, start, stop in spans]

    def read(self, policy: int, start: int, stop: int) -> Batch:
        return nest(netcdf.load(self.folder / f"batch-{policy}-{start}-{stop}.nc").data_vars)
