"""A task in a run's folder: its encoding, its split, and what earlier releases left there.

As a run starts, `task_file` stores its encoding and `split_file` the source's rows in each of its
sets. `restoring` reads both, and makes the same sets of the source again. A run at real sites has
`sites_task` in place of a split, and `migration` works out what an older folder doesn't store.
"""
