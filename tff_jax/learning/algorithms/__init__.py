"""The parts of an algorithm, the round that joins them, and the named algorithms."""

from tff_jax._support import missing

__getattr__ = missing.refusing(__name__)  # TFF has a public module of this name.
