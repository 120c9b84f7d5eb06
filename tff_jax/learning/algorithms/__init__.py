"""The parts of an algorithm, the round that joins them, and the named algorithms.

Read `parts` for what an algorithm's author writes, `round` for the round that runs it, and
`builder` for how the one is traced into the other.
"""

from tff_jax._support import missing

__getattr__ = missing.refusing(__name__)  # TFF has a public module of this name.
