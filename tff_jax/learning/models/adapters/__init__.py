"""A `Model` from each framework."""
