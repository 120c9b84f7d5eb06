"""Models, as algorithms see them.

`model.py` has `Model` and the `Network` inside it, and `weights.py` sorts its arrays by role.
`adapters` makes one from each framework, with help from `pytorch` for that one. `objectives` has
the losses and the metrics, and `builtin.py` the models that have a name.
"""

from tff_jax._support import missing

__getattr__ = missing.refusing(__name__)  # TFF has a public module of this name.
