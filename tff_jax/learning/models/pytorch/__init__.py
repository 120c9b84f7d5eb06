"""Runs PyTorch's modules in JAX. Everything here needs PyTorch, so `from_torch` imports it late.

`tracing.py` exports a module as a graph of PyTorch's core operators, and `graph.py` interprets that
graph in JAX. It has a *rule* for each operator, from the tables in `aten.py`, `layers.py` and
`indexing.py`. JAX then differentiates the result. Where that would not give PyTorch's gradient,
`autograd.py` and `backward.py` make up the difference.
"""
