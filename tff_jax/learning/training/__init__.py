"""Runs an algorithm round after round. It writes no files but scratch files.

A `Schedule` says who takes part in each round, and a `Federation` stands for those clients. An
`Experiment` computes one round from the `Progress` so far, and `loop` repeats that.
"""
