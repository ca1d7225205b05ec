"""Write files so that a crash leaves the old one whole."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from numbers import Integral
from pathlib import Path

PathLike = str | os.PathLike[str]
_unfinished: set[Path] = set()


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """A scratch path to write to, which replaces `path` only if the block finishes."""
    final = Path(path)
    scratch = final.with_name(f".{final.name}.{secrets.token_hex(4)}.part")
    _unfinished.add(scratch)
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(final)
    except OSError as error:
        raise ValueError(f"cannot write {final}: {_reason(error)}") from error
    finally:
        if scratch.exists():
            scratch.unlink()
        _unfinished.discard(scratch)


def abandon_writes() -> None:
    """Remove the scratch files of all writes under way, in a process that is about to end."""
    for scratch in _unfinished.copy():
        with suppress(OSError):
            scratch.unlink()


def writable_folder(path: PathLike) -> Path:
    folder = Path(path)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"cannot write to the folder {folder}: {_reason(error)}") from None
    return folder


def existing_file(path: PathLike) -> Path:
    file = Path(path)
    if not file.is_file():
        raise ValueError(
            f"{file} is a folder, not a file" if file.is_dir() else f"no such file: {file}"
        )
    return file


def check_format(path: PathLike, found: object, supported: int) -> None:
    """Accept every version from the first to the supported one."""
    if not isinstance(found, Integral) or int(found) < 1:
        raise ValueError(f"{path} is damaged: its format version is {found!r}")
    if int(found) > supported:
        raise ValueError(
            f"{path} has format version {found}, and this release reads up to version "
            f"{supported}; upgrade pp-bandits"
        )


def _reason(error: OSError) -> str:
    return os.strerror(error.errno) if error.errno else str(error)
