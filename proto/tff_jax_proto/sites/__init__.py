"""What a server and its sites share: kits, messages and masks. Nothing here imports JAX."""
