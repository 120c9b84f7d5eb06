"""Runs many calls of one program in a single launch, without the host in between.

A *series* is such calls, of which each may take the results of earlier ones. Those stay on the
device, in the pools of `values.pools`. The other results come back as one packed array.

`series` is the host's side, `kernel` the traced function, and `together` runs several at once.
"""
