"""Tracing, the intrinsics, types, contexts and saved computations."""
