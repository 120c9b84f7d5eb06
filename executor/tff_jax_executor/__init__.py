"""Runs serialized computations. Not public; import `tff_jax`."""
