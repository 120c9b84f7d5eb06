"""A module for each file format. Its `pieces(source, options)` streams a file's examples, and if
a file can hold several splits, its `splits(source)` names them."""
