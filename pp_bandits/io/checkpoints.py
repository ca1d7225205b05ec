"""Keep a study's finished batches on disk, so that running it again carries on."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from pp_bandits.core.arrays import Numbers
from pp_bandits.core.digits import NeedsFloat64
from pp_bandits.io import netcdf
from pp_bandits.io.files import PathLike, atomic, check_format, writable_folder
from pp_bandits.io.runs import AXES, Batch, Layout, batch_axes

_BATCH = re.compile(r"batch-([0-9]+)-([0-9]+)-([0-9]+)\.nc")
_LEFT_OVER = (".*batch-*.part", ".settings.json.*.part")
WHOLE_STUDY = ("batch-*.nc", "batch-*.sha256", "settings.json")


def flatten(batch: Batch) -> dict[str, Numbers]:
    return {f"{group}.{name}": array for group in batch for name, array in batch[group].items()}


def nest(flat: Mapping[str, ArrayLike]) -> Batch:
    batch: Batch = {group: {} for group in AXES}
    for label, array in flat.items():
        group, _, name = label.partition(".")
        batch[group][name] = np.asarray(array)
    return batch


class BatchFolder:
    """`settings.json`, and for each batch a netCDF file and its checksum."""

    def __init__(self, path: PathLike) -> None:
        self.folder = Path(path)
        self.damaged: list[str] = []
        file = self.folder / "settings.json"
        if not file.exists():
            raise ValueError(f"{self.folder} is a folder, but not a checkpoint: no settings.json")
        try:
            self.settings = json.loads(file.read_text(encoding="utf-8"))
            self.version = self.settings["format"]
            check_format(file, self.version, netcdf.FORMAT_VERSION)
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
            raise ValueError(f"{file} was not written by pp-bandits; use another folder") from None

    @classmethod
    def for_study(
        cls, path: PathLike, settings: Mapping[str, object], layout: Layout
    ) -> "BatchFolder":
        """Start a folder, or open one that holds this study and no other."""
        folder = writable_folder(path)
        if not (folder / "settings.json").exists():
            if any(folder.glob("batch-*.nc")):
                raise ValueError(f"{folder} holds batches but no settings.json; use another folder")
            labels = asdict(replace(layout, seeds=_packed(layout.seeds)))
            stored = {"format": netcdf.FORMAT_VERSION, **settings, "layout": labels}
            with atomic(folder / "settings.json") as scratch:
                scratch.write_text(json.dumps(stored, indent=1), encoding="utf-8")
        opened = cls(folder)
        if (opened.settings.get("dtype"), settings["dtype"]) == ("float64", "float32"):
            raise NeedsFloat64
        differs = [
            f"{name} differs"
            for name, value in settings.items()
            if opened.settings.get(name) != value
        ]
        if opened.version != netcdf.FORMAT_VERSION:
            differs = ["an earlier release ran it"]
        if differs:
            raise ValueError(
                f"{folder} holds a study with other settings ({differs[0]}); pb.load opens its "
                "finished runs, and this one needs another folder"
            )
        return opened

    @property
    def layout(self) -> Layout:
        stored = self.settings["layout"]
        seeds = stored["seeds"]
        if "range" in seeds:
            seeds = range(*seeds["range"])
        return Layout(**stored | {"seeds": seeds})

    def remove(self, patterns: tuple[str, ...] = _LEFT_OVER) -> None:
        """By default, the files that a killed process was writing."""
        for pattern in patterns:
            for file in self.folder.glob(pattern):
                file.unlink(missing_ok=True)

    def write(self, cell: int, start: int, batch: Batch) -> None:
        variables = {}
        for label, values in flatten(batch).items():
            group, _, name = label.partition(".")
            variables[label] = batch_axes(group, name, values), values
        file = self.folder / f"batch-{cell}-{start}-{start + len(batch['policy']['regret'])}.nc"
        # The checksum lands first, so a batch that has its name has its checksum.
        with atomic(file) as scratch:
            netcdf.save(xr.Dataset(variables), scratch)
            with atomic(file.with_suffix(".sha256")) as checksum:
                checksum.write_text(f"{_checksum(scratch)}  {file.name}\n")

    def batches(self) -> Iterator[tuple[int, int, Batch]]:
        """Each whole batch, after its cell and its first position among the seeds."""
        for file in sorted(self.folder.iterdir()):
            if named := _BATCH.fullmatch(file.name):
                if batch := self._read(file):
                    yield int(named[1]), int(named[2]), batch
                else:
                    self.damaged.append(file.name)

    def _read(self, file: Path) -> Batch | None:
        checksum = file.with_suffix(".sha256")
        expected = f"{_checksum(file)}  {file.name}".encode().split()
        is_whole = checksum.exists() and checksum.read_bytes().split() == expected
        if self.version > 1 and not is_whole:
            return None
        try:
            return nest({str(label): array for label, array in netcdf.load(file).data_vars.items()})
        except ValueError:
            return None


def _checksum(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _packed(seeds: NDArray[np.uint32]) -> dict[str, list[int]] | list[int]:
    """For JSON: the two ends of seeds that come in a row, or else all of them."""
    first = int(seeds[0])
    count = len(seeds)
    in_a_row = np.array_equal(seeds, np.arange(first, first + count))
    return {"range": [first, first + count]} if in_a_row else seeds.tolist()
