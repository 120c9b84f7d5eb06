"""Runs PyTorch's modules in JAX. Everything here needs PyTorch, so `from_torch` imports it late."""
