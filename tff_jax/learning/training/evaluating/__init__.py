"""Measures a model on test and validation sets, and picks the best round."""
