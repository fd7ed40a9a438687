"""Write a file whole or not at all. Every file that shardplan saves is written here."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import uuid
from pathlib import Path

from shardplan.errors import ShardplanError

AnyPath = str | os.PathLike[str]


def write_text(path: AnyPath, text: str, what: str) -> None:
    """Save ``text`` as UTF-8. ``what`` names it in an error, as in ``"the plan"``.

    Readers see the old file or the whole new one, also if the write fails or several processes
    write at once. The old file's mode is kept, and so is a symbolic link to it.
    """
    try:
        _write(Path(os.fsdecode(path)), text.encode())
    except (OSError, TypeError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise ShardplanError(
            f"Cannot write {what} to {path}: {cause}. Give the path of a file in a folder that "
            "exists and can be written."
        ) from error


def _write(path: Path, data: bytes) -> None:
    try:
        old = path.stat()
    except FileNotFoundError:
        old = None
    if old and not stat.S_ISREG(old.st_mode):  # a pipe or a terminal must not be renamed over
        path.write_bytes(data)
        return
    if old and not os.access(path, os.W_OK):  # a rename would not ask
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    target, mode = path.resolve(), 0o600 if old else 0o666
    scratch = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(scratch, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if old:
            _copy_access(old, scratch)
        scratch.replace(target)
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def _copy_access(old: os.stat_result, path: Path) -> None:
    """Give ``path`` the old file's mode, and its group and owner where this user may."""
    new = path.stat()
    if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
        with contextlib.suppress(OSError):
            os.chown(path, -1, old.st_gid)
            os.chown(path, old.st_uid, -1)
    if new.st_mode != old.st_mode:
        path.chmod(stat.S_IMODE(old.st_mode))
