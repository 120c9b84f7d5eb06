"""Keeps what XLA compiles between runs of the command, in JAX's persistent cache.

What the cache holds is code, so it is used only if nobody else can have put anything there.
"""

import contextlib
import os
import stat
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from tff_jax.data._storage import cache_folder

_MAX_BYTES = 2 << 30  # Past this, the programs that were used longest ago go.


def enabled() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which the cache is on. One that the user gave JAX is only checked."""
    users_own = jax.config.values["jax_compilation_cache_dir"]
    is_remote = "://" in (users_own or "")
    if is_remote or not jax.config.values["jax_enable_compilation_cache"]:
        return contextlib.nullcontext()
    # Resolved, so that nobody can change a link on the way after the check.
    folder = Path(users_own or cache_folder() / "compiled").resolve()
    if not _is_usable(folder) or not (users_own or os.access(folder, os.W_OK)):
        return _configured({"jax_enable_compilation_cache": False})
    settings: dict[str, Any] = {"jax_compilation_cache_dir": str(folder)}
    if not users_own:
        settings["jax_compilation_cache_max_size"] = _MAX_BYTES
        settings["jax_persistent_cache_min_compile_time_secs"] = 0
    return _configured(settings)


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
    for entry in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another run may have evicted it.
            inside = entry.stat()
            if _is_anothers(inside) or (can_enter and _is_shared(inside)):
                return entry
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
