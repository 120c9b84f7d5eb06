"""Turns a source's columns into a model's `x` and `y`. Start reading at `loading`.

A *source* is what the user names: files, a data frame, a built-in dataset or real sites. A *task*
is its training and test sets after *encoding*, which is the record of how each column becomes
numbers. A *leak* is anything that an encoding takes from the data, such as a mean or a list of
categories, and that a private run's epsilon would therefore not cover.
"""
