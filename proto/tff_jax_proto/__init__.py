"""The format: schemas, payloads, bindings and saved files. Not public; import `tff_jax`."""
