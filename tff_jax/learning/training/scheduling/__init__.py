"""Decides who takes part in each round, when, and with which batches."""
