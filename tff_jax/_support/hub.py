"""Calls into Hugging Face's libraries, which come with the extra `hf`."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tff_jax._support import checks

NO_CODE = {"trust_remote_code": False}  # A model's files never run.
WHOLE, ADAPTER = "pretrained", "adapter"  # What `save_pretrained` writes in a run's folder.


def library(name: str = "transformers") -> Any:
    checks.extra("torch", "hf", "A pretrained model")
    return checks.extra(name, "hf", "A pretrained model")


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """They report each new layer, and show a bar for each file."""
    logging = library().logging
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()


@contextlib.contextmanager
def loading(name: str | Path) -> Iterator[None]:
    with quiet():
        try:
            yield
        except ImportError:
            raise
        except Exception as error:  # A library may fail on a damaged file in any way at all.
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise ValueError(
                f"Can't load the pretrained model {str(name)!r}: {cause} It must be a name on the "
                "Hugging Face Hub or a folder from save_pretrained, with safetensors weights and "
                "no code of its own."
            ) from error
