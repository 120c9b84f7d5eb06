"""Readers of arrays, images and the formats of federated benchmarks."""
