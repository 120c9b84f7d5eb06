"""Runs a simulation's rounds in *blocks*: several rounds and their evaluations in one go.

The device computes a block without the host, and keeps each round's state. The loop then takes the
rounds one at a time, as if they had run so. It may stop at any of them, and the rest are dropped.

`runner` launches a block, `sizes` says how large one may be, and `stored` has what stays on the
device between blocks.
"""
