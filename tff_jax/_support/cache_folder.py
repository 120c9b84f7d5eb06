"""The folder for downloads, scratch files and compiled programs."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """Returns `TFF_JAX_CACHE`, or else the system's usual place for a user's caches."""
    given = os.environ.get("TFF_JAX_CACHE")
    return Path(given).expanduser().absolute() if given else platformdirs.user_cache_path("tff-jax")
