"""Write files so that a crash leaves the old one whole."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from numbers import Integral
from pathlib import Path

import filelock

PathLike = str | os.PathLike[str]
_unfinished: set[Path] = set()


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """A scratch path to write to, which replaces `path` only if the block finishes.

    As with a plain write, a link is followed, and the file keeps its owner and permissions.
    """
    final = Path(os.path.realpath(path))
    if os.path.lexists(final) and not (final.is_file() and os.access(final, os.W_OK)):
        raise ValueError(f"cannot write {path}: it is read-only, or not a regular file")
    scratch = final.with_name(f".{final.name}.{secrets.token_hex(4)}.part")
    _unfinished.add(scratch)
    try:
        if final.exists():
            _create_like(final, scratch)
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(final)
    except OSError as error:
        raise ValueError(f"cannot write {path}: {_reason(error)}") from error
    finally:
        if scratch.exists():
            scratch.unlink()
        _unfinished.discard(scratch)


def _create_like(original: Path, scratch: Path) -> None:
    """Before any content is written, so that a private file is never readable by others."""
    scratch.touch(0o600, exist_ok=False)
    about = original.stat()
    for owner in (-1, about.st_uid):
        # Only root may give a file away, and Windows has no owners of this kind.
        with suppress(PermissionError, AttributeError):
            os.chown(scratch, owner, about.st_gid)
    shutil.copystat(original, scratch)


@contextmanager
def sole_writer(path: PathLike) -> Iterator[Path]:
    """The file's real path, while other threads and processes that ask for it wait."""
    final = Path(os.path.realpath(path))
    try:
        final.parent.stat()  # The lock would create a misspelt folder.
        with filelock.FileLock(final.with_name(f".{final.name}.lock")):
            yield final
    except OSError as error:
        raise ValueError(f"cannot write {path}: {_reason(error)}") from error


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
        is_folder = f"{file} is a folder, not a file"
        raise ValueError(is_folder if file.is_dir() else f"no such file: {file}")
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
