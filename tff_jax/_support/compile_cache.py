"""Keeps what XLA compiles for the next process, in JAX's persistent cache.

What the cache holds is code, so it is used only if nobody else can have put anything there.

JAX can limit the cache's size, but it then reads the whole folder for each program that it adds. So
the limit is kept here, in one pass over the folder.
"""

import contextlib
import functools
import os
import stat
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from tff_jax._support.cache_folder import cache_folder

# Past either limit, the programs that were used longest ago go.
_MAX_BYTES = 2 << 30
_MAX_FILES = 10_000
_SECONDS_BETWEEN_PASSES = 3600  # In one process.

Files = dict[str, os.stat_result]  # By their paths.


class _Users:
    """Counts those who want the cache on. JAX's settings are the same for all threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._count = 0
        self._settings = contextlib.ExitStack()

    def add(self) -> None:
        with self._lock:
            if not self._count:
                self._settings.enter_context(_configured(_settings()))
            self._count += 1

    def remove(self) -> None:
        with self._lock:
            self._count -= 1
            if not self._count:
                self._settings.close()


_users = _Users()


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """Has the cache on until the last such context ends. The user's own cache is only checked."""
    _users.add()
    try:
        yield
    finally:
        _users.remove()


def _settings() -> dict[str, Any]:
    """Returns JAX's settings for the cache, where they are to differ from the user's."""
    users_own = jax.config.values["jax_compilation_cache_dir"]
    is_remote = "://" in (users_own or "")
    if is_remote or not jax.config.values["jax_enable_compilation_cache"]:
        return {}
    # Resolved, so that nobody can change a link on the way after the check.
    folder = Path(users_own or cache_folder() / "compiled").resolve()
    if not _is_usable(folder) or not (users_own or os.access(folder, os.W_OK)):
        return {"jax_enable_compilation_cache": False}
    if users_own:
        return {"jax_compilation_cache_dir": str(folder)}
    _remove_oldest(_files_lately(folder))
    return {
        "jax_compilation_cache_dir": str(folder),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }


def _files(folder: Path) -> Files:
    found = {}
    with os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):  # Another run may have removed it.
                found[entry.path] = entry.stat()
    return found


def _files_lately(folder: Path) -> Files:
    """Returns the files as this process found them within the last hour."""
    return _files_in_period(folder, time.monotonic() // _SECONDS_BETWEEN_PASSES)


@functools.lru_cache(maxsize=1)
def _files_in_period(folder: Path, period: float) -> Files:
    return _files(folder)


def _remove_oldest(files: Files) -> None:
    """Brings the files within the limits. It takes those that it removes out of `files`."""
    total = sum(status.st_size for status in files.values())
    if total <= _MAX_BYTES and len(files) <= _MAX_FILES:
        return
    for path in sorted(files, key=lambda path: max(files[path].st_atime, files[path].st_mtime)):
        total -= files.pop(path).st_size
        with contextlib.suppress(OSError):
            os.unlink(path)
        if total <= _MAX_BYTES and len(files) <= _MAX_FILES:
            return


def _is_usable(folder: Path) -> bool:
    """Makes the folder if need be, and tells whether it can be trusted. If not, it warns."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        exposed = _exposed(folder)
    except OSError:
        return False
    if exposed:
        warnings.warn(
            f"No compiled code is kept in {folder}, because others can write to {exposed}. Remove "
            "the cache, and keep it in a folder that only you can write to.",
            stacklevel=2,
        )
    return not exposed


def _exposed(folder: Path) -> Path | None:
    """Finds the folder, one above it or a file in it, that another user can change."""
    if os.name != "posix":  # Elsewhere a user's cache folder is private, and has no such modes.
        return None
    status = folder.stat()
    if _is_anothers(status) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return folder
    for parent in folder.parents:
        above = parent.stat()
        is_sticky = above.st_mode & stat.S_ISVTX  # As in /tmp, only owners can rename.
        if _is_anothers(above) or (_is_shared(above) and not is_sticky):
            return parent
    can_enter = status.st_mode & (stat.S_IXGRP | stat.S_IXOTH)
    files = _files(folder) if can_enter else _files_lately(folder)
    for path, inside in files.items():
        if _is_anothers(inside) or (can_enter and _is_shared(inside)):
            return Path(path)
    return None


def _is_anothers(status: os.stat_result) -> bool:
    return status.st_uid not in (os.geteuid(), 0)


def _is_shared(status: os.stat_result) -> bool:
    """Whether others may write. Many systems give each user a group alone, which is no other."""
    import grp
    import pwd

    if status.st_mode & stat.S_IWOTH:
        return True
    if not status.st_mode & stat.S_IWGRP:
        return False
    try:
        user = pwd.getpwuid(os.geteuid()).pw_name
        group = grp.getgrgid(status.st_gid)
    except KeyError:
        return True
    return {group.gr_name, *group.gr_mem} != {user}


@contextlib.contextmanager
def _configured(settings: dict[str, Any]) -> Iterator[None]:
    """Changes JAX's settings for a while."""

    def apply(values: dict[str, Any]) -> None:
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    before = {name: jax.config.values[name] for name in settings}
    apply(settings)
    try:
        yield
    finally:
        apply(before)
