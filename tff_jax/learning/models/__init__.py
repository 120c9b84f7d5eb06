"""`Model`, its losses, an adapter for each framework, and the built-in models."""

from tff_jax._support import missing

__getattr__ = missing.refusing(__name__)  # TFF has a public module of this name.
