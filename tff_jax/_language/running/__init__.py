"""Execution contexts, which decide where a call of a computation runs."""
