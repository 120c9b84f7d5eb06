"""Sweeps: a run for each setting and seed, and a summary that ranks them."""
