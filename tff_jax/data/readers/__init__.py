"""From a file format to columns, with a module for each format.

Its `pieces(source, options)` streams a file's examples, and if a file can hold several splits,
its `splits(source)` names them. `formats` chooses the module, `folders` the files, `naming`
their splits and clients, and `files` reads them. Tables of every kind go through `tables`; those
of text first go through `grid`.
"""
