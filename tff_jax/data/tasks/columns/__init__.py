"""Measures the columns of a source, and decides what each one means."""
