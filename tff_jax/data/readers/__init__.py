"""Reads files into examples, with a module for each format.

`files` is the way in. It has `folders` choose a folder's files, `naming` tell their splits and
clients, and `formats` find each file's reader. The readers are in `tabular` and `datasets`, and
`base` has the options that they all take. To add one, see `formats`.
"""
