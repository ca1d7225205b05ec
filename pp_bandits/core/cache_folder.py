"""The user's private cache folder: bounded, and shared by any number of processes.

Nothing here raises. An entry that cannot be written or read whole is one that is not there.
"""

import gzip
import os
import secrets
import zlib
from contextlib import suppress
from pathlib import Path

import platformdirs

MOST_BYTES = 500 * 10**6
OPEN_TO_OTHERS = 0o077


def read(name: str) -> bytes | None:
    if not (folder := _private_folder()):
        return None
    entry = folder / name
    try:
        content = gzip.decompress(entry.read_bytes())  # Its checksum shows any damage.
    except (OSError, EOFError, zlib.error):
        return None
    with suppress(OSError):
        entry.touch()
    return content


def write(name: str, content: bytes) -> None:
    if not (folder := _private_folder()):
        return
    scratch = folder / f"{name}.{secrets.token_hex(4)}.part"
    with suppress(OSError):
        try:
            scratch.write_bytes(gzip.compress(content, compresslevel=1))
            scratch.replace(folder / name)
        finally:
            scratch.unlink(missing_ok=True)
        _trim(folder, MOST_BYTES)


def _private_folder() -> Path | None:
    """What is kept there is run, so a folder that others could have filled is not trusted."""
    folder = platformdirs.user_cache_path("pp-bandits")
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if os.name != "posix":
            return folder
        status = folder.stat()
        if status.st_uid != os.getuid():
            return None
        if status.st_mode & OPEN_TO_OTHERS:
            folder.chmod(0o700)
            _trim(folder, room=0)
    except OSError:
        return None
    return folder


def _trim(folder: Path, room: int) -> None:
    """Keep the entries that were used last."""
    entries = []
    for entry in folder.iterdir():
        with suppress(OSError):  # Another process may be trimming too.
            status = entry.stat()
            entries.append((status.st_mtime, status.st_size, entry))
    for _, size, entry in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            with suppress(OSError):
                entry.unlink()
