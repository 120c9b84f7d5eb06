"""Converts the Python values that go into and out of a computation. Start with `columns`."""
