"""Keep compiled code between commands, in a private folder of bounded size.

JAX's own limit lists the whole folder at each write, and stops working for good once a write has
been cut short. So the folder is trimmed here, before and after a command.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import jax
import platformdirs

MOST_BYTES = 500 * 10**6


@contextmanager
def compiled_code() -> Iterator[None]:
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if folder := _own_folder():
        jax.config.update("jax_compilation_cache_dir", str(folder))
    _trim(MOST_BYTES)
    try:
        yield
    finally:
        _trim(MOST_BYTES)


def recovers_from(warning: str) -> bool:
    """Empty the cache if JAX warns of a broken entry, which it would never write again."""
    if broken := "persistent compilation cache entry" in warning and bool(_own_folder()):
        _trim(0)
    return broken


def _own_folder() -> Path | None:
    """None if the user chose a folder, which is theirs to manage, or if ours cannot be private."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return None
    folder = platformdirs.user_cache_path("pp-bandits")
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if folder.stat().st_mode & 0o077:
            folder.chmod(0o700)
    except OSError:
        return None
    return folder


def _trim(most_bytes: int) -> None:
    """Keep the entries that were used last."""
    folder = _own_folder()
    entries = []
    total = 0
    for file in folder.iterdir() if folder else ():
        with suppress(OSError):  # Another command may be trimming too.
            found = file.stat()
            entries.append((max(found.st_atime, found.st_mtime), found.st_size, file))
    for _, size, file in sorted(entries, reverse=True):
        if (total := total + size) >= most_bytes:
            with suppress(OSError):
                file.unlink()
