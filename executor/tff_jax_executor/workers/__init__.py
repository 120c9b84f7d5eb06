"""Whatever runs the clients' stages: threads, a Dask cluster or real sites.

Each divides a cohort into *shards*, which are groups of clients that run side by side.
`interface.py` says what a kind of worker must do.
"""
