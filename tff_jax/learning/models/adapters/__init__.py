"""Makes a `Model` from each framework's own kind of model.

An adapter hands `make_model` the parameters and the state as pytrees, a `forward` function that
runs them, and an `export` function that puts them back in the framework's form.
"""
