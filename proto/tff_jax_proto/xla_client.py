"""The one import from outside JAX's public API: TFF's interface names this class."""

from jaxlib.xla_client import XlaComputation

__all__ = ["XlaComputation"]
