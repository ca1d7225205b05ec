"""Give a new file the access that an old one has, as far as the file system allows."""

import os
import stat
from contextlib import suppress
from pathlib import Path

ACCESS_LIST = "system.posix_acl_access"
# Network shares refuse these calls with all manner of errors, and some systems lack them.
_REFUSED = (OSError, AttributeError, NotImplementedError)


def create_like(original: Path, new: Path) -> None:
    """Create an empty file. Whatever cannot be copied leaves it less open, and never more."""
    about = original.stat()
    new.touch(0o600, exist_ok=False)
    group_at_birth = new.stat().st_gid
    # Only root may give a file away, so the group is tried by itself first.
    for owner in (-1, about.st_uid):
        with suppress(*_REFUSED):
            os.chown(new, owner, about.st_gid)
    has_group = new.stat().st_gid == about.st_gid
    _copy_attributes(original, new, with_access_list=has_group)

    mode = stat.S_IMODE(about.st_mode)
    if (ACCESS_LIST in _attributes(original)) != (ACCESS_LIST in _attributes(new)):
        # Beside an access list, the group's bits are a limit on its entries.
        mode &= stat.S_IRWXU
    elif not has_group:
        # Anyone may have moved between the group and the others, so each gets what both had.
        shared = mode & (mode >> 3) & stat.S_IRWXO
        mode = (mode & stat.S_IRWXU) | (shared << 3) | shared
    try:
        new.chmod(mode)
    except _REFUSED:
        if group_at_birth == about.st_gid and ACCESS_LIST not in _attributes(new):
            _create_again(new, mode)


def _create_again(file: Path, mode: int) -> None:
    """A mode that cannot be changed can still be chosen, so that colleagues keep their access."""
    file.unlink()
    file.touch(mode, exist_ok=False)
    if ACCESS_LIST in _attributes(file):
        file.unlink()
        file.touch(0o600, exist_ok=False)


def _copy_attributes(original: Path, new: Path, *, with_access_list: bool) -> None:
    with suppress(*_REFUSED):
        os.removexattr(new, ACCESS_LIST)  # The folder may have handed one down.
    for name in _attributes(original):
        if with_access_list or name != ACCESS_LIST:
            with suppress(*_REFUSED):
                os.setxattr(new, name, os.getxattr(original, name))


def _attributes(file: Path) -> list[str]:
    try:
        return os.listxattr(file)
    except _REFUSED:
        return []
