"""Names for the kinds of value that Python's types can't tell apart."""

from collections.abc import Mapping
from typing import Any

TypeSpec = Any  # Whatever `to_type` takes.
ValueLike = Any  # In a federated computation: one of its values, a constant, or a pytree of those.
Placed = Any  # Such a value at the server or at the clients.
Traced = Any  # What `jax_computation` or `federated_computation` gives.

Tree = Any  # A pytree of arrays.
Params = Any  # A model's parameters, or a tree of their shape, such as a gradient.
ModelState = Any  # What a model changes without gradients, such as batch statistics; or `None`.
Native = Any  # A model in its framework's own form.
Optimizer = Any  # An optax transformation, a rate for SGD, or a function from the round to either.
Rates = Mapping[str, Any]  # Scalars by name, which a round takes as an argument.
Carry = Any  # What a client passes from one step to the next.
ServerState = Any  # What the server keeps beside the model.

Batch = dict[str, Tree]  # The inputs `x`, the labels `y` if there are any, and the `mask`.
Sums = dict[str, Any]  # The statistics of the loss and each metric, and the number of "examples".
Row = dict[str, Any]  # A round's metrics by name, as Python numbers.
