"""The compiled engine: a program becomes a graph, then stages, then XLA executables."""
