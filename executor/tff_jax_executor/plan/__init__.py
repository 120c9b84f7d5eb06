"""Turns building blocks into a flat graph, and cuts that into stages. Start with `planner`.

Nothing here knows about devices.
"""
