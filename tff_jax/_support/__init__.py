"""Small helpers that all of `tff_jax` uses: checks, pytree arithmetic and guards for files."""
