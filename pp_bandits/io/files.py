"""Write files so that a crash leaves the old one whole."""

import errno
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from numbers import Integral
from pathlib import Path

import filelock

from pp_bandits.io.permissions import create_like

PathLike = str | os.PathLike[str]
BYTES_OF_A_HIDDEN_NAME = 100
SECONDS_TO_WAIT = 120
# A file system that lacks a call says one of these. A write that was lost says something else.
_NOT_OFFERED = (
    errno.EINVAL,
    errno.ENOSYS,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
    errno.EPERM,
    errno.EACCES,
)
_unfinished: set[Path] = set()


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """A scratch path to write to, which replaces `path` only if the block finishes.

    As with a plain write, a link is followed, and the file keeps its owner and permissions.
    """
    final = Path(os.path.realpath(path))
    if os.path.lexists(final) and not (final.is_file() and os.access(final, os.W_OK)):
        raise ValueError(f"cannot write {path}: it is read-only, or not a regular file")
    scratch = _hidden_beside(final, f"{secrets.token_hex(4)}.part")
    _unfinished.add(scratch)
    try:
        if final.exists():
            # Before any content is written, so that a private file is never readable by others.
            create_like(final, scratch)
        yield scratch
        _flush(scratch)
        scratch.replace(final)
    except OSError as error:
        raise ValueError(f"cannot write {path}: {_reason(error)}") from error
    finally:
        with suppress(OSError):
            scratch.unlink()
        _unfinished.discard(scratch)


def _hidden_beside(file: Path, suffix: str) -> Path:
    """Its name is cut short, since the file's own may be as long as a name can be."""
    name = file.name[:BYTES_OF_A_HIDDEN_NAME]
    while len(os.fsencode(name)) > BYTES_OF_A_HIDDEN_NAME:
        name = name[:-1]
    return file.parent / f".{name}.{suffix}"


def _flush(file: Path) -> None:
    with file.open("rb+") as written:
        try:
            os.fsync(written.fileno())
        except OSError as error:
            if error.errno not in _NOT_OFFERED:
                raise


@contextmanager
def sole_writer(path: PathLike) -> Iterator[Path]:
    """The file's real path, while other threads and processes that ask for it wait."""
    final = Path(os.path.realpath(path))
    try:
        final.parent.stat()  # The lock would create a misspelt folder.
        with _lock_of(final).acquire(SECONDS_TO_WAIT):
            yield final
    except filelock.Timeout as error:
        raise ValueError(
            f"cannot write {path}: another writer has held it for {SECONDS_TO_WAIT} seconds; if "
            f"none is running, remove {error.lock_file}"
        ) from None
    except OSError as error:
        raise ValueError(f"cannot write {path}: {_reason(error)}") from error


def _lock_of(file: Path) -> filelock.BaseFileLock:
    if _has_locks(file.parent):
        return filelock.FileLock(_hidden_beside(file, "lock"))
    # The turn is then with whoever has created this file. A lock file stays, so it would not do.
    return filelock.SoftFileLock(_hidden_beside(file, "turn"))


def _has_locks(folder: Path) -> bool:
    if sys.platform == "win32":
        return True
    import fcntl

    with tempfile.TemporaryFile(dir=folder) as probe:
        try:
            fcntl.flock(probe.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True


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
    try:
        if file.is_file():
            return file
    except OSError as error:
        raise ValueError(f"cannot read {file}: {_reason(error)}") from None
    raise ValueError(
        f"{file} is a folder, not a file" if file.is_dir() else f"no such file: {file}"
    )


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
    if error.errno == errno.ENAMETOOLONG:
        return "the name is too long for this file system; most allow 255 bytes"
    return os.strerror(error.errno) if error.errno else str(error)
