"""Save and load results as netCDF, with a format version."""

import xarray as xr

from pp_bandits.io.files import PathLike, atomic, check_format, existing_file

FORMAT_VERSION = 3
_VERSION_KEY = "pp_bandits_format"


def save(result: xr.Dataset | xr.DataTree, path: PathLike) -> None:
    """Write a result atomically as a netCDF file, which plain xarray and ArviZ can also open.

    Args:
        result: Runs, a log, a fit, a report or an estimate.
        path: The file to write. An existing one is replaced.

    Examples:
        >>> log = pb.as_log(arm=[0, 1], reward=[1, 0], n_arms=2)
        >>> pb.save(log, "log.nc")
        >>> pb.load("log.nc").equals(log)
        True
    """
    if not isinstance(result, xr.Dataset | xr.DataTree):
        raise ValueError(f"save takes an xarray result, not {type(result).__name__}")
    stamped = result.copy()
    stamped.attrs = {**result.attrs, _VERSION_KEY: FORMAT_VERSION}
    # A loaded variable remembers its stored type, which would cut longer names or finer numbers.
    for node in stamped.subtree if isinstance(stamped, xr.DataTree) else [stamped]:
        for variable in node.variables.values():
            variable.encoding.pop("dtype", None)
    # HDF5 crashes the process when a write to disk fails, so it writes only to memory.
    content = stamped.to_netcdf(engine="h5netcdf")
    with atomic(path) as scratch:
        scratch.write_bytes(content)


def load(path: PathLike) -> xr.Dataset | xr.DataTree:
    """Read what `save` wrote: a DataTree for a fit, else a Dataset."""
    file = existing_file(path)
    try:
        # Given a path, HDF5 would lock the file, which some network shares refuse.
        with file.open("rb") as stream, xr.open_datatree(stream, engine="h5netcdf") as opened:
            tree = opened.load()
    except PermissionError:
        raise ValueError(f"cannot read {path}: permission denied") from None
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} is not a whole netCDF file: {error}") from None
    if _VERSION_KEY not in tree.attrs:
        raise ValueError(f"{path} was not written by pb.save")
    check_format(path, tree.attrs.pop(_VERSION_KEY), FORMAT_VERSION)
    return tree if tree.children else tree.to_dataset().copy()
