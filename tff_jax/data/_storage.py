"""Where data may go: how much of it in memory, and which folders take the rest."""

import contextlib
import os
import re
import shutil
import tempfile
import weakref
from pathlib import Path

import filelock

from tff_jax._support.cache_folder import cache_folder
from tff_jax_executor import api

_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


def memory_limit() -> float:
    """Returns the bytes that a dataset may take in memory. A larger one goes to scratch files."""
    if given := os.environ.get("TFF_JAX_DATA_MEMORY"):
        match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([kmgt]?)i?b?\s*", given.lower())
        if not match:
            raise ValueError(f"TFF_JAX_DATA_MEMORY must be a size such as 500M or 8G: {given!r}.")
        return float(match[1]) * _UNITS[match[2]]
    return min(2**30, api.allowed_memory() / 8)


class Scratch:
    """A folder that is removed with this object, or later if the process was killed.

    It is in the cache, since the system's temporary folder may be in memory.
    """

    def __init__(self) -> None:
        parent = cache_folder() / "scratch"
        try:
            parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(parent / "lock"):
                _remove_abandoned(parent)
                self.path = Path(tempfile.mkdtemp(dir=parent))
                in_use = filelock.FileLock(self.path / "lock", thread_local=False)
                in_use.acquire()
        except OSError as error:
            raise OSError(
                f"Can't write scratch files to {parent}: {error.strerror}. Set TFF_JAX_CACHE to a "
                "folder that you can write to."
            ) from error
        weakref.finalize(self, _remove, self.path, in_use, os.getpid())


def _remove(folder: Path, in_use: filelock.BaseFileLock, owner: int) -> None:
    if os.getpid() == owner:  # Not in a forked child.
        in_use.release()
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(parent: Path) -> None:
    """Removes the folders whose lock no process holds any more."""
    for folder in parent.glob("tmp*"):
        with contextlib.suppress(OSError), filelock.FileLock(folder / "lock", timeout=0):
            shutil.rmtree(folder, ignore_errors=True)
