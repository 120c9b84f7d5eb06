"""A task in a run's folder: its encoding, its split, and what earlier releases left there."""
