"""A real site, in two processes.

One has the kit: it dials the server, decides what may run, masks what leaves and logs it. It never
loads XLA. Its child has the data and runs the programs, and is given no key.
"""
