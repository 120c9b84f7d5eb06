"""This process's memory: how much it may use, and giving back what it has freed."""

import contextlib
import ctypes
import math
import os
import platform
import sys
from pathlib import Path

_CGROUP_LIMITS = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"]


def allowed_memory() -> float:
    """Returns the bytes that this process may use: the least of RAM, its rlimits and its cgroup."""
    if sys.platform == "win32":
        return math.inf
    import resource  # Windows doesn't have it.

    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    with contextlib.suppress(OSError):
        group = Path("/proc/self/cgroup").read_text().rpartition(":")[2].strip()
        for name in [f"/sys/fs/cgroup{group}/memory.max", *_CGROUP_LIMITS]:
            with contextlib.suppress(OSError, ValueError):
                limits.append(int(Path(name).read_text()))
    return min(limit for limit in limits if limit > 0)


def release_freed_memory() -> None:
    """Returns freed memory to the operating system, where the C library can.

    Compiling a language model leaves over 100 MB in pieces that no array can reuse.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
