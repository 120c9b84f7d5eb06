"""Keeps what XLA compiles between runs of the command, in JAX's persistent cache."""

import contextlib
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from tff_jax.data._storage import cache_folder

_MAX_BYTES = 2 << 30  # Past this, the programs that were used longest ago go.
_JAXS_COMPLAINT = "persistent compilation cache"


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """Changes nothing if the user has given JAX a cache of their own, or turned it off."""
    values, folder = jax.config.values, cache_folder() / "compiled"
    if values["jax_compilation_cache_dir"] or not values["jax_enable_compilation_cache"]:
        yield
        return
    settings = {
        "jax_compilation_cache_dir": str(folder),
        "jax_compilation_cache_max_size": _MAX_BYTES,
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)  # What it holds is code.
    with _configured(settings), _emptied_if_damaged(folder):
        yield


@contextlib.contextmanager
def _configured(settings: dict[str, Any]) -> Iterator[None]:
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


@contextlib.contextmanager
def _emptied_if_damaged(folder: Path) -> Iterator[None]:
    """JAX compiles anew if it can't use the cache, but never replaces a half-written entry."""
    show, complaints = warnings.showwarning, []

    def listen(message: Any, *details: Any) -> None:
        if _JAXS_COMPLAINT in str(message):
            complaints.append(message)
        else:
            show(message, *details)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", f".*{_JAXS_COMPLAINT}")
        warnings.showwarning = listen  # type: ignore[assignment]
        try:
            yield
        finally:
            if complaints:
                shutil.rmtree(folder, ignore_errors=True)
