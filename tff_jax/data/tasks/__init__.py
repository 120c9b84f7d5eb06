"""From a source's columns to a model's `x` and `y`: roles, encoding, splits, the built-in sets."""
