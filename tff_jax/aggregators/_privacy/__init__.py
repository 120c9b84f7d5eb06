"""Differential privacy: the mechanisms, the mean that adds their noise, and the accounting.

A new mechanism is one file with a subclass of `mechanism.Mechanism`, and a line in `registry`.
"""
